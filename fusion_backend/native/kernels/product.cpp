// A product is cut into strips of a few vectors, and a strip into tiles that live in registers.
#include "kernels/product.h"

#include "kernels/matrix_kernels.h"
#include "kernels/tile.h"

namespace fusion::FUSION_ISA {
namespace {

constexpr int kAccumulators = kRegisters * 3 / 4;
constexpr int kMaxVectors = kRegisters == 32 ? 4 : 3;
// Each row of a tile takes a general register.
constexpr int kMaxRows = 8;
// A register sums so many products and then starts again, since a long sum rounds more coarsely.
constexpr Index kRun = 256;

// For the tiles whose last vector is partial.
__attribute__((noinline)) void finish_ragged(const Strip& strip, float* sums, Index row,
                                             Index rows) {
  const Product& p = strip.product;
  for (Index i = row; i < row + rows; ++i, sums += round_up(strip.columns, kLanes)) {
    const Index from = i * p.addend_row + strip.column, to = i * p.c_row + strip.column;
    float widened[kMaxVectors * kLanes];
    for (Index j = 0; p.low_addend && j < strip.columns; ++j) {
      widened[j] = widen(p.low_addend[from + j]);
    }
    const float* addend = p.low_addend ? widened : p.addend ? p.addend + from : nullptr;
    float* results = p.low_c ? sums : p.c + to;
    for_each_vector(strip.columns, [&](Index j, auto lanes) {
      Vec value = load(sums + j) * p.scale;
      if (addend) value += lanes.load(addend + j);
      lanes.store(results + j, p.clamp(value));
    });
    if (p.activation) (*p.activation)(results, strip.columns);
    for (Index j = 0; p.low_c && j < strip.columns; ++j) p.low_c[to + j] = to_bfloat16(sums[j]);
  }
}

// Even testing for a second run would slow a short product. bfloat16 is too coarse to need runs.
enum class Depth { one_run, runs, bfloat16 };

template <int kRows, int kVectors, Depth kDepth>
__attribute__((flatten)) FUSION_INLINE void multiply_tile(const Strip& strip, Index row) {
  constexpr bool kDeep = kDepth == Depth::runs, kLow = kDepth == Depth::bfloat16;
  const Product& p = strip.product;
  const Index a_row = p.a_row, a_step = p.a_step, b_step = p.b_step;
  const float* a = p.a + row * a_row;
  const float* b = p.b + strip.column;

  Accumulators<kRows, kVectors> tile;
  tile.each([&](Vec& sum, int, Index j) { sum = load(strip.bias + j); });
  tile.template prefetch_below<kLow>(strip, row);

  Prefetch prefetch = strip.prefetch;
  const auto advance = [&](Accumulators<kRows, kVectors>& into) {
    prefetch.advance();
    into.template add_outer_product<kLow>(a, a_row, b);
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

  if (strip.columns == tile.kWidth) return tile.template finish<kLow>(strip, row);
  float sums[kRows * tile.kWidth];
  tile.store_to(sums, tile.kWidth);
  finish_ragged(strip, sums, row, kRows);
}

constexpr int tile_rows(int vectors) { return std::min(kAccumulators / vectors, kMaxRows); }

// From `row` to the end, in the tallest tiles that fit.
template <int kVectors, Depth kDepth, int kRows = tile_rows(kVectors)>
__attribute__((noinline)) void multiply_rows(const Strip& strip, Index row) {
  const Index rows = strip.product.rows;
  for (; row + kRows <= rows; row += kRows) multiply_tile<kRows, kVectors, kDepth>(strip, row);
  if constexpr (kRows > 1) {
    if (row < rows) multiply_rows<kVectors, kDepth, kRows - 1>(strip, row);
  }
}

template <int kVectors = kMaxVectors>
void multiply_strip(const Strip& strip) {
  if constexpr (kVectors > 1) {
    if (strip.columns <= (kVectors - 1) * kLanes) return multiply_strip<kVectors - 1>(strip);
  }
  if constexpr (kHasBFloat16) {
    if (strip.product.of_bfloat16) return multiply_rows<kVectors, Depth::bfloat16>(strip, 0);
  }
  if (strip.product.depth > kRun) return multiply_rows<kVectors, Depth::runs>(strip, 0);
  multiply_rows<kVectors, Depth::one_run>(strip, 0);
}

Prefetch plan_prefetch(const Product& p) {
  const Index tiles = ceil_div(p.rows * ceil_div(p.columns, kLanes), kAccumulators);
  // A lone tile waits for memory as it is, and the CPU's own prefetcher serves it better.
  return Prefetch::over(p, tiles > 1 ? tiles * p.depth : 0);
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
