// A product is cut into strips of a few vectors, and a strip into tiles that live in registers.
#include "kernels/product.h"

#include "kernels/matrix_kernels.h"

#define FUSION_UNROLL _Pragma("GCC unroll 16")

namespace fusion::FUSION_ISA {
namespace {

constexpr int kAccumulators = kRegisters * 3 / 4;
constexpr int kMaxVectors = kRegisters == 32 ? 4 : 3;
// Each row of a tile takes a general register.
constexpr int kMaxRows = 8;
// A register sums so many products and then starts again, since a long sum rounds more coarsely.
constexpr Index kRun = 256;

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
};

// Some columns of a product.
struct Strip {
  const Product& product;
  Index column, columns;
  const float* bias;  // whole vectors
  Prefetch& prefetch;
};

// For the tiles whose last vector is partial.
__attribute__((noinline)) void store_ragged(const Strip& strip, const float* sums, Index row,
                                            Index rows) {
  const Product& p = strip.product;
  for (Index i = row; i < row + rows; ++i, sums += round_up(strip.columns, kLanes)) {
    for_each_vector(strip.columns, [&](Index j, auto lanes) {
      Vec value = load(sums + j) * p.scale;
      if (p.addend) value += lanes.load(p.addend + i * p.addend_row + strip.column + j);
      lanes.store(p.c + i * p.c_row + strip.column + j, p.clamp(value));
    });
  }
}

template <int kRows, int kVectors>
struct Accumulators {
  Vec sums[kRows][kVectors];

  template <class Update>
  FUSION_INLINE void each(const Update& update) {
    FUSION_UNROLL for (int i = 0; i < kRows; ++i) {
      FUSION_UNROLL for (int j = 0; j < kVectors; ++j) update(sums[i][j], i, j * kLanes);
    }
  }

  FUSION_INLINE void add_outer_product(const float* a, Index a_row, const float* b) {
    Vec across[kVectors];
    FUSION_UNROLL for (int j = 0; j < kVectors; ++j) across[j] = in_register(load(b + j * kLanes));
    each([&](Vec& sum, int i, Index j) { sum += splat(a[i * a_row]) * across[j / kLanes]; });
  }
};

// Unless it is `kDeep`, the product has one run. Even testing for a second would slow a short one.
template <int kRows, int kVectors, bool kDeep>
__attribute__((flatten)) FUSION_INLINE void multiply_tile(const Strip& strip, Index row) {
  const Product& p = strip.product;
  const Index a_row = p.a_row, a_step = p.a_step, b_step = p.b_step, c_row = p.c_row;
  const float* a = p.a + row * a_row;
  const float* b = p.b + strip.column;
  float* c = p.c + row * c_row + strip.column;
  const float* addend = p.addend ? p.addend + row * p.addend_row + strip.column : nullptr;

  Accumulators<kRows, kVectors> tile;
  tile.each([&](Vec& sum, int, Index j) { sum = load(strip.bias + j); });
  // The tile below is far away in memory, where the CPU would not look for it.
  const auto prefetch_below = [&](const float* first, Index row_stride) {
    tile.each([&](Vec&, int i, Index j) {
      if (j % 16 == 0) __builtin_prefetch(first + (i + kRows) * row_stride + j + kLanes - 1, 0, 2);
    });
  };
  prefetch_below(c, c_row);
  if (addend) prefetch_below(addend, p.addend_row);

  Prefetch prefetch = strip.prefetch;
  const auto advance = [&](Accumulators<kRows, kVectors>& into) {
    __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address), 0, 2);
    prefetch.address += prefetch.step;
    into.add_outer_product(a, a_row, b);
    a += a_step;
    b += b_step;
  };
  float earlier[kRows][kVectors * kLanes];  // the sums of the runs so far
  for (Index done = 0;; done += kRun) {
    Index steps = kDeep ? std::min(kRun, p.depth - done) : p.depth;
    // With so few sums, each addition would wait for the one before it.
    if constexpr (kRows * kVectors <= 4) {
      Accumulators<kRows, kVectors> odd{};
      for (; steps >= 2; steps -= 2) {
        advance(tile);
        advance(odd);
      }
      tile.each([&](Vec& sum, int i, Index j) { sum += odd.sums[i][j / kLanes]; });
    }
    for (; steps > 0; --steps) advance(tile);
    if (done > 0) tile.each([&](Vec& sum, int i, Index j) { sum += load(&earlier[i][j]); });
    if (!kDeep || done + kRun >= p.depth) break;
    tile.each([&](Vec& sum, int i, Index j) { store(&earlier[i][j], std::exchange(sum, Vec{})); });
    asm("" : "+m"(earlier));  // or they would compete with the tile for registers
  }
  strip.prefetch.address = prefetch.address;

  if (strip.columns < kVectors * kLanes) {
    float sums[kRows][kVectors * kLanes];
    tile.each([&](Vec& sum, int i, Index j) { store(&sums[i][j], sum); });
    return store_ragged(strip, sums[0], row, kRows);
  }
  if (p.scale != 1) tile.each([&](Vec& sum, int, Index) { sum *= p.scale; });
  if (addend)
    tile.each([&](Vec& sum, int i, Index j) { sum += load(addend + i * p.addend_row + j); });
  if (!p.clamp.is_open()) tile.each([&](Vec& sum, int, Index) { sum = p.clamp(sum); });
  tile.each([&](Vec& sum, int i, Index j) { store(c + i * c_row + j, sum); });
}

constexpr int tile_rows(int vectors) { return std::min(kAccumulators / vectors, kMaxRows); }

// From `row` to the end, in the tallest tiles that fit.
template <int kVectors, bool kDeep, int kRows = tile_rows(kVectors)>
__attribute__((noinline)) void multiply_rows(const Strip& strip, Index row) {
  const Index rows = strip.product.rows;
  for (; row + kRows <= rows; row += kRows) multiply_tile<kRows, kVectors, kDeep>(strip, row);
  if constexpr (kRows > 1) {
    if (row < rows) multiply_rows<kVectors, kDeep, kRows - 1>(strip, row);
  }
}

template <int kVectors = kMaxVectors>
void multiply_strip(const Strip& strip) {
  if constexpr (kVectors > 1) {
    if (strip.columns <= (kVectors - 1) * kLanes) return multiply_strip<kVectors - 1>(strip);
  }
  if (strip.product.depth > kRun) return multiply_rows<kVectors, true>(strip, 0);
  multiply_rows<kVectors, false>(strip, 0);
}

Prefetch plan_prefetch(const Product& p) {
  const Index tiles = ceil_div(p.rows * ceil_div(p.columns, kLanes), kAccumulators);
  // A lone tile waits for memory as it is, and the CPU's own prefetcher serves it better.
  if (p.upcoming_count == 0 || tiles <= 1 || p.depth == 0) {
    return {reinterpret_cast<uintptr_t>(p.b), 0};
  }
  const Index step = ceil_div(p.upcoming_count * Index{sizeof(float)}, tiles * p.depth);
  return {reinterpret_cast<uintptr_t>(p.upcoming), std::min(step, kCacheLine)};
}

}  // namespace

void multiply(const Product& product) {
  Prefetch prefetch = plan_prefetch(product);
  for (Index column = 0; column < product.columns;) {
    const Index left = product.columns - column;
    // Two even strips are faster than a full one and a single vector.
    const bool halve = ceil_div(left, kLanes) == kMaxVectors + 1;
    const Index columns = std::min(left, (halve ? kMaxVectors - 1 : kMaxVectors) * kLanes);
    float bias[kMaxVectors * kLanes];
    if (!product.bias) {
      for (int j = 0; j < kMaxVectors; ++j) store(bias + j * kLanes, Vec{});
    } else {
      for_each_vector(columns, [&](Index j, auto lanes) {
        store(bias + j, lanes.load(product.bias + column + j));
      });
    }
    multiply_strip({product, column, columns, bias, prefetch});
    column += columns;
  }
}

Index vector_lanes() { return kLanes; }
Index panel_width() { return kStripColumns; }

}  // namespace fusion::FUSION_ISA
