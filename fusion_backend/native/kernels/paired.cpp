#include "kernels/paired.h"

#include <array>
#include <cmath>

#include "kernels/tile.h"

namespace fusion::FUSION_ISA {
namespace {

constexpr int kVectors = kStripColumns / kLanes;

// Without its largest quarter, a safe row still has so much weight: see `pair_row`.
constexpr float kLeastSupport = 1.f / 16;
// Its products x0 x1 are typically at most so many times its mean square, and do not pile up.
constexpr float kMostCorrelation = 4;
// With the typical weight t, a safe column has size^2 + t^2 <= kMostExcess * quartile * t.
constexpr float kMostExcess = 32;
// Between these sizes, no fourth power overflows or vanishes.
constexpr float kLeastSize = 1e-8f, kMostSize = 1e8f;

// Every other pair subtracts, so that the corrections of positive numbers do not pile up.
bool pair_row(const float* from, const float* next, Index depth, float typical_weight,
              PairedRows& tile, Index row) {
  const int pairs = depth / 3;
  float squares = 0, products = 0, squared_products = 0;
#pragma omp simd simdlen(kLanes) reduction(+ : squares, products, squared_products)
  for (int pair = 0; pair < pairs; ++pair) {
    const float x0 = from[3 * pair], x1 = from[3 * pair + 1], x2 = from[3 * pair + 2];
    const float product = x0 * x1;
    squares += x0 * x0 + x1 * x1 + x2 * x2;
    products += pair & 1 ? -product : product;
    squared_products += product * product;
  }
  const float mean_square = squares / depth;
  const float size = std::sqrt(mean_square), most = kMostCorrelation * mean_square;
  if (!(kLeastSize < size && size < kMostSize)) return false;
  if (!(squared_products <= most * most * pairs)) return false;
  if (!(products * products <= most * most * pairs)) return false;

  constexpr uint32_t kExponent = 0x7f800000;
  const float scale =
      std::bit_cast<float>(std::bit_cast<uint32_t>(typical_weight / size * 1.414f) & kExponent);
  tile.unscale[row] = 1 / scale;
  tile.correction[row] = products * scale * scale;

  // With the magnitudes capped, a column's smallest quarter can meet only so much of their sum.
  const Vec cap = splat(size / 2);
  Vec capped{};
  for (Index k = 0; k < depth; k += kLanes) {
    __builtin_prefetch(next + k);
    const Vec x = load(from + k);
    capped += smaller(abs(x), cap);
    store(tile.scaled[row] + k, x * scale);
  }
  return sum_lanes(capped) / depth - cap[0] / 4 >= kLeastSupport * size;
}

// Left to itself, the compiler moves the sums from register to register.
FUSION_INLINE Vec add_product(Vec sum, Vec a, Vec b) {
#ifdef __FMA__
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

__attribute__((flatten, noinline)) void multiply_tile(const Strip& strip, const PairedRows& rows,
                                                      const float* corrections, Index row) {
  const Product& p = strip.product;
  const Index b_step = p.b_step;
  const float* b = p.b + strip.column;

  Accumulators<kPairedRows, kVectors> tile;
  tile.each([&](Vec& sum, int i, Index j) { sum = -rows.correction[i] - load(corrections + j); });
  tile.prefetch_below(strip, row);

  Prefetch prefetch = strip.prefetch;
  const auto next_weights = [&] {
    std::array<Vec, kVectors> w;
    FUSION_UNROLL for (int j = 0; j < kVectors; ++j) w[j] = in_register(load(b + j * kLanes));
    b += b_step;
    return w;
  };
  const auto add_three = [&](Index k, bool subtracts) {
    prefetch.advance();
    const auto w0 = next_weights(), w1 = next_weights();
    FUSION_UNROLL for (int i = 0; i < kPairedRows; ++i) {
      const Vec x0 = in_register(splat(rows.scaled[i][k]));
      const Vec x1 = in_register(splat(rows.scaled[i][k + 1]));
      FUSION_UNROLL for (int j = 0; j < kVectors; ++j) {
        tile.sums[i][j] = subtracts ? add_product(tile.sums[i][j], x0 - w1[j], w0[j] - x1)
                                    : add_product(tile.sums[i][j], x0 + w1[j], w0[j] + x1);
      }
    }
    const auto w2 = next_weights();
    tile.each([&](Vec& sum, int i, Index j) {
      sum = add_product(sum, splat(rows.scaled[i][k + 2]), w2[j / kLanes]);
    });
  };
  for (Index k = 0, depth = p.depth; k < depth; k += 6) {
    add_three(k, false);
    add_three(k + 3, true);
  }
  strip.prefetch.address = prefetch.address;

  tile.each([&](Vec& sum, int i, Index j) { sum = sum * rows.unscale[i] + load(strip.bias + j); });
  tile.finish<false>(strip, row);
}

void multiply_plain(Product p, Index row, Index end) {
  p.rows = end - row;
  p.a += row * p.a_row;
  p.c += row * p.c_row;
  if (p.addend) p.addend += row * p.addend_row;
  p.upcoming_count = 0;
  multiply(p);
}

}  // namespace

void pair_rows(const Product& p, float typical_weight, PairedRows* tiles) {
  const bool fits = kLeastSize < typical_weight && typical_weight < kMostSize;
  for (Index row = 0; row + kPairedRows <= p.rows; row += kPairedRows, ++tiles) {
    tiles->are_safe = fits;
    for (Index i = 0; i < kPairedRows && tiles->are_safe; ++i) {
      const float* from = p.a + (row + i) * p.a_row;
      tiles->are_safe = pair_row(from, from + 2 * p.a_row, p.depth, typical_weight, *tiles, i);
    }
  }
}

void multiply_paired(const Product& p, float typical_weight, const PairedRows* tiles,
                     const ColumnSummary* summaries, Index stride) {
  if (p.columns != kStripColumns) return multiply(p);
  float corrections[kStripColumns], bias[kStripColumns];
  for (Index j = 0; j < p.columns; ++j) {
    const ColumnSummary& column = summaries[j * stride];
    const float squares = column.size * column.size + typical_weight * typical_weight;
    if (!(squares <= kMostExcess * column.quartile * typical_weight)) return multiply(p);
    corrections[j] = column.correction;
    bias[j] = p.bias ? p.bias[j] : 0;
  }

  const Index count = p.rows / kPairedRows;
  Prefetch prefetch = Prefetch::over(p, count * p.depth / 3);
  Index plain = 0;  // the first row that is still to do
  for (Index index = 0; index < count; ++index) {
    const PairedRows& rows = tiles[index];
    if (!rows.are_safe) continue;
    const Index row = index * kPairedRows;
    if (plain < row) multiply_plain(p, plain, row);
    multiply_tile({p, 0, kStripColumns, bias, prefetch}, rows, corrections, row);
    plain = row + kPairedRows;
  }
  if (plain == 0) return multiply(p);
  if (plain < p.rows) multiply_plain(p, plain, p.rows);
}

}  // namespace fusion::FUSION_ISA
