#include <atomic>

#include "core/parallel.h"
#include "kernels/bags.h"
#include "kernels/ids.h"
#include "kernels/simd.h"
#include "kernels/table_rows.h"

namespace fusion::FUSION_ISA {
namespace {

// A list as the [R, 1, 1] that a term has.
Operand as_cells(Operand list, const char* role) {
  list.expect_rank(role, 1);
  list.shape.resize(3, 1);
  list.strides.resize(3, 0);
  return list;
}

class EmbeddingBag : public Step {
 public:
  EmbeddingBag(const Term& term, const Operand& starts, Reduction reduction, const Operand& out,
               int threads, bool wide, bool is_slice)
      : Step(kernel_name("embedding_bag"), threads),
        term_{reads(term.table),   reads(term.ids), {},
              reads(term.weights), term.skip,       reads(term.table_scales)},
        finder_(term),
        starts_(reads(starts)),
        out_(writes(out)),
        reduction_(reduction),
        wide_(wide),
        is_slice_(is_slice) {
    check_row_reduction(reduction, term.weights.has_value());
    starts.expect_rank("starts", 1);
    require(starts.shape[0] >= bags(), "each bag needs a start");
    reserve_scratch(0, (bags() + 1) * sizeof(Index) + id_count() * RowList::kEntryBytes);
  }

  void run(const Frame& frame) const override {
    if (bags() == 0) return;
    Index* const starts = reinterpret_cast<Index*>(frame.scratch);
    read_starts(frame, starts);
    const RowList list = RowList::in(
        reinterpret_cast<std::byte*>(starts + bags() + 1), id_count(), term_.weights.has_value(),
        !term_.table.is_dense(1) || !out_.is_dense(1), term_.table_scales.has_value());
    std::atomic<bool> failed = false;
    parallel_for(threads_, bags(), [&](Index begin, Index end, int) {
      // Rows are listed, and so prefetched, some way ahead of the bag that is being reduced.
      constexpr Index kAhead = 64;
      Index listed = starts[begin];
      for (Index bag = begin; bag < end; ++bag) {
        if (listed < starts[bag + 1]) {
          const Cells cells{listed, 0, std::min(starts[bag + 1] + kAhead, starts[end]) - listed};
          if (!finder_.list_rows(frame, cells, 0, list.from(listed), 1)) return failed.store(true);
          listed += cells.count;
        }
        const Tile target{frame.data<float>(out_) + bag * out_.strides[0], 0, out_.strides[1]};
        reduce_rows(reduction_, wide_, list.from(starts[bag]), starts[bag + 1] - starts[bag],
                    target, 1, out_.shape[1]);
      }
    });
    if (!failed) return;
    Term read = term_;
    read.ids.offset += starts[0] * read.ids.strides[0];
    report(find_bad_id(frame, read, 0, starts[bags()] -= starts[0]));
  }

 private:
  Index bags() const { return out_.shape[0]; }
  Index id_count() const { return term_.ids.shape[0]; }

  // The threads work from this copy, which no caller can change after it was checked.
  void read_starts(const Frame& frame, Index* starts) const {
    starts[bags()] = id_count();
    with_type(starts_.dtype, [&]<class T>(T) {
      for (Index bag = 0; bag < std::min(bags() + 1, starts_.shape[0]); ++bag) {
        const Index position = bag * starts_.strides[0];
        const Index start = starts[bag] = to_id(frame.data<T>(starts_)[position]);
        const Index lowest = bag == 0 ? 0 : starts[bag - 1];
        if (start < lowest || start > (bag > 0 || is_slice_ ? id_count() : 0)) {
          throw BadId{1, starts_.slot, starts_.offset + position, id_at(frame, starts_, position)};
        }
      }
    });
  }

  Term term_;
  RowFinder finder_;
  Operand starts_, out_;
  Reduction reduction_;
  bool wide_, is_slice_;
};

template <bool kIsSlice>
StepPtr make_bags(const Operand& table, const Operand& ids, const Operand& starts,
                  const OptionalOperand& weights, std::optional<Index> skip, Reduction reduction,
                  const Operand& out, int threads, bool wide, const OptionalOperand& table_scales) {
  Term term{table, as_cells(ids, "ids"), {}, {}, skip, table_scales};
  if (weights) term.weights = as_cells(*weights, "weights");
  out.expect("out", DType::float32, 2);
  check_term(term, {ids.shape[0], 1, out.shape[1]});
  return std::make_unique<EmbeddingBag>(term, starts, reduction, out, threads, wide, kIsSlice);
}

}  // namespace

StepPtr embedding_bag(const Operand& table, const Operand& ids, const Operand& starts,
                      const OptionalOperand& weights, std::optional<Index> skip,
                      Reduction reduction, const Operand& out, int threads, bool wide,
                      const OptionalOperand& table_scales) {
  return make_bags<false>(table, ids, starts, weights, skip, reduction, out, threads, wide,
                          table_scales);
}

StepPtr sliced_embedding_bag(const Operand& table, const Operand& ids, const Operand& starts,
                             const OptionalOperand& weights, std::optional<Index> skip,
                             Reduction reduction, const Operand& out, int threads, bool wide,
                             const OptionalOperand& table_scales) {
  return make_bags<true>(table, ids, starts, weights, skip, reduction, out, threads, wide,
                         table_scales);
}

}  // namespace fusion::FUSION_ISA
