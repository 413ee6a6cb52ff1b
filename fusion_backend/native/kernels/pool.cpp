#include <atomic>

#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/quantize.h"
#include "kernels/summation.h"

namespace fusion::FUSION_ISA {
namespace {

using Windows = std::vector<std::vector<PoolWindow>>;

void check_window(const PoolWindow& window, Index size) {
  const auto [first, count, step, divisor] = window;
  require(count >= 0 && step >= 1 && step <= kMaxCount, "a window has a bad count or step");
  require(count == 0 || (first >= 0 && first < size && count - 1 <= (size - 1 - first) / step),
          "a window leaves the source");
}

// A window of more elements than this is summed pairwise.
constexpr Index kLargeWindow = 2 * kLeaf;

using Code = std::optional<Quantization>;

ByteCode checked_code(const char* role, const Operand& operand, const Code& code) {
  operand.expect_rank(role, 5);
  code ? code->check(operand.dtype) : operand.expect(role, DType::float32);
  return {code.value_or(Quantization{}), operand.dtype};
}

enum class Fold { max, sum, pairwise_sum };

// The source's elements are floats or bytes.
template <Fold kFold, class Element>
class Pool : public Step {
  static constexpr bool kMax = kFold == Fold::max;

 public:
  Pool(const Operand& source, const Windows& windows, const Operand& out, int threads,
       const Code& source_code, const Code& out_code)
      : Step(kernel_name("pool"), threads),
        source_(reads(source)),
        out_(writes(out)),
        source_code_(checked_code("source", source, source_code)),
        out_code_(checked_code("out", out, out_code)) {
    if (out_code) reserve_scratch(count_of({out.shape[1], sizeof(float)}));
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
    const bool writes_bytes = out_.dtype != DType::float32;
    std::atomic<bool> finite = true;
    parallel_for(threads_, shape[1] ? lines : 0, [&](Index begin, Index end, int thread) {
      for (Index line = begin; line < end; ++line) {
        const Index h = line % shape[3], d = line / shape[3] % shape[2];
        const Index image = line / shape[3] / shape[2], n = image / planes, c = image % planes;
        const Element* from =
            frame.data<Element>(source_) + n * source_.strides[0] + c * source_.strides[1];
        Index at = n * to_strides[0] + c * to_strides[1] + d * to_strides[2] + h * to_strides[3];
        for (Index w = 0; w < shape[4]; ++w, at += to_strides[4]) {
          const Box box{spans_[0][d], spans_[1][h], spans_[2][w]};
          float* to =
              writes_bytes ? thread_scratch<float>(frame, thread) : frame.data<float>(out_) + at;
          channels_last ? pool_channels(box, from, to, shape[1]) : pool_one(box, from, to);
          if (writes_bytes && !quantize_row(to, nullptr, out_code_, frame.data<uint8_t>(out_) + at,
                                            channels_last ? shape[1] : 1)) {
            finite = false;
          }
        }
      }
    });
    if (!finite) throw NotFinite{};
  }

 private:
  // A window on one axis, in elements of the source's memory.
  struct Span {
    Index offset, count, stride;
    float divisor;
  };
  struct Box {
    Span d, h, w;

    Index count() const { return d.count * h.count * w.count; }
    template <class Visit>
    FUSION_INLINE void for_each(const Element* from, const Visit& visit) const {
      from += d.offset + h.offset + w.offset;
      for (Index i = 0; i < d.count; ++i) {
        for (Index j = 0; j < h.count; ++j) {
          const Element* line = from + i * d.stride + j * h.stride;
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
  static Vec combine(Vec total, Vec x) {
    if (!kMax) return total + x;
    return std::is_same_v<Element, float> ? maximum(total, x) : larger(total, x);
  }

  FUSION_INLINE Vec read(const float* x, auto lanes) const { return lanes.load(x); }
  FUSION_INLINE Vec read(const uint8_t* x, auto lanes) const {
    return source_code_.decode_first(x, lanes.count);
  }
  FUSION_INLINE Vec read_one(const float* x) const { return splat(*x); }
  FUSION_INLINE Vec read_one(const uint8_t* x) const { return source_code_.decode_first(x, 1); }

  // Combines leaf(part) over the parts of a box.
  template <class Leaf>
  FUSION_INLINE static auto fold(const Box& box, const Leaf& leaf) {
    return kFold == Fold::pairwise_sum ? fold_halves(box, leaf) : leaf(box);
  }

  template <class Leaf>
  __attribute__((noinline, flatten)) static auto fold_halves(Box box, const Leaf& leaf)
      -> decltype(leaf(box)) {
    if (box.count() <= kLeaf) return leaf(box);
    Span& span = box.d.count > 1 ? box.d : box.h.count > 1 ? box.h : box.w;
    const Index count = span.count;
    span.count = count / 2;
    const auto first = fold_halves(box, leaf);
    span.offset += span.count * span.stride;
    span.count = count - span.count;
    return combine_each(first, fold_halves(box, leaf), combine);
  }

  // In a vector too, since its maximum has no branch to mispredict.
  __attribute__((flatten)) void pool_one(const Box& box, const Element* from, float* to) const {
    if constexpr (kFold == Fold::pairwise_sum && std::is_same_v<Element, float>) {
      if (box.w.stride == 1) return pool_lines(box, from, to);
    }
    const auto leaf = [=, this](const Box& part) {
      Vec total = splat(kStart);
      part.for_each(from, [&](const Element* x) { total = combine(total, read_one(x)); });
      return std::array{total};
    };
    *to = box.finish(fold(box, leaf)[0][0]);
  }

  // Each dense line of the window is summed in vectors.
  void pool_lines(Box box, const Element* from, float* to) const {
    const Index length = std::exchange(box.w.count, 1);
    const auto leaf = [=, this](const Box& part) {
      Vec total{};
      part.for_each(from, [&](const Element* x) {
        total += sum_vectors(length, [&](Index i, auto lanes) { return read(x + i, lanes); });
      });
      return std::array{total};
    };
    *to = box.finish(fold_halves(box, leaf)[0][0]);
  }

  __attribute__((flatten)) void pool_channels(const Box& box, const Element* from, float* to,
                                              Index channels) const {
    for_each_strip<8>(0, channels, [&](Index channel, auto vectors, auto lanes) {
      const auto totals = fold(box, [=, this](const Box& part) {
        std::array<Vec, vectors.value> sums;
        for (Vec& sum : sums) sum = splat(kStart);
        part.for_each(from + channel, [&](const Element* x) {
          for (int v = 0; v < vectors; ++v) sums[v] = combine(sums[v], read(x + v * kLanes, lanes));
        });
        return sums;
      });
      for (int v = 0; v < vectors; ++v)
        lanes.store(to + channel + v * kLanes, box.finish(totals[v]));
    });
  }

  Operand source_, out_;
  ByteCode source_code_, out_code_;
  std::vector<Span> spans_[3];
};

template <Fold kFold>
StepPtr make_pool(const Operand& source, const Windows& windows, const Operand& out, int threads,
                  const Code& source_code, const Code& out_code) {
  const auto make = [&]<class Element>(Element) -> StepPtr {
    return std::make_unique<Pool<kFold, Element>>(source, windows, out, threads, source_code,
                                                  out_code);
  };
  return source.dtype == DType::float32 ? make(float{}) : make(uint8_t{});
}

bool has_large_window(const Windows& windows) {
  double elements = 1;
  for (const auto& axis : windows) {
    Index longest = 0;
    for (const PoolWindow& window : axis) longest = std::max(longest, window.count);
    elements *= longest;
  }
  return elements > kLargeWindow;
}

}  // namespace

StepPtr pool(Reduction op, const Operand& source, const Windows& windows, const Operand& out,
             int threads, const Code& source_code, const Code& out_code) {
  require(op == Reduction::max || op == Reduction::mean, "pooling is by max or mean");
  const auto make = op == Reduction::max        ? make_pool<Fold::max>
                    : has_large_window(windows) ? make_pool<Fold::pairwise_sum>
                                                : make_pool<Fold::sum>;
  return make(source, windows, out, threads, source_code, out_code);
}

}  // namespace fusion::FUSION_ISA
