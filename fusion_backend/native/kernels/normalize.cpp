#include "core/parallel.h"
#include "kernels/kernels.h"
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
    if (out.count() > 0) reserve_scratch(kBuffers * pitch() * sizeof(float));
  }

  void run(const Frame& frame) const override {
    parallel_for(threads_, width_ > 0 ? out_.shape[0] : 0, [&](Index begin, Index end, int thread) {
      const auto buffer = [&](int index) {
        return thread_scratch<float>(frame, thread) + index * pitch();
      };
      const float* weight = weight_ ? dense_row(frame, *weight_, 0, buffer(kWeight)) : nullptr;
      const float* bias = bias_ ? dense_row(frame, *bias_, 0, buffer(kBias)) : nullptr;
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
  bool center_, wide_;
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
