// Floats to bytes and back, four vectors at a time: those make one vector of bytes.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>

#include "core/step.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

#define FUSION_EACH_OF_QUAD(v) _Pragma("GCC unroll 4") for (int v = 0; v < 4; ++v)

namespace fusion::FUSION_ISA {

constexpr Index kQuadLanes = 4 * kLanes;
using Quad = std::array<Vec, 4>;
using ByteVec = uint8_t __attribute__((vector_size(kQuadLanes)));

// Moves fewer than kMost bytes, in pieces of falling size.
template <Index kMost>
FUSION_INLINE void copy_few(void* to, const void* from, Index bytes) {
  Index done = 0;
#pragma GCC unroll 8
  for (Index piece = kMost / 2; piece > 0; piece /= 2) {
    if (bytes & piece) {
      std::memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, piece);
      done += piece;
    }
  }
}

// The lanes of a quad that lie inside a row: all of them, or the first few. The others read as 0.
struct WholeQuad {
  FUSION_INLINE Vec load(const float* from, int v) const {
    return FUSION_ISA::load(from + v * kLanes);
  }
  FUSION_INLINE void store(float* to, int v, Vec value) const {
    FUSION_ISA::store(to + v * kLanes, value);
  }
  FUSION_INLINE void store(uint8_t* to, ByteVec bytes) const {
    std::memcpy(to, &bytes, kQuadLanes);
  }
  FUSION_INLINE const uint8_t* whole(const uint8_t* from, ByteVec&) const { return from; }
};
struct PartialQuad {
  Index count;
  FUSION_INLINE Vec load(const float* from, int v) const {
    return load_first(from + v * kLanes, count - v * kLanes);
  }
  FUSION_INLINE void store(float* to, int v, Vec value) const {
    const Index left = count - v * kLanes;
    if (left >= kLanes) return FUSION_ISA::store(to + v * kLanes, value);
    if (left > 0) store_first(to + v * kLanes, value, left);
  }
#if FUSION_LANES == 16
  FUSION_INLINE __mmask64 mask() const { return (uint64_t{1} << count) - 1; }
  FUSION_INLINE void store(uint8_t* to, ByteVec bytes) const {
    _mm512_mask_storeu_epi8(to, mask(), __m512i(bytes));
  }
#else
  FUSION_INLINE void store(uint8_t* to, ByteVec bytes) const {
    copy_few<kQuadLanes>(to, &bytes, count);
  }
#endif
  // The same bytes, where a whole quad of them can be read.
  FUSION_INLINE const uint8_t* whole(const uint8_t* from, ByteVec& spare) const {
#if FUSION_LANES == 16
    spare = ByteVec(_mm512_maskz_loadu_epi8(mask(), from));
#else
    spare = ByteVec{};
    copy_few<kQuadLanes>(&spare, from, count);
#endif
    return reinterpret_cast<const uint8_t*>(&spare);
  }
};

// Calls body(position, lanes) for each quad of `count` elements.
template <class Body>
__attribute__((flatten)) FUSION_INLINE void for_each_quad(Index count, const Body& body) {
  Index position = 0;
  for (; position + kQuadLanes <= count; position += kQuadLanes) body(position, WholeQuad{});
  if (position < count) body(position, PartialQuad{count - position});
}

// Notes whether all that it is shown is finite: zero times anything else is NaN.
class FiniteCheck {
 public:
  FUSION_INLINE void see(const Quad& x) { FUSION_EACH_OF_QUAD(v) marks_[v % 2] += x[v] * 0; }
  bool passed() const { return sum_lanes(marks_[0] + marks_[1]) == 0; }

 private:
  Vec marks_[2] = {};
};

// A byte for each lane, with zeros above it.
FUSION_INLINE IntVec widened(const uint8_t* from) {
#if FUSION_LANES == 16
  return IntVec(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_epi8(from)));
#elif FUSION_LANES == 8
  return IntVec(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#else
  return IntVec{from[0], from[1], from[2], from[3]};
#endif
}

// A quantization, ready for use. An int8 is the uint8 128 above it, with the top bit flipped.
class ByteCode {
 public:
  ByteCode() = default;
  ByteCode(Quantization quantization, DType dtype)
      : scale_(quantization.scale),
        inverse_(1 / quantization.scale),
        flip_(dtype == DType::int8 ? 0x80 : 0),
        zero_(quantization.zero_point + flip_) {}

  FUSION_INLINE ByteVec encode(const Quad& x) const {
    Quad y;
    FUSION_EACH_OF_QUAD(v) y[v] = x[v] * inverse_;
    return from_steps(y);
  }
  FUSION_INLINE Vec decode(const uint8_t* from) const { return steps(from) * scale_; }

  // The same, for values in units of the scale.
  FUSION_INLINE ByteVec from_steps(Quad y) const {
    FUSION_EACH_OF_QUAD(v) y[v] = smaller(y[v], splat(255));
    return saturated(y) ^ flip_;
  }
  FUSION_INLINE Vec steps(const uint8_t* from) const {
    return __builtin_convertvector((widened(from) ^ flip_) - zero_, Vec);
  }

  // Reads only the first `count` bytes. The other lanes are of no use.
  FUSION_INLINE Vec decode_first(const uint8_t* from, Index count) const {
    if (count == kLanes) return decode(from);
    uint8_t bytes[kLanes] = {};
    copy_few<kLanes>(bytes, from, count);
    return decode(bytes);
  }

 private:
  // clamp(round(y) + zero, 0, 255), for y <= 255. Packing works within each 128 bits.
  FUSION_INLINE ByteVec saturated(const Quad& y) const {
#if FUSION_LANES == 16
    const auto words = [&](int v) {
      const auto whole = [](Vec x) { return _mm512_maskz_cvtps_epi32(0xffff, x); };
      return _mm512_adds_epi16(_mm512_packs_epi32(whole(y[v]), whole(y[v + 1])),
                               _mm512_set1_epi16(zero_));
    };
    const IntVec order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return ByteVec(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(order),
                                                  _mm512_packus_epi16(words(0), words(2))));
#elif FUSION_LANES == 8
    const auto words = [&](int v) {
      return _mm256_adds_epi16(
          _mm256_packs_epi32(_mm256_cvtps_epi32(y[v]), _mm256_cvtps_epi32(y[v + 1])),
          _mm256_set1_epi16(zero_));
    };
    return ByteVec(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(words(0), words(2)),
                                               __m256i(IntVec{0, 4, 1, 5, 2, 6, 3, 7})));
#else
    constexpr float kRounder = 0x1.8p23f;  // a sum with it has no bits left for a fraction
    ByteVec bytes;
    FUSION_EACH_OF_QUAD(v) {
      const Vec inside = smaller(larger(y[v], splat(-zero_)), splat(255 - zero_));
      const IntVec whole = IntVec(inside + kRounder) + zero_;
      for (int lane = 0; lane < kLanes; ++lane) bytes[v * kLanes + lane] = whole[lane];
    }
    return bytes;
#endif
  }

  float scale_ = 1, inverse_ = 1;
  uint8_t flip_ = 0;
  int zero_ = 0;
};

// Quantizes `count` floats, each times its factor if there are any. False if one is not finite.
[[nodiscard]] bool quantize_row(const float* from, const float* factors, ByteCode code, uint8_t* to,
                                Index count);
void dequantize_row(const uint8_t* from, ByteCode code, float* to, Index count);

}  // namespace fusion::FUSION_ISA
