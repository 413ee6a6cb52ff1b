// The distance from each row of one matrix to each row of another, from their differences.
#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/summation.h"

namespace fusion::FUSION_ISA {
namespace {

template <Reduction kNorm>
class Distances final : public Step {
 public:
  Distances(const Operand& a, const Operand& b, const Operand& out, int threads)
      : Step(kernel_name("distances"), threads), a_(reads(a)), b_(reads(b)), out_(writes(out)) {}

  void run(const Frame& frame) const override {
    const Index rows = out_.shape[1], columns = out_.shape[2];
    const Index strips = ceil_div(columns, kStrip);
    parallel_for(threads_, out_.shape[0] * strips * rows, [&](Index begin, Index end, int) {
      for (Index task = begin; task < end; ++task) {
        const Index batch = task / rows / strips, row = task % rows;
        const Index first = task / rows % strips * kStrip;
        const auto at = [&](const Operand& x, Index i) {
          return frame.data<float>(x) + batch * x.strides[0] + i * x.strides[1];
        };
        for (Index j = first; j < std::min(first + kStrip, columns); ++j) {
          at(out_, row)[j * out_.strides[2]] = distance(at(a_, row), at(b_, j));
        }
      }
    });
  }

 private:
  static constexpr Index kStrip = 128;  // rows of `b`, which stay in the cache while `a` goes by

  FUSION_INLINE float distance(const float* x, const float* y) const {
    const auto term = [=](Index i, auto lanes) {
      const Vec difference = lanes.load(x + i) - lanes.load(y + i);
      return kNorm == Reduction::norm2 ? difference * difference : abs(difference);
    };
    const float sum = sum_vectors(a_.shape[2], term);
    return kNorm == Reduction::norm2 ? __builtin_sqrtf(sum) : sum;
  }

  Operand a_, b_, out_;
};

}  // namespace

StepPtr distances(Reduction norm, const Operand& a, const Operand& b, const Operand& out,
                  int threads) {
  a.expect("a", DType::float32, 3);
  b.expect("b", DType::float32, 3);
  b.expect_shape("b", {a.shape[0], b.shape[1], a.shape[2]});
  require(a.is_dense(2) && b.is_dense(2), "the rows must be dense");
  out.expect("out", DType::float32);
  out.expect_shape("out", {a.shape[0], a.shape[1], b.shape[1]});
  if (norm == Reduction::norm1) {
    return std::make_unique<Distances<Reduction::norm1>>(a, b, out, threads);
  }
  require(norm == Reduction::norm2, "a distance is norm1 or norm2");
  return std::make_unique<Distances<Reduction::norm2>>(a, b, out, threads);
}

}  // namespace fusion::FUSION_ISA
