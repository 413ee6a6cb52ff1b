// A tile of a product, whose sums live in registers.
#pragma once

#include "kernels/product.h"

#define FUSION_UNROLL _Pragma("GCC unroll 16")

namespace fusion::FUSION_ISA {

// Left to itself, the compiler reads a vector again for each row, or spills the accumulators.
FUSION_INLINE Vec in_register(Vec x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

// A walk over memory, with one step for each step of a tile.
struct Prefetch {
  uintptr_t address;
  Index step;

  // Over what is upcoming, in so many steps.
  static Prefetch over(const Product& p, Index steps) {
    if (p.upcoming_count == 0 || steps == 0) return {reinterpret_cast<uintptr_t>(p.b), 0};
    const Index step = ceil_div(p.upcoming_count * Index{sizeof(float)}, steps);
    return {reinterpret_cast<uintptr_t>(p.upcoming), std::min(step, kCacheLine)};
  }

  FUSION_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
  }
};

// Some columns of a product.
struct Strip {
  const Product& product;
  Index column, columns;
  const float* bias;  // whole vectors
  Prefetch& prefetch;

  // Each calls `use` with where a row starts, and with the stride of the rows.
  template <bool kLow, class Use>
  FUSION_INLINE void with_c(Index row, const Use& use) const {
    const Index stride = product.c_row, at = row * stride + column;
    kLow&& product.low_c ? use(product.low_c + at, stride) : use(product.c + at, stride);
  }
  template <bool kLow, class Use>
  FUSION_INLINE void with_addend(Index row, const Use& use) const {
    const Index stride = product.addend_row, at = row * stride + column;
    if (product.addend) use(product.addend + at, stride);
    if (kLow && product.low_addend) use(product.low_addend + at, stride);
  }
};

// With `kLow`, the product is of bfloat16.
template <int kRows, int kVectors>
struct Accumulators {
  static constexpr Index kWidth = kVectors * kLanes;
  Vec sums[kRows][kVectors];

  template <class Update>
  FUSION_INLINE void each(const Update& update) {
    FUSION_UNROLL for (int i = 0; i < kRows; ++i) {
      FUSION_UNROLL for (int j = 0; j < kVectors; ++j) update(sums[i][j], i, j * kLanes);
    }
  }

  template <bool kLow>
  FUSION_INLINE void add_outer_product(const float* a, Index a_row, const float* b) {
    Vec across[kVectors];
    FUSION_UNROLL for (int j = 0; j < kVectors; ++j) across[j] = in_register(load(b + j * kLanes));
    each([&](Vec& sum, int i, Index j) {
      const float* x = a + i * a_row;
      const Vec w = across[j / kLanes];
      sum = kLow ? with_pair_products(sum, x, w) : sum + splat(*x) * w;
    });
  }

  template <class T>
  FUSION_INLINE void store_to(T* first, Index stride) {
    each([&](Vec& sum, int i, Index j) { store(first + i * stride + j, sum); });
  }

  // The tile below is far away in memory, where the CPU would not look for it.
  template <bool kLow = false>
  FUSION_INLINE void prefetch_below(const Strip& strip, Index row) {
    const auto prefetch = [&](auto* first, Index stride) {
      each([&](Vec&, int i, Index j) {
        if (j * sizeof *first % kCacheLine != 0) return;
        __builtin_prefetch(first + (i + kRows) * stride + j + kLanes - 1, 0, 2);
      });
    };
    strip.with_c<kLow>(row, prefetch);
    strip.with_addend<kLow>(row, prefetch);
  }

  // From a b + bias to the destination, for a strip of whole vectors.
  template <bool kLow>
  FUSION_INLINE void finish(const Strip& strip, Index row) {
    const Product& p = strip.product;
    if (p.scale != 1) each([&](Vec& sum, int, Index) { sum *= p.scale; });
    strip.with_addend<kLow>(row, [&](auto* first, Index stride) {
      each([&](Vec& sum, int i, Index j) { sum += load(first + i * stride + j); });
    });
    if (!p.clamp.is_open()) each([&](Vec& sum, int, Index) { sum = p.clamp(sum); });
    if (p.activation) {
      alignas(kCacheLine) float values[kRows * kWidth];
      store_to(values, kWidth);
      (*p.activation)(values, kRows* kWidth);
      each([&](Vec& sum, int i, Index j) { sum = load(values + i * kWidth + j); });
    }
    strip.with_c<kLow>(row, [&](auto* first, Index stride) { store_to(first, stride); });
  }
};

}  // namespace fusion::FUSION_ISA
