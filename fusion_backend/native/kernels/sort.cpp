// Sorting each line along an axis.
#include <algorithm>

#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {
namespace {

// An integer that orders as eager does: -0 equals 0, and every NaN is above infinity.
int64_t rank_of(float value) {
  if (value != value) return std::numeric_limits<int32_t>::max();
  int32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits < 0 ? -int64_t{bits & 0x7fffffff} : bits;
}
int64_t rank_of(int64_t value) { return value; }

template <class T>
class Sort final : public Step {
 public:
  Sort(const Operand& source, int axis, bool descending, const Operand& values,
       const Operand& indices, int threads)
      : Step(kernel_name("sort"), threads),
        source_(reads(source)),
        values_(writes(values)),
        indices_(writes(indices)),
        axis_(axis),
        descending_(descending) {
    Dims starts = source.shape;
    starts[axis] = std::min<Index>(starts[axis], 1);
    lines_ = Nest(starts, {source.strides, values.strides, indices.strides});
    reserve_scratch(count_of({source.shape[axis], sizeof(Entry)}));
  }

  void run(const Frame& frame) const override {
    parallel_for(threads_, lines_.count(), [&](Index begin, Index end, int thread) {
      for (Index line = begin; line < end; ++line) {
        sort_line(frame, lines_.first_patch(line, line + 1), thread_scratch<Entry>(frame, thread));
      }
    });
  }

 private:
  using Entry = std::pair<int64_t, Index>;  // a rank and an index, so that no two are equal

  void sort_line(const Frame& frame, const Patch& line, Entry* entries) const {
    const T* source = frame.data<T>(source_) + lines_.offset(0, line);
    T* values = frame.data<T>(values_) + lines_.offset(1, line);
    int64_t* indices = frame.data<int64_t>(indices_) + lines_.offset(2, line);
    const Index length = source_.shape[axis_], step = source_.strides[axis_];
    for (Index i = 0; i < length; ++i) {
      const int64_t rank = rank_of(source[i * step]);
      entries[i] = {descending_ ? ~rank : rank, i};
    }
    std::sort(entries, entries + length);
    for (Index i = 0; i < length; ++i) {
      values[i * values_.strides[axis_]] = source[entries[i].second * step];
      indices[i * indices_.strides[axis_]] = entries[i].second;
    }
  }

  Operand source_, values_, indices_;
  int axis_;
  bool descending_;
  Nest lines_;
};

}  // namespace

StepPtr sort(const Operand& source, int axis, bool descending, const Operand& values,
             const Operand& indices, int threads) {
  source.expect_axis(axis);
  values.expect("the values", source.dtype);
  values.expect_shape("the values", source.shape);
  indices.expect("the indices", DType::int64);
  indices.expect_shape("the indices", source.shape);
  if (source.dtype == DType::int64) {
    return std::make_unique<Sort<int64_t>>(source, axis, descending, values, indices, threads);
  }
  source.expect("a source that is not int64", DType::float32);
  return std::make_unique<Sort<float>>(source, axis, descending, values, indices, threads);
}

}  // namespace fusion::FUSION_ISA
