#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/strips.h"
#include "kernels/summation.h"

namespace fusion::FUSION_ISA {
namespace {

class Normalize : public Step {
 public:
  Normalize(const Operand& source, const OptionalOperand& residual, const OptionalOperand& weight,
            const OptionalOperand& bias, float eps, bool center, const Operand& out, int threads,
            bool wide)
      : Step(kernel_name("normalize"), threads),
        source_(reads(source)),
        out_(writes(out)),
        residual_(reads(residual)),
        weight_(reads(weight)),
        bias_(reads(bias)),
        eps_(eps),
        center_(center),
        wide_(wide) {
    out.expect("out", DType::float32, 2);
    width_ = out.shape[1];
    const auto check = [](const char* role, const OptionalOperand& operand, const Dims& shape) {
      if (!operand) return;
      operand->expect(role, DType::float32);
      operand->expect_shape(role, shape);
    };
    check("source", source, out.shape);
    check("residual", residual, out.shape);
    check("weight", weight, {width_});
    check("bias", bias, {width_});
    by_lanes_ = !residual && !wide && width_ <= kShortRow && out.shape[0] >= kLanes;
    const Index floats = kBuffers * pitch() + (by_lanes_ ? width_ * kStripColumns : 0);
    if (out.count() > 0) reserve_scratch(floats * sizeof(float));
  }

  void run(const Frame& frame) const override {
    parallel_for(threads_, width_ > 0 ? out_.shape[0] : 0, [&](Index begin, Index end, int thread) {
      const auto buffer = [&](int index) {
        return thread_scratch<float>(frame, thread) + index * pitch();
      };
      const float* weight = weight_ ? dense_row(frame, *weight_, 0, buffer(kWeight)) : nullptr;
      const float* bias = bias_ ? dense_row(frame, *bias_, 0, buffer(kBias)) : nullptr;
      if (by_lanes_) return normalize_by_lanes(frame, begin, end, weight, bias, buffer(kBuffers));
      for (Index row = begin; row < end; ++row) {
        const float* x = dense_row(frame, source_, row, buffer(kSource));
        const float* residual =
            residual_ ? dense_row(frame, *residual_, row, buffer(kResidual)) : nullptr;
        float* target = frame.data<float>(out_) + row * out_.strides[0];
        float* y = out_.is_dense(1) ? target : buffer(kSource);
        normalize_row(x, residual, weight, bias, y, buffer(kSource));
        if (y != target) {
          copy_tile({y, 0, 1}, {target, 0, out_.strides[1]}, 1, width_, sizeof(float));
        }
      }
    });
  }

 private:
  enum { kSource, kResidual, kWeight, kBias, kBuffers };

  // Up to this width, summing across lanes would take longer than all the rest of a row.
  static constexpr Index kShortRow = 64;

  Index pitch() const { return round_up(width_, kLanes); }

  const float* dense_row(const Frame& frame, const Operand& operand, Index row,
                         float* buffer) const {
    float* data = frame.data<float>(operand) + row * operand.strides[0];
    if (operand.is_dense(operand.rank() - 1)) return data;
    copy_tile({data, 0, operand.strides.back()}, {buffer, 0, 1}, 1, width_, sizeof(float));
    return buffer;
  }

  void normalize_row(const float* x, const float* residual, const float* weight, const float* bias,
                     float* y, float* buffer) const {
    if (residual) {
      for_each_vector(width_, [=](Index i, auto lanes) {
        store(buffer + i, lanes.load(x + i) + lanes.load(residual + i));
      });
      x = buffer;
    }
    float mean = 0, scale = 1;
    if (wide_) {
      standardize_wide(x, buffer);
      x = buffer;
    } else {
      const auto moments = center_ ? moments_of(x, width_) : Moments{0, mean_square(x, width_, 0)};
      mean = moments.mean;
      scale = 1 / __builtin_sqrtf(moments.variance + eps_);
    }
    for_each_vector(width_, [=](Index i, auto lanes) {
      Vec value = (lanes.load(x + i) - mean) * scale;
      if (weight) value *= lanes.load(weight + i);
      if (bias) value += lanes.load(bias + i);
      lanes.store(y + i, value);
    });
  }

  // With a row in each lane. The mean is taken as `moments_of` takes it for an outlier.
  void normalize_by_lanes(const Frame& frame, Index begin, Index end, const float* weight,
                          const float* bias, float* strip) const {
    const Index width = width_;
    for (Index row = begin; row < end; row += kStripColumns) {
      const Index rows = std::min(kStripColumns, end - row);
      pack_strip(frame.data<float>(source_) + row * source_.strides[0], source_.strides[1],
                 source_.strides[0], width, rows, strip);
      for (float* x = strip; x < strip + rows; x += kLanes) {
        const auto at = [&](Index i) { return x + i * kStripColumns; };
        Vec mean{}, rest{}, squares{};
        if (center_) {
          for (Index i = 1; i < width; ++i) mean += load(at(i)) - load(x);
          mean = load(x) + mean / float(width);
        }
        for (Index i = 0; i < width; ++i) {
          const Vec deviation = load(at(i)) - mean;
          rest += deviation;
          squares += deviation * deviation;
        }
        if (center_) mean += rest / float(width);
        Vec scale = squares / float(width) + eps_;
        for (int lane = 0; lane < kLanes; ++lane) scale[lane] = 1 / __builtin_sqrtf(scale[lane]);
        for (Index i = 0; i < width; ++i) {
          Vec value = (load(at(i)) - mean) * scale;
          if (weight) value *= weight[i];
          if (bias) value += bias[i];
          store(at(i), value);
        }
      }
      unpack_strip(strip, width, rows, frame.data<float>(out_) + row * out_.strides[0],
                   out_.strides[1], out_.strides[0]);
    }
  }

  // Neither statistic is rounded to float32, where the mean of large numbers would lose its digits.
  __attribute__((noinline)) void standardize_wide(const float* x, float* y) const {
    const double mean = center_ ? wide_sum(width_, [=](Index i) { return x[i]; }) / width_ : 0;
    const double squares = wide_sum(width_, [=](Index i) { return (x[i] - mean) * (x[i] - mean); });
    const double scale = 1 / __builtin_sqrt(squares / width_ + eps_);
    for (Index i = 0; i < width_; ++i) y[i] = (x[i] - mean) * scale;
  }

  Operand source_, out_;
  OptionalOperand residual_, weight_, bias_;
  float eps_;
  bool center_, wide_, by_lanes_;
  Index width_;
};

}  // namespace

StepPtr normalize(const Operand& source, const OptionalOperand& residual,
                  const OptionalOperand& weight, const OptionalOperand& bias, float eps,
                  bool center, const Operand& out, int threads, bool wide) {
  return std::make_unique<Normalize>(source, residual, weight, bias, eps, center, out, threads,
                                     wide);
}

}  // namespace fusion::FUSION_ISA
