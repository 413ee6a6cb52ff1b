// The matrix product that all our compute-bound kernels are made of.
#pragma once

#include "core/parallel.h"
#include "kernels/simd.h"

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

// c = clamp(scale * (a b + bias) + addend), on one thread. `b` is read once for every few rows, so
// it should be narrow enough to stay in the second-level cache.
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

  // What the next product will read. It is fetched little by little, behind the arithmetic.
  const float* upcoming = nullptr;
  Index upcoming_count = 0;
};

void multiply(const Product& product);

// Rows cut into blocks of nearly one size, each a whole number of register tiles but for the last.
class RowBlocks {
 public:
  RowBlocks() = default;
  RowBlocks(Index rows, Index count)
      : rows_(rows), tiles_(ceil_div(rows, kStripRows)), count_(std::min(count, tiles_)) {}

  // Blocks that can stay in the second-level cache while the columns go by.
  static RowBlocks cached(Index rows, Index depth) {
    constexpr Index kCachedFloats = 64 * 1024;
    const Index most = std::clamp<Index>(kCachedFloats / std::max<Index>(depth, 1), 64, 256);
    return {rows, ceil_div(rows, most)};
  }

  Index count() const { return count_; }
  Index begin(Index block) const {
    return std::min(rows_, part_begin(tiles_, block, count_) * kStripRows);
  }
  Index size(Index block) const { return begin(block + 1) - begin(block); }
  Index largest() const { return count_ > 0 ? size(0) : 0; }

 private:
  Index rows_ = 0, tiles_ = 0, count_ = 0;
};

}  // namespace fusion::FUSION_ISA
