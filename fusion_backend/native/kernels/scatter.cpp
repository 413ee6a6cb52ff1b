// Writing by index. One thread does it in order, so of equal indices the last wins, as in eager.
#include <functional>

#include "kernels/ids.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {
namespace {

template <class T, class Combine>
class Scatter final : public Step {
 public:
  Scatter(const Operand& source, const Operand& index, int axis, bool wrap, const Operand& out)
      : Step(kernel_name("scatter"), 1),
        source_(reads(source)),
        index_(reads(index)),
        out_(writes(reads(out))),
        size_(out.shape[axis]),
        stride_(out.strides[axis]),
        wrap_(wrap) {
    Dims strides = out.strides;
    strides[axis] = 0;
    nest_ = Nest(index.shape, {source.strides, index.strides, strides});
  }

  void run(const Frame& frame) const override {
    nest_.for_each_patch(0, nest_.count(), [&](Patch patch) {
      for (Index rows = patch.rows; rows > 0; --rows, ++patch.row) write_row(frame, patch);
    });
  }

 private:
  enum { kSource, kIndex, kOut };

  // How far the id at `position` leads into `out`.
  Index distance(const Frame& frame, Index position) const {
    const Index given = frame.data<int64_t>(index_)[position];
    const Index id = wrap_ && given < 0 ? given + size_ : given;
    if (!is_inside(id, size_)) throw BadId{0, index_.slot, index_.offset + position, given};
    return id * stride_;
  }

  void write_row(const Frame& frame, const Patch& row) const {
    const T* from = frame.data<T>(source_) + nest_.offset(kSource, row);
    T* to = frame.data<T>(out_) + nest_.offset(kOut, row);
    const Index from_step = nest_.column_stride(kSource), to_step = nest_.column_stride(kOut);
    const Index position = nest_.offset(kIndex, row), id_step = nest_.column_stride(kIndex);
    if (id_step == 0 && from_step == 1 && to_step == 1) {
      to += distance(frame, position);
      for (Index i = 0, count = row.columns; i < count; ++i) to[i] = Combine{}(to[i], from[i]);
      return;
    }
    for (Index i = 0; i < row.columns; ++i) {
      T& place = to[i * to_step + distance(frame, position + i * id_step)];
      place = Combine{}(place, from[i * from_step]);
    }
  }

  Operand source_, index_, out_;
  Index size_, stride_;
  bool wrap_;
  Nest nest_;
};

}  // namespace

StepPtr scatter(const Operand& source, const Operand& index, int axis, bool wrap,
                std::optional<Reduction> reduction, const Operand& out) {
  out.expect_axis(axis);
  index.expect("the index", DType::int64, out.rank());
  source.expect("the source", out.dtype);
  source.expect_shape("the source", index.shape);
  for (int other = 0; other < out.rank(); ++other) {
    require(other == axis || index.shape[other] <= out.shape[other] || index.count() == 0,
            "the index is larger than the destination");
  }
  const auto make = [&]<class T, class Combine>(T, Combine) -> StepPtr {
    return std::make_unique<Scatter<T, Combine>>(source, index, axis, wrap, out);
  };
  if (!reduction) {
    return with_size(size_of(out.dtype),
                     [&]<class T>(T zero) { return make(zero, [](T, T b) { return b; }); });
  }
  // Sums and products of integers are unsigned, so that they wrap around as eager's do.
  const auto combining = [&]<class T, class Wrapping>(T zero, Wrapping unsigned_zero) {
    if (reduction == Reduction::max) return make(zero, [](T a, T b) { return maximum(a, b); });
    if (reduction == Reduction::min) return make(zero, [](T a, T b) { return minimum(a, b); });
    if (reduction == Reduction::prod) return make(unsigned_zero, std::multiplies<Wrapping>{});
    require(reduction == Reduction::sum, "a scatter has no such reduction");
    return make(unsigned_zero, std::plus<Wrapping>{});
  };
  if (out.dtype == DType::int64) return combining(int64_t{}, uint64_t{});
  out.expect("a destination that is not int64", DType::float32);
  return combining(float{}, float{});
}

}  // namespace fusion::FUSION_ISA
