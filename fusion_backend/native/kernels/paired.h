// Winograd's inner product, for CPUs whose adders work beside their FMA units:
//
//     x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
//
// The last two terms are summed once for each row and for each column. Of each three inputs the
// first two are paired, and the third stays plain, which keeps both kinds of unit busy.
//
// Its roundings follow the norms of a row and of a column, and not their products. So it is taken
// only where enough of those products must be large too. docs/kernels.md has the argument.
#pragma once

#include "kernels/matrix_kernels.h"
#include "kernels/product.h"

namespace fusion::FUSION_ISA {

constexpr Index kPairedRows = 6;

// One span of a tile's rows, each scaled by a power of two to about the weights' size.
struct alignas(kCacheLine) PairedRows {
  float scaled[kPairedRows][kPairedSpan];
  float unscale[kPairedRows], correction[kPairedRows];
  bool are_safe;
};

// Prepares each whole tile of the product's rows. Its depth is a multiple of kPairedUnit.
void pair_rows(const Product& product, float typical_weight, PairedRows* tiles);

// Like `multiply`, which it calls for what is not safe. Column j has `summaries[j * stride]`.
void multiply_paired(const Product& product, float typical_weight, const PairedRows* tiles,
                     const ColumnSummary* summaries, Index stride);

}  // namespace fusion::FUSION_ISA
