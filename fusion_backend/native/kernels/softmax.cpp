// A NaN that the search for the largest value misses still reaches the sum, and so the whole line.
#include <cmath>

#include "kernels/along_axis.h"
#include "kernels/kernels.h"
#include "kernels/summation.h"
#include "kernels/vector_math.h"

namespace fusion::FUSION_ISA {
namespace {

// exp with its subnormals, whose logarithms are finite. Masked scores are spared the underflow,
// which is slow on some CPUs.
FUSION_INLINE Vec power_of(Vec x) {
  const IntVec vanishes = x < -104;
  return vanishes ? Vec{} : exp(vanishes ? Vec{} : x);
}

FUSION_INLINE float largest_of(const float* x, Index length) {
  return fold_vectors(
      length, -kInfinity, [=](Index i, auto lanes) { return lanes.load(x + i, -kInfinity); },
      [](Vec a, Vec b) { return larger(a, b); });
}

void softmax_of_line(const float* x, float* y, Index length, bool take_log) {
  const float largest = largest_of(x, length);
  const float total = sum_vectors(length, [=](Index i, auto lanes) {
    const Vec power = power_of(lanes.load(x + i, -kInfinity) - largest);
    if (!take_log) lanes.store(y + i, power);
    return power;
  });
  if (take_log) {
    const Vec shift = log(splat(total));
    for_each_vector(length, [=](Index i, auto lanes) {
      lanes.store(y + i, lanes.load(x + i) - largest - shift);
    });
  } else {
    const float scale = 1 / total;
    for_each_vector(length,
                    [=](Index i, auto lanes) { lanes.store(y + i, lanes.load(y + i) * scale); });
  }
}

// `y` is not `x`, since a log-softmax reads that again after the powers are stored.
void wide_softmax_of_line(const float* x, float* y, Index length, bool take_log) {
  const float largest = largest_of(x, length);
  for_each_vector(length, [=](Index i, auto lanes) {
    lanes.store(y + i, power_of(lanes.load(x + i) - largest));
  });
  const double total = wide_sum(length, [=](Index i) { return y[i]; });
  if (take_log) {
    const double shift = std::log(total);
    for (Index i = 0; i < length; ++i) y[i] = x[i] - double{largest} - shift;
  } else {
    const double scale = 1 / total;
    for (Index i = 0; i < length; ++i) y[i] *= scale;
  }
}

// In place, on a line in each lane. Their elements lie `pitch` apart.
void softmax_side_by_side(float* x, Index pitch, Index length, bool take_log) {
  Vec largest = load(x);
  for (Index i = 1; i < length; ++i) largest = larger(largest, load(x + i * pitch));
  const auto leaf = [=](Index begin, Index end) {
    Vec total{};
    for (Index i = begin; i < end; ++i) {
      const Vec shifted = load(x + i * pitch) - largest, power = power_of(shifted);
      store(x + i * pitch, take_log ? shifted : power);
      total += power;
    }
    return total;
  };
  const Vec total = fold_pairwise(0, length, 64, leaf, [](Vec a, Vec b) { return a + b; });
  const Vec correction = take_log ? log(total) : 1 / total;
  for (Index i = 0; i < length; ++i) {
    const Vec value = load(x + i * pitch);
    store(x + i * pitch, take_log ? value - correction : value * correction);
  }
}

void wide_softmax_side_by_side(float* x, Index pitch, Index length, bool take_log) {
  Vec largest = load(x);
  for (Index i = 1; i < length; ++i) largest = larger(largest, load(x + i * pitch));
  double totals[kLanes] = {};
  for (Index i = 0; i < length; ++i) {
    const Vec shifted = load(x + i * pitch) - largest, power = power_of(shifted);
    store(x + i * pitch, take_log ? shifted : power);
    for (Index lane = 0; lane < kLanes; ++lane) totals[lane] += power[lane];
  }
  for (double& total : totals) total = take_log ? std::log(total) : 1 / total;
  for (Index i = 0; i < length; ++i) {
    float* const row = x + i * pitch;
#pragma omp simd
    for (Index lane = 0; lane < kLanes; ++lane) {
      row[lane] = take_log ? row[lane] - totals[lane] : row[lane] * totals[lane];
    }
  }
}

class Softmax : public AlongAxis {
 public:
  Softmax(const Operand& source, int axis, bool log, const Operand& out, int threads, bool wide)
      : AlongAxis("softmax", source, axis, out, threads), log_(log), wide_(wide) {
    source.expect("source", DType::float32);
    constexpr Index kShortLine = 4 * kLanes, kBlockFloats = 4096;
    const bool dense = source.is_dense(axis) && out.is_dense(axis);
    by_line_ = dense && (length_ >= kShortLine || source.count() < length_ * kLanes / 2);
    block_ = round_up(ceil_div(kBlockFloats, std::max<Index>(length_, 1)), 16);
    if (!by_line_ && source.count() > 0) reserve_scratch(block_ * length_ * sizeof(float));
  }

  void run(const Frame& frame) const override {
    for_each_tile(frame, [&](Tile from, Tile to, Index lines, int thread) {
      for (Index line = 0; line < lines; line += by_line_ ? 1 : block_) {
        float* x = static_cast<float*>(from.data) + line * from.row_stride;
        float* y = static_cast<float*>(to.data) + line * to.row_stride;
        if (by_line_) {
          wide_ ? wide_softmax_of_line(x, y, length_, log_) : softmax_of_line(x, y, length_, log_);
        } else {
          run_block({x, from.column_stride, from.row_stride}, {y, to.column_stride, to.row_stride},
                    std::min(block_, lines - line), thread_scratch<float>(frame, thread));
        }
      }
    });
  }

 private:
  // The columns of these tiles are the lines.
  void run_block(Tile from, Tile to, Index lines, float* block) const {
    const Index pitch = round_up(lines, kLanes);
    if (pitch > lines) {
      for (Index i = 1; i <= length_; ++i) store(block + i * pitch - kLanes, Vec{});
    }
    copy_tile(from, {block, pitch, 1}, length_, lines, sizeof(float));
    for (Index line = 0; line < lines; line += kLanes) {
      wide_ ? wide_softmax_side_by_side(block + line, pitch, length_, log_)
            : softmax_side_by_side(block + line, pitch, length_, log_);
    }
    copy_tile({block, pitch, 1}, to, length_, lines, sizeof(float));
  }

  bool log_, wide_, by_line_;
  Index block_;  // the lines that are packed side by side at once
};

}  // namespace

StepPtr softmax(const Operand& source, int axis, bool log, const Operand& out, int threads,
                bool wide) {
  return std::make_unique<Softmax>(source, axis, log, out, threads, wide);
}

}  // namespace fusion::FUSION_ISA
