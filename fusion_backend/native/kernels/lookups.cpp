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
          bool wide, const std::optional<LookupsCode>& code)
      : Step(kernel_name("lookups"), threads), wide_(wide) {
    std::vector<OptionalOperand> factors(fields.size() + dense.size());
    if (code) {
      require(code->factors.size() == factors.size(), "each part needs its factors, or None");
      factors = code->factors;
      quantization_ = code->quantization;
    }
    auto next = factors.begin();
    for (const Field& field : fields) add_field(field, *next++);
    for (const auto& [from, to] : dense) add_dense(from, to, *next++);

    constexpr Index kSliceFloats = 32 << 10;
    Index floats = 0, rows = 1, scratch = 0;
    for (const Operand& out : written_windows()) {
      floats = std::min(floats + out.count(), kMaxCount);
      rows = std::max(rows, out.shape[0] * out.shape[1]);
    }
    slices_ = round_up(std::clamp<Index>(floats / kSliceFloats, 1, rows), threads);
    for (const Lookup& lookup : lookups_) {
      const Index staged = lookup.code ? count_of({lookup.block, lookup.width, sizeof(float)}) : 0;
      scratch = std::max(scratch, lookup.list_bytes() + staged);
    }
    for (const Dense& part : dense_) scratch = std::max(scratch, part.cast.scratch_bytes());
    reserve_scratch(scratch);
  }

  void run(const Frame& frame) const override {
    std::atomic<bool> failed = false, finite = true;
    parallel_for(threads_, slices_, [&](Index begin, Index end, int thread) {
      std::byte* scratch = thread_scratch(frame, thread);
      for (Index slice = begin; slice < end; ++slice) {
        for (const Dense& part : dense_) convert_slice(frame, part, slice, {scratch, finite});
        for (const Lookup& lookup : lookups_) {
          if (!look_up_slice(frame, lookup, slice, {scratch, finite})) return failed.store(true);
        }
      }
    });
    if (failed) report(first_bad_id(frame));
    if (!finite) throw NotFinite{};
  }

 private:
  struct Lookup {
    Grid<float> out;
    Index cells, columns, width;
    Reduction reduction;
    std::vector<RowFinder> finders = {};  // by term
    Index length = 0;                     // the rows that one cell reduces
    Index block = 0;                      // the cells whose rows are listed at once
    bool weighted = false, strided, of_bytes;
    std::optional<ByteCode> code = {};  // if the destination is of bytes
    Grid<const float> factors;

    Index list_bytes() const { return round_up(block * length * RowList::kEntryBytes, kCacheLine); }
  };
  struct Dense {
    std::vector<Operand> operands;  // the destination, the source, and any factors
    Nest nest;
    Evaluator cast;
  };

  struct Worker {
    std::byte* scratch;
    std::atomic<bool>& finite;
  };

  // Whether the destination is of bytes.
  bool check_destination(const Operand& out, const OptionalOperand& factors) {
    writes(out).expect_rank("a destination", 3);
    const bool is_quantized = out.dtype != DType::float32;
    require(quantization_ || !is_quantized, "a destination that is not float32 needs a code");
    if (is_quantized) quantization_->check(out.dtype);
    if (reads(factors)) {
      require(is_quantized, "only a destination of bytes has factors");
      factors->expect("factors", DType::float32);
      factors->expect_shape("factors", out.shape);
    }
    return is_quantized;
  }

  void add_field(const Field& field, const OptionalOperand& factors) {
    const bool is_quantized = check_destination(field.out, factors);
    const Dims& shape = field.out.shape;
    Lookup lookup{.out = Grid<float>(field.out),
                  .cells = shape[0] * shape[1],
                  .columns = shape[1],
                  .width = shape[2],
                  .reduction = field.reduction,
                  .strided = !field.out.is_dense(2),
                  .of_bytes = !field.terms.empty() && field.terms[0].table_scales,
                  .factors = Grid<const float>(factors)};
    if (is_quantized) {
      require(field.out.is_dense(2) && (!factors || factors->is_dense(2)),
              "the rows of a field of bytes, and of its factors, must be dense");
      lookup.code.emplace(*quantization_, field.out.dtype);
    }
    for (const Term& term : field.terms) {
      check_term(term, field.out.shape);
      reads(term.table), reads(term.ids), reads(term.offsets), reads(term.weights);
      require(reads(term.table_scales).has_value() == lookup.of_bytes,
              "the tables of a field have one dtype");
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
    if (is_quantized) lookup.block = std::clamp<Index>(2048 / (lookup.width + 1), 1, lookup.block);
    lookups_.push_back(std::move(lookup));
  }

  void add_dense(const Operand& from, const Operand& to, const OptionalOperand& factors) {
    const bool is_quantized = check_destination(to, factors);
    reads(from).expect_shape("a dense source", to.shape);
    // The inputs are values 0 and 1, and the source stands in for factors that are absent.
    const Operand& second = factors ? *factors : from;
    std::vector<Instruction> instructions{{Op::cast, DType::float32, {0}, {}}};
    if (factors) instructions.push_back({Op::mul, DType::float32, {2, 1}, {}});
    if (is_quantized) {
      const Number scale = quantization_->scale, zero_point = Index{quantization_->zero_point};
      instructions.push_back({Op::quantize, to.dtype, {factors ? 3 : 2}, {scale, zero_point}});
    }
    dense_.push_back({{to, from, second},
                      Nest(to.shape, {to.strides, from.strides, second.strides}),
                      Evaluator(Formula({from.dtype, second.dtype}, instructions))});
  }

  std::pair<Index, Index> share(Index count, Index slice) const {
    if (slices_ == 1) return {0, count};
    return {part_begin(count, slice, slices_), part_begin(count, slice + 1, slices_)};
  }

  void convert_slice(const Frame& frame, const Dense& part, Index slice, Worker worker) const {
    const Dims& shape = part.operands[0].shape;
    const auto [begin, end] = share(shape[0] * shape[1], slice);
    part.nest.for_each_patch(begin * shape[2], end * shape[2], [&](const Patch& patch) {
      const auto tile = [&](int index) {
        const Operand& operand = part.operands[index];
        return part.nest.tile(index, patch, frame.data(operand), size_of(operand.dtype));
      };
      if (part.operands[0].dtype == DType::float32 && part.operands[1].dtype == DType::float32) {
        return copy_tile(tile(1), tile(0), patch.rows, patch.columns, sizeof(float));
      }
      const Tile inputs[] = {tile(1), tile(2)};
      if (!part.cast.run(inputs, tile(0), patch.rows, patch.columns, worker.scratch)) {
        worker.finite = false;
      }
    });
  }

  bool look_up_slice(const Frame& frame, const Lookup& lookup, Index slice, Worker worker) const {
    constexpr Index kStrip = 64;
    const Index cells = lookup.cells, width = lookup.width;
    // A few wide cells are shared more evenly by their columns.
    if (width >= kStrip * slices_ && cells < 4 * slices_ && cells % slices_ != 0) {
      const auto [begin, end] = share(ceil_div(width, kStrip), slice);
      return look_up(frame, lookup, 0, cells, begin * kStrip, std::min(end * kStrip, width),
                     worker);
    }
    const auto [begin, end] = share(cells, slice);
    return look_up(frame, lookup, begin, end, 0, width, worker);
  }

  bool look_up(const Frame& frame, const Lookup& lookup, Index begin, Index end, Index first_column,
               Index end_column, Worker worker) const {
    const Index columns = lookup.columns, width = end_column - first_column;
    const Index* strides = lookup.out.strides;
    const RowList list = RowList::in(worker.scratch, lookup.block * lookup.length, lookup.weighted,
                                     lookup.strided, lookup.of_bytes);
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
      if (lookup.code) {
        float* staged = reinterpret_cast<float*>(worker.scratch + lookup.list_bytes());
        reduce_rows(lookup.reduction, wide_, list, lookup.length, {staged, width, 1}, count, width);
        if (!quantize(frame, lookup, cells, first_column, width, staged)) worker.finite = false;
        continue;
      }
      float* const out = lookup.out.data(frame) + first_column * strides[2];
      // Cells lie evenly apart all through the block if there is one column, else within each row.
      for (Index done = 0, row = cells.row, column = cells.column; done < count; ++row) {
        const Index run = columns == 1 ? count : std::min(columns - column, count - done);
        const Tile tile{out + row * strides[0] + column * strides[1], strides[columns == 1 ? 0 : 1],
                        strides[2]};
        reduce_rows(lookup.reduction, wide_, list.from(done * lookup.length), lookup.length, tile,
                    run, width);
        done += run;
        column = 0;
      }
    }
    return true;
  }

  static bool quantize(const Frame& frame, const Lookup& lookup, Cells cells, Index first_column,
                       Index width, const float* staged) {
    uint8_t* const out = lookup.out.data<uint8_t>(frame);
    const float* const factors = lookup.factors.data(frame);
    bool finite = true;
    for (auto [row, column, left] = cells; left > 0; --left, staged += width) {
      const float* own = factors ? factors + lookup.factors.at(row, column, first_column) : nullptr;
      uint8_t* to = out + lookup.out.at(row, column, first_column);
      finite &= quantize_row(staged, own, *lookup.code, to, width);
      if (++column == lookup.columns) column = 0, ++row;
    }
    return finite;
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
  std::optional<Quantization> quantization_;
};

}  // namespace

StepPtr lookups(const std::vector<Field>& fields, const std::vector<OperandPair>& dense,
                int threads, bool wide, const std::optional<LookupsCode>& code) {
  return std::make_unique<Lookups>(fields, dense, threads, wide, code);
}

}  // namespace fusion::FUSION_ISA
