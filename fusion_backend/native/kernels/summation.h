// Long reductions, done pairwise so that the rounding error grows with the logarithm of the length.
#pragma once

#include <array>

#include "kernels/simd.h"

namespace fusion::FUSION_ISA {

// So many terms may be added up one after another.
constexpr Index kLeaf = 32;

template <class Leaf, class Combine>
__attribute__((noinline)) auto fold_halves(Index begin, Index end, Index leaf_size,
                                           const Leaf& leaf, const Combine& combine)
    -> decltype(leaf(begin, end)) {
  if (end - begin <= leaf_size) return leaf(begin, end);
  const Index middle = begin + round_up((end - begin) / 2, leaf_size);
  const auto first = fold_halves(begin, middle, leaf_size, leaf, combine);
  return combine(first, fold_halves(middle, end, leaf_size, leaf, combine));
}

// Combines leaf(begin, end) over ranges of at most `leaf_size`. A single one is worked out in line.
template <class Leaf, class Combine>
FUSION_INLINE auto fold_pairwise(Index begin, Index end, Index leaf_size, const Leaf& leaf,
                                 const Combine& combine) {
  if (end - begin <= leaf_size) return leaf(begin, end);
  return fold_halves(begin, end, leaf_size, leaf, combine);
}

template <size_t kVectors, class Combine>
FUSION_INLINE auto combine_each(std::array<Vec, kVectors> a, const std::array<Vec, kVectors>& b,
                                const Combine& combine) {
  for (size_t v = 0; v < kVectors; ++v) a[v] = combine(a[v], b[v]);
  return a;
}

// Combines term(position, lanes) over `count` floats. Lanes beyond the end must give `identity`.
template <class Term, class Combine>
FUSION_INLINE float fold_vectors(Index count, float identity, const Term& term,
                                 const Combine& combine) {
  const auto leaf = [&](Index begin, Index end) __attribute__((flatten)) {
    Vec totals[4] = {splat(identity), splat(identity), splat(identity), splat(identity)};
    for_each_strip<4>(begin, end, [&](Index position, auto vectors, auto lanes) {
#pragma GCC unroll 4
      for (int v = 0; v < vectors.value; ++v) {
        totals[v] = combine(totals[v], term(position + v * kLanes, lanes));
      }
    });
    return combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]));
  };
  return fold_lanes(fold_pairwise(0, count, 128 * kLanes, leaf, combine), combine);
}

template <class Term>
FUSION_INLINE float sum_vectors(Index count, const Term& term) {
  return fold_vectors(count, 0, term, [](Vec a, Vec b) { return a + b; });
}

// The sum of term(i) in float64, which has digits enough to need no pairing.
template <class Term>
FUSION_INLINE double wide_sum(Index count, const Term& term) {
  constexpr Index kAtOnce = 16;
  double totals[kAtOnce] = {}, total = 0;
  Index done = 0;
  for (; done + kAtOnce <= count; done += kAtOnce) {
#pragma omp simd
    for (Index i = 0; i < kAtOnce; ++i) totals[i] += term(done + i);
  }
  for (Index i = 0; i < std::min(done, kAtOnce); ++i) total += totals[i];
  for (; done < count; ++done) total += term(done);
  return total;
}

// Summed as distances from a guess. If that is an element, the mean of equal elements is exact.
FUSION_INLINE float mean_of(const float* x, Index count, float guess) {
  const auto distance = [=](Index i, auto lanes) { return lanes.load(x + i, guess) - guess; };
  return guess + sum_vectors(count, distance) / count;
}

// The distances from an outlier are large, and their rounding swamps the mean. It is then taken
// again with itself as the guess. The variance hardly depends on that error, and can stay.
FUSION_INLINE bool is_outlier(float guess, float mean, float variance) {
  return (guess - mean) * (guess - mean) > 16 * variance;
}

// The mean of (x - center)^2.
FUSION_INLINE float mean_square(const float* x, Index count, float center) {
  const auto square = [=](Index i, auto lanes) {
    const Vec deviation = lanes.load(x + i, center) - center;
    return deviation * deviation;
  };
  return sum_vectors(count, square) / count;
}

struct Moments {
  float mean, variance;
};

FUSION_INLINE Moments moments_of(const float* x, Index count) {
  const float mean = mean_of(x, count, *x), variance = mean_square(x, count, mean);
  return {is_outlier(*x, mean, variance) ? mean_of(x, count, mean) : mean, variance};
}

}  // namespace fusion::FUSION_ISA
