#include "kernels/round_rows.h"

#include <atomic>

#include "core/parallel.h"
#include "kernels/quantize.h"
#include "kernels/summation.h"

namespace fusion::FUSION_ISA {
namespace {

constexpr float kLeastPeak = 1e-30f;  // so that a row of zeros has a scale

class RoundRows final : public Step {
 public:
  RoundRows(const Operand& source, const OptionalOperand& factors, const Operand& bytes,
            const Operand& scales, int threads)
      : Step(kernel_name("round_rows"), threads),
        source_(reads(source)),
        factors_(reads(factors)),
        bytes_(writes(bytes)),
        scales_(writes(scales)) {}

  void run(const Frame& frame) const override {
    std::atomic<bool> finite = true;
    parallel_for(threads_, source_.shape[0], [&](Index begin, Index end, int) {
      for (Index row = begin; row < end; ++row) {
        const float* from = frame.data<float>(source_) + row * source_.strides[0];
        uint8_t* to = frame.data<uint8_t>(bytes_) + row * bytes_.strides[0];
        float& scale = frame.data<float>(scales_)[row * scales_.strides[0]];
        if (!round_row(from, frame.data<float>(factors_), to, source_.shape[1], scale)) {
          finite = false;
        }
      }
    });
    if (!finite) throw NotFinite{};
  }

 private:
  Operand source_;
  OptionalOperand factors_;
  Operand bytes_, scales_;
};

}  // namespace

bool round_row(const float* from, const float* factors, uint8_t* to, Index count, float& scale) {
  const auto magnitude = [=](Index i, auto lanes) {
    return abs(factors ? lanes.load(from + i) * lanes.load(factors + i) : lanes.load(from + i));
  };
  const float peak = fold_vectors(count, 0, magnitude, [](Vec a, Vec b) { return larger(a, b); });
  scale = std::max(peak, kLeastPeak) / 127;
  return quantize_row(from, factors, {{scale, 128}, DType::uint8}, to, count);
}

StepPtr round_rows(const Operand& source, const OptionalOperand& factors, const Operand& bytes,
                   const Operand& scales, int threads) {
  source.expect("the source", DType::float32, 2);
  bytes.expect("the bytes", DType::uint8);
  bytes.expect_shape("the bytes", source.shape);
  scales.expect("the scales", DType::float32);
  scales.expect_shape("the scales", {source.shape[0]});
  require(source.is_dense(1) && bytes.is_dense(1), "the rows must be dense");
  if (factors) {
    factors->expect("the factors", DType::float32);
    factors->expect_shape("the factors", {source.shape[1]});
    require(factors->is_dense(0), "the factors must be dense");
  }
  return std::make_unique<RoundRows>(source, factors, bytes, scales, threads);
}

}  // namespace fusion::FUSION_ISA
