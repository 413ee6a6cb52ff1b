// Reading a channels-last image at places between its pixels.
#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {
namespace {

enum class Padding { zeros, border, reflection };

class GridSample final : public Step {
 public:
  GridSample(const Operand& source, const Operand& grid, bool nearest, Padding padding,
             bool align_corners, const Operand& out, int threads)
      : Step(kernel_name("grid_sample"), threads),
        source_(reads(source)),
        grid_(reads(grid)),
        out_(writes(out)),
        nearest_(nearest),
        align_corners_(align_corners),
        padding_(padding) {}

  void run(const Frame& frame) const override {
    const Index height = out_.shape[1], width = out_.shape[2];
    parallel_for(threads_, out_.shape[0] * height, [&](Index begin, Index end, int) {
      for (Index line = begin; line < end; ++line) {
        const Index image = line / height, row = line % height;
        for (Index column = 0; column < width; ++column) {
          const float* point = pixel(frame, grid_, image, row, column);
          sample(frame, image, place(point[grid_.strides[3]], source_.shape[1]),
                 place(point[0], source_.shape[2]), pixel(frame, out_, image, row, column));
        }
      }
    });
  }

 private:
  static float* pixel(const Frame& frame, const Operand& x, Index image, Index row, Index column) {
    return frame.data<float>(x) + image * x.strides[0] + row * x.strides[1] + column * x.strides[2];
  }

  // From -1 to 1 across the image, to pixels.
  float place(float coordinate, Index size) const {
    const float span = align_corners_ ? size - 1 : size, start = align_corners_ ? 0 : -0.5f;
    float at = (coordinate + 1) * (span / 2) + start;
    if (padding_ == Padding::zeros) return at;
    if (padding_ == Padding::reflection && span > 0) {
      const float distance = __builtin_fabsf(at - start), period = 2 * span;
      const float extra = distance - __builtin_truncf(distance / period) * period;
      at = std::min(extra, period - extra) + start;
    }
    return at > 0 ? std::min<float>(at, size - 1) : 0;
  }

  // Null outside the image.
  const float* source_pixel(const Frame& frame, Index image, float y, float x) const {
    const bool is_inside = y >= 0 && y < source_.shape[1] && x >= 0 && x < source_.shape[2];
    return is_inside ? pixel(frame, source_, image, y, x) : nullptr;
  }

  void sample(const Frame& frame, Index image, float y, float x, float* out) const {
    const auto read = [](const float* from, Index i, auto lanes) {
      return from ? lanes.load(from + i) : Vec{};
    };
    if (nearest_) {
      const float* from =
          source_pixel(frame, image, __builtin_nearbyintf(y), __builtin_nearbyintf(x));
      return for_each_vector(
          out_.shape[3], [&](Index i, auto lanes) { lanes.store(out + i, read(from, i, lanes)); });
    }
    const float top = __builtin_floorf(y), left = __builtin_floorf(x);
    const float down = y - top, across = x - left;
    const float* corners[4];
    float weights[4];
    for (int corner = 0; corner < 4; ++corner) {
      corners[corner] = source_pixel(frame, image, top + corner / 2, left + corner % 2);
      weights[corner] = (corner / 2 ? down : 1 - down) * (corner % 2 ? across : 1 - across);
    }
    for_each_vector(out_.shape[3], [&](Index i, auto lanes) {
      Vec sum{};
      for (int corner = 0; corner < 4; ++corner) {
        sum += read(corners[corner], i, lanes) * weights[corner];
      }
      lanes.store(out + i, sum);
    });
  }

  Operand source_, grid_, out_;
  bool nearest_, align_corners_;
  Padding padding_;
};

Padding padding_named(const std::string& name) {
  if (name == "zeros") return Padding::zeros;
  if (name == "border") return Padding::border;
  require(name == "reflection", "there is no padding '" + name + "'");
  return Padding::reflection;
}

}  // namespace

StepPtr grid_sample(const Operand& source, const Operand& grid, bool nearest,
                    const std::string& padding, bool align_corners, const Operand& out,
                    int threads) {
  source.expect("the source", DType::float32, 4);
  grid.expect("the grid", DType::float32, 4);
  grid.expect_shape("the grid", {source.shape[0], grid.shape[1], grid.shape[2], 2});
  out.expect("out", DType::float32);
  out.expect_shape("out", {source.shape[0], grid.shape[1], grid.shape[2], source.shape[3]});
  require(source.is_dense(3) && out.is_dense(3), "the channels must be dense");
  return std::make_unique<GridSample>(source, grid, nearest, padding_named(padding), align_corners,
                                      out, threads);
}

}  // namespace fusion::FUSION_ISA
