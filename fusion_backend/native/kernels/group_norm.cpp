#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/summation.h"

namespace fusion::FUSION_ISA {
namespace {

// A vector's lanes are channels if both operands are channels-last. Otherwise they are positions,
// and a group that is not contiguous goes through scratch memory.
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
    groups_ = out.count() > 0 ? groups : 0;
    group_ = channels_ / groups;
    channels_last_ = source.strides[1] == 1 && out.strides[1] == 1 && channels_ > 1;
    if (groups_ == 0) return;
    if (channels_last_) {
      reserve_scratch(3 * channels_ * sizeof(float));
    } else if (!is_packed(source) || !is_packed(out)) {
      reserve_scratch(group_ * positions_ * sizeof(float));
    }
  }

  void run(const Frame& frame) const override {
    parallel_for(threads_, out_.shape[0] * groups_, [&](Index begin, Index end, int thread) {
      float* scratch = thread_scratch<float>(frame, thread);
      while (begin < end) {
        const Index sample = begin / groups_, first = begin % groups_ * group_;
        const auto tile_of = [&](const Operand& operand) {
          const Dims& strides = operand.strides;
          return Tile{frame.data<float>(operand) + sample * strides[0] + first * strides[1],
                      strides[1], strides[2]};
        };
        if (channels_last_) {
          const Index channels = std::min((end - begin) * group_, channels_ - first);
          across_channels(frame, tile_of(source_), tile_of(out_), first, channels, scratch);
          begin += channels / group_;
        } else {
          along_positions(frame, tile_of(source_), tile_of(out_), first, scratch);
          ++begin;
        }
      }
    });
  }

 private:
  bool is_packed(const Operand& operand) const {
    return operand.is_dense(2) && operand.strides[1] == positions_;
  }

  static float value_of(const Frame& frame, const OptionalOperand& parameter, Index channel,
                        float otherwise) {
    return parameter ? frame.data<float>(parameter)[channel * parameter->strides[0]] : otherwise;
  }

  void along_positions(const Frame& frame, Tile from, Tile to, Index first, float* scratch) const {
    const Tile packed{scratch, positions_, 1};
    const float* x = is_packed(source_) ? static_cast<float*>(from.data) : scratch;
    float* y = is_packed(out_) ? static_cast<float*>(to.data) : scratch;
    if (!is_packed(source_)) copy_tile(from, packed, group_, positions_, sizeof(float));
    const Moments moments = moments_of(x, group_ * positions_);
    const float mean = moments.mean, scale = 1 / __builtin_sqrtf(moments.variance + eps_);
    for (Index channel = first; channel < first + group_; ++channel) {
      const float factor = scale * value_of(frame, weight_, channel, 1);
      const float shift = value_of(frame, bias_, channel, 0);
      for_each_vector(positions_, [=](Index i, auto lanes) {
        lanes.store(y + i, (lanes.load(x + i) - mean) * factor + shift);
      });
      x += positions_;
      y += positions_;
    }
    if (!is_packed(out_)) copy_tile(packed, to, group_, positions_, sizeof(float));
  }

  // For each channel, the mean over the positions of x - center, or of its square.
  template <bool kSquare>
  void mean_deviations(Tile from, Index channels, const float* centers, float* means) const {
    for_each_strip<8>(0, channels, [&](Index channel, auto vectors, auto lanes) {
      using Totals = std::array<Vec, vectors.value>;
      const auto leaf = [&](Index begin, Index end) {
        Totals totals{};
        for (Index position = begin; position < end; ++position) {
          const float* x = static_cast<float*>(from.data) + position * from.column_stride;
          for (Index v = 0, at = channel; v < vectors; ++v, at += kLanes) {
            const Vec deviation = lanes.load(x + at) - lanes.load(centers + at);
            totals[v] += kSquare ? deviation * deviation : deviation;
          }
        }
        return totals;
      };
      const Totals totals = fold_halves(0, positions_, kLeaf, leaf, [](Totals a, const Totals& b) {
        return combine_each(a, b, [](Vec x, Vec y) { return x + y; });
      });
      for (int v = 0; v < vectors; ++v) {
        lanes.store(means + channel + v * kLanes, totals[v] / static_cast<float>(positions_));
      }
    });
  }

  void across_channels(const Frame& frame, Tile from, Tile to, Index first, Index channels,
                       float* scratch) const {
    float *means = scratch, *factors = means + channels, *shifts = factors + channels;
    const float* x = static_cast<float*>(from.data);
    const auto pool_groups = [&](float* values) {
      for (Index c = 0; c < channels; c += group_)
        std::fill_n(values + c, group_, mean_of(values + c, group_, values[c]));
    };
    const auto find_means = [&](const float* guesses) {
      mean_deviations<false>(from, channels, guesses, shifts);
      for (Index c = 0; c < channels; ++c) means[c] = guesses[c] + shifts[c];
      pool_groups(means);
    };
    find_means(x);
    mean_deviations<true>(from, channels, means, factors);
    pool_groups(factors);
    bool guessed_badly = false;
    for (Index c = 0; c < channels; ++c) guessed_badly |= is_outlier(x[c], means[c], factors[c]);
    if (guessed_badly) find_means(means);
    for (Index c = 0; c < channels; ++c) {
      factors[c] = value_of(frame, weight_, first + c, 1) / __builtin_sqrtf(factors[c] + eps_);
      shifts[c] = value_of(frame, bias_, first + c, 0);
    }
    float* y = static_cast<float*>(to.data);
    for (Index position = 0; position < positions_; ++position) {
      for_each_vector(channels, [=](Index c, auto lanes) {
        const Vec deviation = lanes.load(x + c) - lanes.load(means + c);
        lanes.store(y + c, deviation * lanes.load(factors + c) + lanes.load(shifts + c));
      });
      x += from.column_stride;
      y += to.column_stride;
    }
  }

  Operand source_, out_;
  OptionalOperand weight_, bias_;
  float eps_;
  Index channels_, positions_;
  Index groups_;  // 0 if there is nothing to do
  Index group_;   // in channels
  bool channels_last_;
};

}  // namespace

StepPtr group_norm(const Operand& source, Index groups, const OptionalOperand& weight,
                   const OptionalOperand& bias, float eps, const Operand& out, int threads) {
  return std::make_unique<GroupNorm>(source, groups, weight, bias, eps, out, threads);
}

}  // namespace fusion::FUSION_ISA
