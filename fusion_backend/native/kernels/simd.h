// Vectors of the width that this form of the kernels is compiled for.
#pragma once

#if FUSION_LANES == 16
#include <immintrin.h>
#endif

#include <cstring>
#include <limits>
#include <utility>

#include "core/isa.h"
#include "core/operand.h"

#define FUSION_INLINE inline __attribute__((always_inline))

namespace fusion::FUSION_ISA {

constexpr Index kLanes = FUSION_LANES;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Operators work by lane and take scalars too; `a * b + c` is fused where the CPU can. Comparing
// gives an IntVec of 0 and -1, and `mask ? a : b` selects by lane.
using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntVec = int32_t __attribute__((vector_size(kLanes * sizeof(float))));
using BitsVec = uint32_t __attribute__((vector_size(kLanes * sizeof(float))));

// What a step reports as its kernel, such as "softmax:avx2".
inline std::string kernel_name(const char* name) {
  return std::string(name) + ":" + name_of(Isa::FUSION_ISA);
}

// Subtracting keeps the sign of a zero, which adding would not.
FUSION_INLINE Vec splat(float value) { return value - Vec{}; }

FUSION_INLINE Vec load(const float* from) {
  Vec value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

FUSION_INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

// Reads only the first `count` lanes. The loop becomes a masked load where the CPU has one.
FUSION_INLINE Vec load_first(const float* from, Index count, float rest = 0) {
  float lanes[kLanes];
#pragma omp simd simdlen(kLanes)
  for (int lane = 0; lane < int{kLanes}; ++lane) {
    lanes[lane] = lane < static_cast<int>(count) ? from[lane] : rest;
  }
  return load(lanes);
}

// Writes only the first `count` lanes, in pieces of falling size: masked stores are slow on AMD.
FUSION_INLINE void store_first(float* to, Vec value, Index count) {
  float lanes[kLanes];
  store(lanes, value);
  const float* from = lanes;
#pragma GCC unroll 8
  for (Index piece = kLanes; piece > 0; piece /= 2) {
    if (count & piece) {
      std::memcpy(to, from, piece * sizeof(float));
      to += piece;
      from += piece;
    }
  }
}

// The lanes that one round of for_each_vector covers: all of them, or the first few.
struct Whole {
  static constexpr Index count = kLanes;
  FUSION_INLINE Vec load(const float* from, float = 0) const { return FUSION_ISA::load(from); }
  FUSION_INLINE void store(float* to, Vec value) const { FUSION_ISA::store(to, value); }
};
struct Partial {
  Index count;
  FUSION_INLINE Vec load(const float* from, float rest = 0) const {
    return load_first(from, count, rest);
  }
  FUSION_INLINE void store(float* to, Vec value) const { store_first(to, value, count); }
};

// Calls body(position, lanes) for each vector of `count` floats, the last of which may be Partial.
template <class Body>
__attribute__((flatten)) FUSION_INLINE void for_each_vector(Index count, const Body& body) {
  Index position = 0;
  for (; position + kLanes <= count; position += kLanes) body(position, Whole{});
  if (position < count) body(position, Partial{count - position});
}

// Like for_each_vector, for a body that keeps several vectors in registers. It calls
// body(position, vectors, lanes), where `vectors` is a constant that falls from kMost to 1.
template <int kMost, class Body>
FUSION_INLINE void for_each_strip(Index begin, Index end, const Body& body) {
  constexpr std::integral_constant<int, kMost> vectors;
  for (; begin + kMost * kLanes <= end; begin += kMost * kLanes) body(begin, vectors, Whole{});
  if constexpr (kMost > 1) {
    if (begin < end) for_each_strip<kMost / 2>(begin, end, body);
  } else if (begin < end) {
    body(begin, vectors, Partial{end - begin});
  }
}

// Each returns `b` if either is NaN, as the instructions of x86 do. Beside a constant, GCC makes a
// comparison and a blend of the plain form.
#if FUSION_LANES == 16
FUSION_INLINE Vec larger(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
FUSION_INLINE Vec smaller(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__) && FUSION_LANES == 8
FUSION_INLINE Vec larger(Vec a, Vec b) { return __builtin_ia32_maxps256(a, b); }
FUSION_INLINE Vec smaller(Vec a, Vec b) { return __builtin_ia32_minps256(a, b); }
#else
FUSION_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
FUSION_INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
#endif

// Each returns NaN if either is, as eager does. They take scalars too.
template <class T>
FUSION_INLINE T maximum(T a, T b) {
  return a != a ? a : (a > b ? a : b);
}
template <class T>
FUSION_INLINE T minimum(T a, T b) {
  return a != a ? a : (a < b ? a : b);
}

FUSION_INLINE Vec abs(Vec x) { return Vec(BitsVec(x) & 0x7fffffffu); }

FUSION_INLINE Vec copy_sign(Vec magnitude, Vec sign) {
  return Vec(BitsVec(abs(magnitude)) | (BitsVec(sign) & 0x80000000u));
}

// Picks lanes, of which those of `b` count on from those of `a`.
template <int... kLane, class Vector>
FUSION_INLINE Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kLane...});
#endif
}

// Exchanges each lane with the one `kDistance` away.
template <Index kDistance, Index... kLane>
FUSION_INLINE Vec exchange(Vec x, std::integer_sequence<Index, kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(x, x);
}

// Combines all lanes pairwise.
template <Index kDistance = kLanes / 2, class Combine>
FUSION_INLINE float fold_lanes(Vec x, const Combine& combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    const Vec other = exchange<kDistance>(x, std::make_integer_sequence<Index, kLanes>{});
    return fold_lanes<kDistance / 2>(combine(x, other), combine);
  }
}

FUSION_INLINE float sum_lanes(Vec x) {
  return fold_lanes(x, [](Vec a, Vec b) { return a + b; });
}

// May miss a NaN.
FUSION_INLINE float largest_lane(Vec x) {
  return fold_lanes(x, [](Vec a, Vec b) { return larger(a, b); });
}

}  // namespace fusion::FUSION_ISA
