#include <cmath>

#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/summation.h"

namespace fusion::FUSION_ISA {
namespace {

// A rule says what a reduction starts from, what it makes of an element, and how it combines two.
// Each function takes a T, or a vector of floats. term(kIdentity) is kIdentity.
template <class T>
struct Sum {
  using Element = T;
  using Total = T;
  static constexpr T kIdentity = 0;
  static auto term(auto x) { return x; }
  static auto combine(auto a, auto b) { return a + b; }
};

struct SumOfMagnitudes : Sum<float> {
  static float term(float x) { return __builtin_fabsf(x); }
  static double term(double x) { return __builtin_fabs(x); }
  static Vec term(Vec x) { return abs(x); }
};

struct SumOfSquares : Sum<float> {
  static auto term(auto x) { return x * x; }
};

template <class T>
struct Prod : Sum<T> {
  static constexpr T kIdentity = 1;
  static auto combine(auto a, auto b) { return a * b; }
};

template <class Rule>
struct Wide : Rule {
  using Total = double;
};

template <class T>
struct Max : Sum<T> {
  using Limits = std::numeric_limits<T>;
  static constexpr T kIdentity = Limits::has_infinity ? -Limits::infinity() : Limits::min();
  static auto combine(auto a, auto b) { return maximum(a, b); }
};

template <class T>
struct Min : Sum<T> {
  using Limits = std::numeric_limits<T>;
  static constexpr T kIdentity = Limits::has_infinity ? Limits::infinity() : Limits::max();
  static auto combine(auto a, auto b) { return minimum(a, b); }
};

class ReduceBase : public Step {
 protected:
  ReduceBase(Reduction op, const Operand& source, const std::vector<int>& axes, const Operand& out,
             int threads)
      : Step(kernel_name("reduce"), threads), op_(op), source_(reads(source)), out_(writes(out)) {
    Dims kept = source.shape, reduced(source.rank(), 1);
    for (int axis : axes) {
      source.expect_axis(axis);
      kept[axis] = 1;
      reduced[axis] = source.shape[axis];
    }
    out.expect("out", source.dtype);
    out.expect_shape("out", kept);
    kept_ = Nest(kept, {source.strides, out.strides});
    reduced_ = Nest(reduced, {source.strides});
    one_line_ = reduced_.count() == reduced_.columns();
    require((op != Reduction::max && op != Reduction::min) || reduced_.count() > 0 ||
                kept_.count() == 0,
            "there is no max or min of no elements");
    reserve_scratch(0, threads * sizeof(int64_t));
  }

  // Calls visit(offset, count, stride) on the lines that hold these of the reduced elements.
  template <class Visit>
  FUSION_INLINE void for_each_line(Index begin, Index end, const Visit& visit) const {
    const Index stride = reduced_.column_stride(0);
    while (begin < end) {
      Patch patch{0, 0, begin, 1, end - begin};
      if (!one_line_) patch = reduced_.first_patch(begin, end);
      const Index offset = one_line_ ? begin * stride : reduced_.offset(0, patch);
      for (Index row = 0; row < patch.rows; ++row) {
        visit(offset + row * reduced_.row_stride(0), patch.columns, stride);
      }
      begin += patch.rows * patch.columns;
    }
  }

  Reduction op_;
  Operand source_, out_;
  Nest kept_, reduced_;
  bool one_line_;
};

template <class Rule>
class Reduce : public ReduceBase {
  using T = typename Rule::Element;
  using Total = typename Rule::Total;
  static constexpr bool kFloat = std::is_same_v<T, float>, kWide = std::is_same_v<Total, double>;

 public:
  Reduce(Reduction op, const Operand& source, const std::vector<int>& axes, const Operand& out,
         int threads)
      : ReduceBase(op, source, axes, out, threads) {}

  void run(const Frame& frame) const override {
    if (kept_.count() == 1 && threads_ > 1) return reduce_all(frame);
    parallel_for(threads_, kept_.count(), [&](Index begin, Index end, int) {
      kept_.for_each_patch(begin, end, [&](const Patch& patch) {
        const T* from = frame.data<T>(source_) + kept_.offset(0, patch);
        T* to = frame.data<T>(out_) + kept_.offset(1, patch);
        for (Index row = 0; row < patch.rows; ++row) {
          reduce_row(from + row * kept_.row_stride(0), to + row * kept_.row_stride(1),
                     patch.columns);
        }
      });
    });
  }

 private:
  static constexpr auto combine = [](auto a, auto b) { return Rule::combine(a, b); };

  T finish(Total total) const {
    if constexpr (kFloat) {
      if (op_ == Reduction::mean) return total / reduced_.count();
      if (op_ == Reduction::norm2) return std::sqrt(total);
    }
    return total;
  }

  void reduce_all(const Frame& frame) const {
    Total* const totals = reinterpret_cast<Total*>(frame.scratch);
    std::fill_n(totals, threads_, Rule::kIdentity);
    parallel_for(threads_, reduced_.count(), [&](Index begin, Index end, int thread) {
      totals[thread] = fold(frame.data<T>(source_), begin, end);
    });
    for (int thread = 1; thread < threads_; ++thread) *totals = combine(*totals, totals[thread]);
    *frame.data<T>(out_) = finish(*totals);
  }

  void reduce_row(const T* from, T* to, Index count) const {
    const Index from_stride = kept_.column_stride(0), to_stride = kept_.column_stride(1);
    if constexpr (kFloat) {
      if (from_stride == 1 && kept_.columns() > 1) {
        return for_each_strip<4>(0, count, [&](Index column, auto vectors, auto lanes) {
          const auto totals = fold_side_by_side<vectors.value>(from + column, lanes);
          const Total* total = reinterpret_cast<const Total*>(totals.data());
          for (Index i = 0; i < std::min(vectors * kLanes, count - column); ++i) {
            to[(column + i) * to_stride] = finish(total[i]);
          }
        });
      }
    }
    const Index length = reduced_.count(), stride = reduced_.column_stride(0);
    const auto each = [&](const auto& fold_one) __attribute__((flatten)) {
      for (Index i = 0; i < count; ++i)
        to[i * to_stride] = finish(fold_one(from + i * from_stride));
    };
    if (one_line_ && has_dense_lines()) {
      each([=](const T* x) { return fold_dense(x, length); });
    } else if (one_line_ && length <= kLeaf) {
      each([=](const T* x) { return fold_elements(x, length, stride); });
    } else {
      each([&](const T* x) { return fold(x, 0, length); });
    }
  }

  bool has_dense_lines() const {
    return kFloat && reduced_.column_stride(0) == 1 && reduced_.columns() >= kLanes;
  }

  static Total fold_elements(const T* from, Index count, Index stride) {
    Total total = Rule::kIdentity;
    for (Index i = 0; i < count; ++i) total = combine(total, Rule::term(Total{from[i * stride]}));
    return total;
  }

  static Total fold_dense(const T* from, Index count) {
    if constexpr (kWide) {
      return wide_sum(count, [=](Index i) { return Rule::term(Total{from[i]}); });
    } else if constexpr (kFloat) {
      const auto term = [=](Index i, auto lanes) {
        return Rule::term(lanes.load(from + i, Rule::kIdentity));
      };
      return fold_vectors(count, Rule::kIdentity, term, combine);
    } else {
      return fold_elements(from, count, 1);
    }
  }

  // One result, from any number of lines.
  __attribute__((noinline)) Total fold(const T* from, Index begin, Index end) const {
    const bool dense = has_dense_lines();
    const auto leaf = [&](Index first, Index last) {
      Total total = Rule::kIdentity;
      for_each_line(first, last, [&](Index offset, Index count, Index stride) {
        total = combine(total, dense ? fold_dense(from + offset, count)
                                     : fold_elements(from + offset, count, stride));
      });
      return total;
    };
    const Index leaf_size = !kFloat ? kMaxCount : dense ? kLeaf * reduced_.columns() : kLeaf;
    return fold_halves(begin, end, leaf_size, leaf, combine);
  }

  // Neighbouring results, one in each lane.
  template <int kVectors, class Lanes>
    requires(!kWide)
  std::array<Vec, kVectors> fold_side_by_side(const float* from, Lanes lanes) const {
    using Totals = std::array<Vec, kVectors>;
    const auto leaf = [&](Index first, Index last) __attribute__((flatten)) {
      Totals totals;
      for (Vec& total : totals) total = splat(Rule::kIdentity);
      for_each_line(first, last, [&](Index offset, Index count, Index stride) {
        for (Index i = 0; i < count; ++i) {
          for (int v = 0; v < kVectors; ++v) {
            const Vec x = lanes.load(from + offset + i * stride + v * kLanes);
            totals[v] = combine(totals[v], Rule::term(x));
          }
        }
      });
      return totals;
    };
    return fold_halves(0, reduced_.count(), kLeaf, leaf, [](const Totals& a, const Totals& b) {
      return combine_each(a, b, combine);
    });
  }

  template <int kVectors, class Lanes>
    requires kWide
  std::array<double, kVectors * kLanes> fold_side_by_side(const float* from, Lanes lanes) const {
    std::array<double, kVectors * kLanes> totals{};
    const Index width = kVectors * lanes.count;
    for_each_line(0, reduced_.count(), [&](Index offset, Index count, Index stride) {
      for (Index i = 0; i < count; ++i) {
        const float* x = from + offset + i * stride;
#pragma omp simd
        for (Index lane = 0; lane < width; ++lane) totals[lane] += Rule::term(Total{x[lane]});
      }
    });
    return totals;
  }
};

}  // namespace

StepPtr reduce(Reduction op, const Operand& source, const std::vector<int>& axes,
               const Operand& out, int threads, bool wide) {
  const auto make = [&]<class Rule>(Rule) -> StepPtr {
    return std::make_unique<Reduce<Rule>>(op, source, axes, out, threads);
  };
  const auto extreme = [&]<class T>(T) {
    return op == Reduction::max ? make(Max<T>{}) : make(Min<T>{});
  };
  const bool is_extreme = op == Reduction::max || op == Reduction::min;
  if (source.dtype == DType::boolean && is_extreme) return extreme(uint8_t{});
  if (source.dtype == DType::int64 && is_extreme) return extreme(int64_t{});
  // Unsigned, so that it wraps around as eager's does.
  if (source.dtype == DType::int64 && op == Reduction::sum) return make(Sum<uint64_t>{});
  if (source.dtype == DType::int64 && op == Reduction::prod) return make(Prod<uint64_t>{});
  source.expect("the source of this reduction", DType::float32);
  if (is_extreme) return extreme(float{});
  if (op == Reduction::prod) return make(Prod<float>{});
  const auto sum = [&]<class Rule>(Rule) { return wide ? make(Wide<Rule>{}) : make(Rule{}); };
  if (op == Reduction::norm1) return sum(SumOfMagnitudes{});
  return op == Reduction::norm2 ? sum(SumOfSquares{}) : sum(Sum<float>{});
}

}  // namespace fusion::FUSION_ISA
