#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {
namespace {

using Windows = std::vector<std::vector<PoolWindow>>;

void check_window(const PoolWindow& window, Index size) {
  const auto [first, count, step, divisor] = window;
  require(count >= 0 && step >= 1 && step <= kMaxCount, "a window has a bad count or step");
  require(count == 0 || (first >= 0 && first < size && count - 1 <= (size - 1 - first) / step),
          "a window leaves the source");
}

template <bool kMax>
class Pool : public Step {
 public:
  Pool(const Operand& source, const Windows& windows, const Operand& out, int threads)
      : Step(kernel_name("pool"), threads), source_(reads(source)), out_(writes(out)) {
    source.expect("source", DType::float32, 5);
    out.expect("out", DType::float32);
    require(windows.size() == 3, "there must be a list of windows for each of three axes");
    out.expect_shape("out", {source.shape[0], source.shape[1], std::ssize(windows[0]),
                             std::ssize(windows[1]), std::ssize(windows[2])});
    for (int axis = 0; axis < 3; ++axis) {
      const Index stride = source.strides[axis + 2];
      for (const PoolWindow& window : windows[axis]) {
        check_window(window, source.shape[axis + 2]);
        spans_[axis].push_back({window.count > 0 ? window.first * stride : 0, window.count,
                                window.count > 1 ? window.step * stride : 0,
                                static_cast<float>(window.divisor)});
      }
    }
  }

  void run(const Frame& frame) const override {
    const Dims &shape = out_.shape, &to_strides = out_.strides;
    const bool channels_last = source_.strides[1] == 1 && to_strides[1] == 1 && shape[1] > 1;
    const Index planes = channels_last ? 1 : shape[1];
    const Index lines = shape[0] * planes * shape[2] * shape[3];
    parallel_for(threads_, lines, [&](Index begin, Index end, int) {
      for (Index line = begin; line < end; ++line) {
        const Index h = line % shape[3], d = line / shape[3] % shape[2];
        const Index image = line / shape[3] / shape[2], n = image / planes, c = image % planes;
        const float* from =
            frame.data<float>(source_) + n * source_.strides[0] + c * source_.strides[1];
        float* to = frame.data<float>(out_) + n * to_strides[0] + c * to_strides[1] +
                    d * to_strides[2] + h * to_strides[3];
        for (Index w = 0; w < shape[4]; ++w) {
          const Box box{spans_[0][d], spans_[1][h], spans_[2][w]};
          if (channels_last) {
            pool_channels(box, from, to + w * to_strides[4], shape[1]);
          } else {
            pool_one(box, from, to + w * to_strides[4]);
          }
        }
      }
    });
  }

 private:
  // A window on one axis, in elements of the source's memory.
  struct Span {
    Index offset, count, stride;
    float divisor;
  };
  struct Box {
    Span d, h, w;

    template <class Visit>
    FUSION_INLINE void for_each(const float* from, const Visit& visit) const {
      from += d.offset + h.offset + w.offset;
      for (Index i = 0; i < d.count; ++i) {
        for (Index j = 0; j < h.count; ++j) {
          const float* line = from + i * d.stride + j * h.stride;
          for (Index k = 0; k < w.count; ++k) visit(line + k * w.stride);
        }
      }
    }
    template <class T>
    T finish(T total) const {
      return kMax ? total : total / (d.divisor * h.divisor * w.divisor);
    }
  };

  static constexpr float kStart = kMax ? -kInfinity : 0;
  static Vec combine(Vec total, Vec x) { return kMax ? maximum(total, x) : total + x; }

  // In a vector too, since its maximum has no branch to mispredict.
  __attribute__((flatten)) static void pool_one(const Box& box, const float* from, float* to) {
    Vec total = splat(kStart);
    box.for_each(from, [&](const float* x) { total = combine(total, splat(*x)); });
    *to = box.finish(total[0]);
  }

  __attribute__((flatten)) static void pool_channels(const Box& box, const float* from, float* to,
                                                     Index channels) {
    for_each_strip<8>(0, channels, [&](Index channel, auto vectors, auto lanes) {
      Vec totals[vectors.value];
      for (Vec& total : totals) total = splat(kStart);
      box.for_each(from + channel, [&](const float* x) {
        for (int v = 0; v < vectors; ++v)
          totals[v] = combine(totals[v], lanes.load(x + v * kLanes));
      });
      for (int v = 0; v < vectors; ++v)
        lanes.store(to + channel + v * kLanes, box.finish(totals[v]));
    });
  }

  Operand source_, out_;
  std::vector<Span> spans_[3];
};

}  // namespace

StepPtr pool(Reduction op, const Operand& source, const Windows& windows, const Operand& out,
             int threads) {
  if (op == Reduction::max) return std::make_unique<Pool<true>>(source, windows, out, threads);
  require(op == Reduction::mean, "pooling is by max or mean");
  return std::make_unique<Pool<false>>(source, windows, out, threads);
}

}  // namespace fusion::FUSION_ISA
