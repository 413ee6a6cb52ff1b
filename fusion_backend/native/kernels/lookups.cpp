#include <atomic>

#include "core/parallel.h"
#include "kernels/evaluator.h"
#include "kernels/ids.h"
#include "kernels/simd.h"
#include "kernels/table_rows.h"

namespace fusion::FUSION_ISA {
namespace {

// The work is cut into slices, each with its share of every field, so that the ids and the
// destination of a block of rows pass through the cache once.
class Lookups : public Step {
 public:
  Lookups(const std::vector<Field>& fields, const std::vector<OperandPair>& dense, int threads,
          bool wide)
      : Step(kernel_name("lookups"), threads), wide_(wide) {
    for (const Field& field : fields) add_field(field);
    for (const auto& [from, to] : dense) add_dense(from, to);

    constexpr Index kSliceFloats = 32 << 10;
    Index floats = 0, rows = 1, scratch = 0;
    for (const Operand& out : written_windows()) {
      floats = std::min(floats + out.count(), kMaxCount);
      rows = std::max(rows, out.shape[0] * out.shape[1]);
    }
    slices_ = round_up(std::clamp<Index>(floats / kSliceFloats, 1, rows), threads);
    for (const Lookup& lookup : lookups_) {
      scratch = std::max(scratch, lookup.block * lookup.length * RowList::kEntryBytes);
    }
    for (const Dense& part : dense_) scratch = std::max(scratch, part.cast.scratch_bytes());
    reserve_scratch(scratch);
  }

  void run(const Frame& frame) const override {
    std::atomic<bool> failed = false;
    parallel_for(threads_, slices_, [&](Index begin, Index end, int thread) {
      std::byte* scratch = thread_scratch(frame, thread);
      for (Index slice = begin; slice < end; ++slice) {
        for (const Dense& part : dense_) convert_slice(frame, part, slice, scratch);
        for (const Lookup& lookup : lookups_) {
          if (!look_up_slice(frame, lookup, slice, scratch)) return failed.store(true);
        }
      }
    });
    if (failed) report(first_bad_id(frame));
  }

 private:
  struct Lookup {
    Grid<float> out;
    Index cells, columns, width;
    Reduction reduction;
    std::vector<RowFinder> finders = {};  // by term
    Index length = 0;                     // the rows that one cell reduces
    Index block = 0;                      // the cells whose rows are listed at once
    bool weighted = false, strided;
  };
  struct Dense {
    Operand from, to;
    Nest nest;
    Evaluator cast;
  };

  void add_field(const Field& field) {
    writes(field.out).expect("a field's destination", DType::float32, 3);
    const Dims& shape = field.out.shape;
    Lookup lookup{.out = Grid<float>(field.out),
                  .cells = shape[0] * shape[1],
                  .columns = shape[1],
                  .width = shape[2],
                  .reduction = field.reduction,
                  .strided = !field.out.is_dense(2)};
    for (const Term& term : field.terms) {
      check_term(term, field.out.shape);
      reads(term.table), reads(term.ids), reads(term.offsets), reads(term.weights);
      lookup.finders.emplace_back(term);
      terms_.push_back(term);
      lookup.length += term.ids.shape[2];
      require(lookup.length <= kMaxCount, "a field reduces too many rows");
      lookup.weighted |= term.weights.has_value();
      lookup.strided |= !term.table.is_dense(1);
    }
    check_row_reduction(field.reduction, lookup.weighted);
    // The rows that a block prefetches should still be in the cache when they are read.
    constexpr Index kBlockRows = 256;
    lookup.block = ceil_div(kBlockRows, std::max<Index>(lookup.length, 1));
    lookups_.push_back(std::move(lookup));
  }

  void add_dense(const Operand& from, const Operand& to) {
    to.expect("a dense destination", DType::float32, 3);
    from.expect_shape("a dense source", to.shape);
    const Program cast({from.dtype}, {{Op::cast, DType::float32, {0}, {}}});
    dense_.push_back(
        {reads(from), writes(to), Nest(to.shape, {to.strides, from.strides}), Evaluator(cast)});
  }

  std::pair<Index, Index> share(Index count, Index slice) const {
    if (slices_ == 1) return {0, count};
    return {part_begin(count, slice, slices_), part_begin(count, slice + 1, slices_)};
  }

  void convert_slice(const Frame& frame, const Dense& part, Index slice, std::byte* scratch) const {
    const Dims& shape = part.to.shape;
    const auto [begin, end] = share(shape[0] * shape[1], slice);
    part.nest.for_each_patch(begin * shape[2], end * shape[2], [&](const Patch& patch) {
      const Tile from = part.nest.tile(1, patch, frame.data(part.from), size_of(part.from.dtype));
      const Tile to = part.nest.tile(0, patch, frame.data(part.to), sizeof(float));
      if (part.from.dtype == DType::float32) {
        copy_tile(from, to, patch.rows, patch.columns, sizeof(float));
      } else {
        part.cast.run(&from, to, patch.rows, patch.columns, scratch);
      }
    });
  }

  bool look_up_slice(const Frame& frame, const Lookup& lookup, Index slice,
                     std::byte* scratch) const {
    constexpr Index kStrip = 64;
    const Index cells = lookup.cells, width = lookup.width;
    // A few wide cells are shared more evenly by their columns.
    if (width >= kStrip * slices_ && cells < 4 * slices_ && cells % slices_ != 0) {
      const auto [begin, end] = share(ceil_div(width, kStrip), slice);
      return look_up(frame, lookup, 0, cells, begin * kStrip, std::min(end * kStrip, width),
                     scratch);
    }
    const auto [begin, end] = share(cells, slice);
    return look_up(frame, lookup, begin, end, 0, width, scratch);
  }

  bool look_up(const Frame& frame, const Lookup& lookup, Index begin, Index end, Index first_column,
               Index end_column, std::byte* scratch) const {
    const Index columns = lookup.columns;
    const Index* strides = lookup.out.strides;
    const RowList list =
        RowList::in(scratch, lookup.block * lookup.length, lookup.weighted, lookup.strided);
    float* const out = lookup.out.data(frame) + first_column * strides[2];
    for (Index cell = begin; cell < end; cell += lookup.block) {
      const Index count = std::min(lookup.block, end - cell);
      const Cells cells =
          columns == 1 ? Cells{cell, 0, count} : Cells{cell / columns, cell % columns, count};
      Index entry = 0;
      for (const RowFinder& finder : lookup.finders) {
        if (!finder.list_rows(frame, cells, first_column, list.from(entry), lookup.length)) {
          return false;
        }
        entry += finder.length();
      }
      // Cells lie evenly apart all through the block if there is one column, else within each row.
      for (Index done = 0, row = cells.row, column = cells.column; done < count; ++row) {
        const Index run = columns == 1 ? count : std::min(columns - column, count - done);
        const Tile tile{out + row * strides[0] + column * strides[1], strides[columns == 1 ? 0 : 1],
                        strides[2]};
        reduce_rows(lookup.reduction, wide_, list.from(done * lookup.length), lookup.length, tile,
                    run, end_column - first_column);
        done += run;
        column = 0;
      }
    }
    return true;
  }

  std::optional<BadId> first_bad_id(const Frame& frame) const {
    std::optional<BadId> first;
    Index rows = kMaxCount;
    int source = 0;
    for (const Term& term : terms_) {
      if (const auto bad = find_bad_id(frame, term, source++, rows)) first = bad;
    }
    return first;
  }

  std::vector<Lookup> lookups_;
  std::vector<Term> terms_;  // of all fields, for reporting an id
  std::vector<Dense> dense_;
  Index slices_;
  bool wide_;
};

}  // namespace

StepPtr lookups(const std::vector<Field>& fields, const std::vector<OperandPair>& dense,
                int threads, bool wide) {
  return std::make_unique<Lookups>(fields, dense, threads, wide);
}

}  // namespace fusion::FUSION_ISA
