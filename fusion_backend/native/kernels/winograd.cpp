// A 3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications.
//
// Each 6x6 tile of the source and each filter is evaluated at 6x6 points. At each point the
// convolution is then a matrix product over the channels, and the 36 results give 4x4 pixels.
#include <array>

#include "core/tasks.h"
#include "kernels/matrix_kernels.h"
#include "kernels/product.h"

namespace fusion::FUSION_ISA {
namespace {

constexpr Index kFilter = 3, kOut = 4, kIn = kOut + kFilter - 1, kPoints = kIn * kIn;

// The points are 0, +-kA, +-kB and infinity. These lose fewer digits than 1 and 2 do.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;

template <size_t kSize>
using Line = std::array<Vec, kSize>;

FUSION_INLINE Line<kIn> transform_source(const Line<kIn>& d) {
  const Vec even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
  const Vec even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
  return {d[4] - (kA2 + kB2) * d[2] + kA2 * kB2 * d[0],
          even_a + kA * odd_a,
          even_a - kA * odd_a,
          even_b + kB * odd_b,
          even_b - kB * odd_b,
          d[5] - (kA2 + kB2) * d[3] + kA2 * kB2 * d[1]};
}

FUSION_INLINE Line<kIn> transform_filter(const Line<kFilter>& g) {
  const auto at = [&](float point, float other_squared) {
    return (g[0] + point * g[1] + point * point * g[2]) /
           (2 * point * point * (point * point - other_squared));
  };
  return {g[0] / (kA2 * kB2), at(kA, kB2), at(-kA, kB2), at(kB, kA2), at(-kB, kA2), g[2]};
}

FUSION_INLINE Line<kOut> transform_result(const Line<kIn>& m) {
  const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  return {m[0] + even_a + even_b, kA * odd_a + kB * odd_b, kA2 * even_a + kB2 * even_b,
          m[5] + kA2 * kA * odd_a + kB2 * kB * odd_b};
}

// Applies `transform` down the columns and then along the rows: get(y, x) in, put(y, x, value) out.
template <size_t kFrom, size_t kTo, Line<kTo> (*transform)(const Line<kFrom>&), class Get,
          class Put>
__attribute__((flatten)) FUSION_INLINE void transform_square(const Get& get, const Put& put) {
  Line<kFrom> rows[kTo];
  for (size_t x = 0; x < kFrom; ++x) {
    Line<kFrom> column;
    for (size_t y = 0; y < kFrom; ++y) column[y] = get(y, x);
    const Line<kTo> transformed = transform(column);
    for (size_t y = 0; y < kTo; ++y) rows[y][x] = transformed[y];
  }
  for (size_t y = 0; y < kTo; ++y) {
    const Line<kTo> transformed = transform(rows[y]);
    for (size_t x = 0; x < kTo; ++x) put(y, x, transformed[x]);
  }
}

void expect_filters(const Operand& weight, const Operand& filters) {
  weight.expect("the weight", DType::float32, 4);
  filters.expect("the filters", DType::float32, 4);
  const Index outputs = weight.shape[0], inputs = weight.shape[1];
  weight.expect_shape("the weight", {outputs, inputs, kFilter, kFilter});
  filters.expect_shape("the filters",
                       {kPoints, ceil_div(outputs, kStripColumns), inputs, kStripColumns});
  require(filters.is_dense(3), "a panel's row must be dense");
}

class WinogradFilters final : public Step {
 public:
  WinogradFilters(const Operand& weight, const Operand& out, int threads)
      : Step(kernel_name("winograd_filters"), threads), weight_(reads(weight)), out_(writes(out)) {}

  void run(const Frame& frame) const override {
    const Index inputs = weight_.shape[1];
    const Dims &from = weight_.strides, &to = out_.strides;
    for_each_task(threads_, out_.shape[1] * inputs, [&](Index task, int) {
      const Index panel = task / inputs, input = task % inputs;
      for (Index j = 0; j < kStripColumns; j += kLanes) {
        const Index first = panel * kStripColumns + j;
        const Index lanes = std::min(kLanes, weight_.shape[0] - first);
        const float* weight = frame.data<float>(weight_) + first * from[0] + input * from[1];
        float* out = frame.data<float>(out_) + panel * to[1] + input * to[2] + j;
        transform_square<kFilter, kIn, transform_filter>(
            [&](Index y, Index x) {
              float taps[kLanes] = {};
              for (Index i = 0; i < lanes; ++i)
                taps[i] = weight[i * from[0] + y * from[2] + x * from[3]];
              return load(taps);
            },
            [&](Index y, Index x, Vec value) { store(out + (y * kIn + x) * to[0], value); });
      }
    });
  }

 private:
  Operand weight_, out_;
};

class Winograd final : public Step {
 public:
  Winograd(const Operand& source, const Operand& weight, const Operand& filters,
           const OptionalOperand& bias, const OptionalOperand& addend, Clamp clamp, Index top,
           Index left, const Operand& out, int threads)
      : Step(kernel_name("winograd"), threads),
        source_(reads(source)),
        weight_(reads(weight)),
        filters_(reads(filters)),
        bias_(reads(bias)),
        addend_(reads(addend)),
        out_(writes(out)),
        clamp_(clamp),
        top_(top),
        left_(left),
        inputs_(source.shape[1]),
        outputs_(out.shape[1]),
        tiles_down_(ceil_div(out.shape[2], kOut)),
        tiles_across_(ceil_div(out.shape[3], kOut)) {
    const Index tiles = count_of({out.shape[0], tiles_down_, tiles_across_});
    shares_block_ = tiles < kBlockTiles * threads;
    blocks_ =
        row_blocks(tiles, shares_block_ ? 1 : round_up(ceil_div(tiles, kBlockTiles), threads));
    // The extra line keeps the 36 points of a tile out of each other's cache sets.
    const auto plane = [&](Index channels) {
      return round_up(count_of({blocks_.largest(), round_up(channels, kLanes)}), 32) + 16;
    };
    source_plane_ = plane(inputs_);
    result_plane_ = plane(outputs_);
    const Index bytes = count_of({kPoints, source_plane_ + result_plane_, sizeof(float)});
    reserve_scratch(shares_block_ ? 0 : bytes, shares_block_ ? bytes : 0);
  }

  void run(const Frame& frame) const override {
    if (out_.count() == 0) return;
    if (shares_block_)
      return run_block(frame, 0, reinterpret_cast<float*>(frame.scratch), threads_);
    for_each_task(threads_, blocks_.count(), [&](Index block, int thread) {
      run_block(frame, block, thread_scratch<float>(frame, thread), 1);
    });
  }

 private:
  // Enough tiles to hide the fetching of the filters, and few enough to stay in cache.
  static constexpr Index kBlockTiles = 32;

  // The first pixel of a tile of the destination.
  struct Corner {
    Index image, y, x;
  };

  Corner corner_of(Index tile) const {
    const Index row = tile / tiles_across_;
    return {row / tiles_down_, row % tiles_down_ * kOut, tile % tiles_across_ * kOut};
  }

  static float* pixel(const Frame& frame, const Operand& operand, Index image, Index y, Index x) {
    const Dims& strides = operand.strides;
    return frame.data<float>(operand) + image * strides[0] + y * strides[2] + x * strides[3];
  }

  // Null in the padding.
  const float* source_pixel(const Frame& frame, Index image, Index y, Index x) const {
    y -= top_;
    x -= left_;
    const bool inside = y >= 0 && y < source_.shape[2] && x >= 0 && x < source_.shape[3];
    return inside ? pixel(frame, source_, image, y, x) : nullptr;
  }

  void run_block(const Frame& frame, Index block, float* sources, int threads) const {
    const Index first = blocks_.begin(block), tiles = blocks_.size(block);
    const Index source_row = round_up(inputs_, kLanes), result_row = round_up(outputs_, kLanes);
    const Index panels = filters_.shape[1];
    float* results = sources + kPoints * source_plane_;
    const auto panel_at = [&](Index task) {
      return frame.data<float>(filters_) + task / panels * filters_.strides[0] +
             task % panels * filters_.strides[1];
    };

    for_each_task(threads, tiles, [&](Index tile, int) {
      read_tile(frame, corner_of(first + tile), sources + tile * source_row);
    });
    for_each_task(threads, kPoints * panels, [&](Index task, int) {
      const Index point = task / panels, column = task % panels * kStripColumns;
      multiply({
          .rows = tiles,
          .columns = std::min(kStripColumns, result_row - column),
          .depth = inputs_,
          .a = sources + point * source_plane_,
          .a_row = source_row,
          .a_step = 1,
          .b = panel_at(task),
          .b_step = filters_.strides[2],
          .c = results + point * result_plane_ + column,
          .c_row = result_row,
          .upcoming = panel_at(task + 1 < kPoints * panels ? task + 1 : 0),
          .upcoming_count = inputs_ * kStripColumns,
      });
    });
    for_each_task(threads, tiles, [&](Index tile, int) {
      write_tile(frame, corner_of(first + tile), results + tile * result_row);
    });
  }

  void read_tile(const Frame& frame, Corner corner, float* to) const {
    const float* pixels[kIn][kIn];
    for (Index y = 0; y < kIn; ++y) {
      for (Index x = 0; x < kIn; ++x) {
        pixels[y][x] = source_pixel(frame, corner.image, corner.y + y, corner.x + x);
      }
    }
    const Index plane = source_plane_;
    for_each_vector(inputs_, [&](Index channel, auto lanes) {
      transform_square<kIn, kIn, transform_source>(
          [&](Index y, Index x) {
            return pixels[y][x] ? lanes.load(pixels[y][x] + channel) : Vec{};
          },
          [&](Index y, Index x, Vec value) { store(to + (y * kIn + x) * plane + channel, value); });
    });
  }

  void write_tile(const Frame& frame, Corner corner, const float* from) const {
    const Index height = std::min(kOut, out_.shape[2] - corner.y);
    const Index width = std::min(kOut, out_.shape[3] - corner.x);
    float* out = pixel(frame, out_, corner.image, corner.y, corner.x);
    const float* addend =
        addend_ ? pixel(frame, *addend_, corner.image, corner.y, corner.x) : nullptr;
    const Dims& addend_strides = (addend_ ? *addend_ : out_).strides;
    const Index addend_y = addend_strides[2], addend_x = addend_strides[3];
    const Index out_y = out_.strides[2], out_x = out_.strides[3], plane = result_plane_;
    const float* bias = frame.data<float>(bias_);
    const Clamp clamp = clamp_;

    for_each_vector(outputs_, [&](Index channel, auto lanes) {
      Vec sums[kOut][kOut], nan_unless_finite{};
      transform_square<kIn, kOut, transform_result>(
          [&](Index y, Index x) { return load(from + (y * kIn + x) * plane + channel); },
          [&](Index y, Index x, Vec value) {
            sums[y][x] = value;
            nan_unless_finite += value * 0;
          });
      if (sum_lanes(nan_unless_finite) != 0) convolve_directly(frame, corner, channel, sums);
      const Vec shift = bias ? lanes.load(bias + channel) : Vec{};
      for (Index y = 0; y < height; ++y) {
        for (Index x = 0; x < width; ++x) {
          Vec value = sums[y][x] + shift;
          if (addend) value += lanes.load(addend + y * addend_y + x * addend_x + channel);
          lanes.store(out + y * out_y + x * out_x + channel, clamp(value));
        }
      }
    });
  }

  // The transforms spread a NaN over its whole tile, and make one of an infinity.
  __attribute__((noinline, cold)) void convolve_directly(const Frame& frame, Corner corner,
                                                         Index channel,
                                                         Vec (&sums)[kOut][kOut]) const {
    for (Index y = 0; y < kOut; ++y) {
      for (Index x = 0; x < kOut; ++x) {
        for (Index lane = 0; lane < std::min(kLanes, outputs_ - channel); ++lane) {
          sums[y][x][lane] =
              convolve(frame, corner.image, corner.y + y, corner.x + x, channel + lane);
        }
      }
    }
  }

  float convolve(const Frame& frame, Index image, Index y, Index x, Index output) const {
    const Dims& strides = weight_.strides;
    float sum = 0;
    for (Index tap = 0; tap < kFilter * kFilter; ++tap) {
      const Index down = tap / kFilter, across = tap % kFilter;
      const float* source = source_pixel(frame, image, y + down, x + across);
      const float* weight = pixel(frame, weight_, output, down, across);
      for (Index i = 0; source && i < inputs_ && sum == sum; ++i) {
        sum += source[i] * weight[i * strides[1]];
      }
    }
    return sum;
  }

  Operand source_, weight_, filters_;
  OptionalOperand bias_, addend_;
  Operand out_;
  Clamp clamp_;
  Index top_, left_, inputs_, outputs_, tiles_down_, tiles_across_;
  // With few tiles the threads work on one block together, so that each filter is read just once.
  bool shares_block_;
  Pieces blocks_;
  Index source_plane_, result_plane_;
};

}  // namespace

StepPtr winograd_filters(const Operand& weight, const Operand& out, int threads) {
  expect_filters(weight, out);
  return std::make_unique<WinogradFilters>(weight, out, threads);
}

StepPtr winograd(const Operand& source, const Operand& weight, const Operand& filters,
                 const OptionalOperand& bias, const OptionalOperand& addend, float low, float high,
                 Index top, Index left, const Operand& out, int threads) {
  expect_filters(weight, filters);
  source.expect("the source", DType::float32, 4);
  out.expect("the destination", DType::float32, 4);
  source.expect_shape("the source",
                      {out.shape[0], weight.shape[1], source.shape[2], source.shape[3]});
  out.expect_shape("the destination", {out.shape[0], weight.shape[0], out.shape[2], out.shape[3]});
  require(source.is_dense(1) && out.is_dense(1), "the channels must be dense");
  require(top >= 0 && top <= kMaxCount && left >= 0 && left <= kMaxCount, "impossible padding");
  if (bias) {
    bias->expect("the bias", DType::float32);
    bias->expect_shape("the bias", {out.shape[1]});
    require(bias->is_dense(0), "the bias must be dense");
  }
  if (addend) {
    addend->expect("the addend", DType::float32);
    addend->expect_shape("the addend", out.shape);
    require(addend->is_dense(1), "the channels must be dense");
  }
  return std::make_unique<Winograd>(source, weight, filters, bias, addend, Clamp{low, high}, top,
                                    left, out, threads);
}

}  // namespace fusion::FUSION_ISA
