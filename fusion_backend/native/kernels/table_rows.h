// Lookups in two stages: ids become the addresses of rows, which are prefetched, and then reduced.
#pragma once

#include "kernels/kernels.h"

namespace fusion::FUSION_ISA {

// Parallel arrays with an entry for each row.
struct RowList {
  const float** rows;  // null for an id that is skipped
  float* weights;      // null if no row has a weight
  Index* strides;      // null if all rows, and the destination, are dense

  static constexpr Index kEntryBytes = sizeof(float*) + sizeof(Index) + sizeof(float);
  static RowList in(std::byte* memory, Index capacity, bool weighted, bool strided) {
    Index* strides = reinterpret_cast<Index*>(memory) + capacity;
    return {reinterpret_cast<const float**>(memory),
            weighted ? reinterpret_cast<float*>(strides + capacity) : nullptr,
            strided ? strides : nullptr};
  }
  RowList from(Index entry) const {
    return {rows + entry, weights ? weights + entry : nullptr, strides ? strides + entry : nullptr};
  }
};

// A run of the cells of [R, C], in row-major order.
struct Cells {
  Index row, column, count;
};

// Rejects a term that does not fit a destination of this shape, [R, C, W].
void check_term(const Term& term, const Dims& shape);
void check_row_reduction(Reduction reduction);

// Lists the L rows of each cell, from `first_column` on, with `pitch` entries from cell to cell.
// Returns false if an id is out of range, and the list must then not be used.
using RowFinder = bool (*)(const Frame& frame, const Term& term, Cells cells, Index first_column,
                           RowList list, Index pitch);
RowFinder row_finder(const Term& term);

// Reduces `length` entries of the list into each row of `out`.
void reduce_rows(Reduction reduction, RowList list, Index length, Tile out, Index rows,
                 Index width);

// The first id out of range among rows [0, rows), if any. `rows` then becomes the index of its row.
std::optional<BadId> find_bad_id(const Frame& frame, const Term& term, int source, Index& rows);

}  // namespace fusion::FUSION_ISA
