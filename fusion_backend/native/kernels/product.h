// The matrix product that all our compute-bound kernels are made of.
#pragma once

#include <algorithm>

#include "kernels/activation.h"
#include "kernels/bfloat16.h"

namespace fusion::FUSION_ISA {

#ifdef __aarch64__
constexpr Index kRegisters = 32;
#else
constexpr Index kRegisters = kLanes == 16 ? 32 : 16;
#endif

// The columns that make the best use of the registers, and the rows that go with them.
constexpr Index kStripColumns = 3 * kLanes;
constexpr Index kStripRows = kRegisters / 4;

// Bounds on a result. A NaN passes them.
struct Clamp {
  float low = -kInfinity, high = kInfinity;

  bool is_open() const { return low == -kInfinity && high == kInfinity; }
  FUSION_INLINE Vec operator()(Vec x) const { return smaller(splat(high), larger(splat(low), x)); }
};

// c = activation(clamp(scale * (a b + bias) + addend)), on one thread. `b` is read once for every
// few rows, so it should be narrow enough to stay in the second-level cache.
struct Product {
  Index rows, columns, depth;
  const float* a;
  Index a_row, a_step;
  const float* b;  // dense along a row, which is read in whole vectors
  Index b_step;
  float* c;
  Index c_row;

  const float* bias = nullptr;
  float scale = 1;
  const float* addend = nullptr;  // may be `c`
  Index addend_row = 0;
  Clamp clamp = {};
  const Activation* activation = nullptr;

  // Whether each float of `a` and `b` is two bfloat16 along the depth. Only then may these two
  // stand in for `addend` and `c`.
  bool of_bfloat16 = false;
  const BFloat16* low_addend = nullptr;
  BFloat16* low_c = nullptr;

  // What the next product will read. It is fetched little by little, behind the arithmetic.
  const float* upcoming = nullptr;
  Index upcoming_count = 0;
};

void multiply(const Product& product);

// A length cut into pieces of nearly one size, each a whole number of units but for the last.
class Pieces {
 public:
  Pieces() = default;
  Pieces(Index length, Index unit, Index most_pieces) : length_(length), unit_(unit) {
    const Index units = ceil_div(length, unit);
    count_ = std::min(most_pieces, units);
    if (count_ == 0) return;
    units_each_ = units / count_;
    longer_pieces_ = units % count_;
  }

  Index count() const { return count_; }
  Index begin(Index piece) const {
    return std::min(length_, (piece * units_each_ + std::min(piece, longer_pieces_)) * unit_);
  }
  Index size(Index piece) const { return begin(piece + 1) - begin(piece); }
  Index largest() const { return size(0); }

 private:
  Index length_ = 0, unit_ = 1, count_ = 0, units_each_ = 0, longer_pieces_ = 0;
};

inline Pieces row_blocks(Index rows, Index count) { return {rows, kStripRows, count}; }

// Blocks of rows that can stay in the second-level cache while the columns go by.
inline Pieces cached_row_blocks(Index rows, Index depth) {
  constexpr Index kCachedFloats = 64 * 1024;
  const Index most = std::clamp<Index>(kCachedFloats / std::max<Index>(depth, 1), 64, 256);
  return row_blocks(rows, ceil_div(rows, most));
}

inline Pieces column_strips(Index columns) {
  return {columns, kLanes, ceil_div(columns, kStripColumns)};
}

}  // namespace fusion::FUSION_ISA
