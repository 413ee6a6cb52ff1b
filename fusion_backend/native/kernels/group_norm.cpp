#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/summation.h"

namespace fusion::FUSION_ISA {
namespace {

// A group is worked on where it is contiguous. Other layouts go through scratch memory, in bundles
// of groups that take whole cache lines from a channels-last source.
class GroupNorm : public Step {
 public:
  GroupNorm(const Operand& source, Index groups, const OptionalOperand& weight,
            const OptionalOperand& bias, float eps, const Operand& out, int threads)
      : Step(kernel_name("group_norm"), threads),
        source_(reads(source)),
        out_(writes(out)),
        weight_(reads(weight)),
        bias_(reads(bias)),
        eps_(eps) {
    out.expect("out", DType::float32, 3);
    source.expect("source", DType::float32);
    source.expect_shape("source", out.shape);
    channels_ = out.shape[1];
    positions_ = out.shape[2];
    require(groups > 0 && channels_ % groups == 0, "the groups must divide the channels");
    for (const OptionalOperand& parameter : {weight, bias}) {
      if (!parameter) continue;
      parameter->expect("a weight or bias", DType::float32);
      parameter->expect_shape("a weight or bias", {channels_});
    }
    bundle_ = group_ = std::max<Index>(channels_ / groups, 1);
    if (out.count() > 0 && !(is_packed(source) && is_packed(out))) {
      bundle_ = std::min(round_up(kCacheLine / sizeof(float), group_), channels_);
      reserve_scratch(bundle_ * positions_ * sizeof(float));
    }
  }

  void run(const Frame& frame) const override {
    const Index bundles = positions_ > 0 ? ceil_div(channels_, bundle_) : 0;
    parallel_for(threads_, out_.shape[0] * bundles, [&](Index begin, Index end, int thread) {
      for (Index task = begin; task < end; ++task) {
        run_bundle(frame, task / bundles, task % bundles * bundle_,
                   thread_scratch<float>(frame, thread));
      }
    });
  }

 private:
  bool is_packed(const Operand& operand) const {
    return operand.is_dense(2) && operand.strides[1] == positions_;
  }

  void run_bundle(const Frame& frame, Index sample, Index first, float* scratch) const {
    const Index channels = std::min(bundle_, channels_ - first);
    const auto tile_of = [&](const Operand& operand) {
      const Dims& strides = operand.strides;
      return Tile{frame.data<float>(operand) + sample * strides[0] + first * strides[1], strides[1],
                  strides[2]};
    };
    const Tile from = tile_of(source_), to = tile_of(out_), packed{scratch, positions_, 1};
    const float* x = is_packed(source_) ? static_cast<float*>(from.data) : scratch;
    float* y = is_packed(out_) ? static_cast<float*>(to.data) : scratch;
    if (!is_packed(source_)) copy_tile(from, packed, channels, positions_, sizeof(float));
    for (Index channel = 0; channel < channels; channel += group_) {
      normalize_group(frame, x + channel * positions_, y + channel * positions_, first + channel);
    }
    if (!is_packed(out_)) copy_tile(packed, to, channels, positions_, sizeof(float));
  }

  void normalize_group(const Frame& frame, const float* x, float* y, Index first) const {
    const Index count = group_ * positions_;
    const float mean = mean_of(x, count);
    const float scale = 1 / __builtin_sqrtf(mean_square(x, count, mean) + eps_);
    for (Index channel = first; channel < first + group_; ++channel) {
      const auto value_of = [&](const OptionalOperand& parameter, float otherwise) {
        return parameter ? frame.data<float>(parameter)[channel * parameter->strides[0]]
                         : otherwise;
      };
      const float factor = scale * value_of(weight_, 1), shift = value_of(bias_, 0);
      for_each_vector(positions_, [=](Index i, auto lanes) {
        lanes.store(y + i, (lanes.load(x + i) - mean) * factor + shift);
      });
      x += positions_;
      y += positions_;
    }
  }

  Operand source_, out_;
  OptionalOperand weight_, bias_;
  float eps_;
  Index channels_, positions_;
  Index group_, bundle_;  // in channels
};

}  // namespace

StepPtr group_norm(const Operand& source, Index groups, const OptionalOperand& weight,
                   const OptionalOperand& bias, float eps, const Operand& out, int threads) {
  return std::make_unique<GroupNorm>(source, groups, weight, bias, eps, out, threads);
}

}  // namespace fusion::FUSION_ISA
