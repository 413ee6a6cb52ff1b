// Vectors of bfloat16, for the products that AVX-512 BF16 takes in pairs.
#pragma once

#include "kernels/convert.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {

// Whether this form has the functions below. The CPU must still have their instructions.
constexpr bool kHasBFloat16 = kLanes == 16;

using BFloat16Vec [[gnu::vector_size(kLanes * sizeof(uint16_t)), gnu::aligned(2)]] = uint16_t;

// These are in assembly, so that one build serves the CPUs that lack them too.
#if FUSION_LANES == 16
#define FUSION_BF16(...) asm(__VA_ARGS__)
#else
#define FUSION_BF16(...) __builtin_trap()
#endif

// `sum`, plus the products of the two numbers at `pair` with each lane's two in `pairs`.
// A subnormal counts as 0, here and in `store`.
FUSION_INLINE Vec with_pair_products(Vec sum, const float* pair, [[maybe_unused]] Vec pairs) {
  uint32_t bits;
  std::memcpy(&bits, static_cast<const void*>(pair), sizeof bits);
  FUSION_BF16("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(BitsVec{} + bits), "v"(pairs));
  return sum;
}

FUSION_INLINE Vec load([[maybe_unused]] const BFloat16* from) {
  BitsVec bits{};
  FUSION_BF16("vpmovzxwd %1, %0" : "=v"(bits) : "m"(*reinterpret_cast<const BFloat16Vec*>(from)));
  return Vec(bits << 16);
}

FUSION_INLINE void store(BFloat16* to, [[maybe_unused]] Vec value) {
  BFloat16Vec rounded{};
  FUSION_BF16("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(value));
  std::memcpy(to, &rounded, sizeof rounded);
}

}  // namespace fusion::FUSION_ISA
