// Lookups in two stages: ids become the addresses of rows, which are prefetched, and then reduced.
#pragma once

#include "kernels/kernels.h"

namespace fusion::FUSION_ISA {

// Parallel arrays with an entry for each row.
struct RowList {
  const float** rows;  // null for an id that is skipped
  float* weights;      // null if no row has a weight
  Index* strides;      // null if all rows, and the destination, are dense
  bool of_bytes;       // the rows are int8, and each has a weight: its scale is part of that

  static constexpr Index kEntryBytes = sizeof(float*) + sizeof(Index) + sizeof(float);
  static RowList in(std::byte* memory, Index capacity, bool weighted, bool strided, bool of_bytes) {
    Index* strides = reinterpret_cast<Index*>(memory) + capacity;
    return {reinterpret_cast<const float**>(memory),
            weighted || of_bytes ? reinterpret_cast<float*>(strides + capacity) : nullptr,
            strided ? strides : nullptr, of_bytes};
  }
  RowList from(Index entry) const {
    return {rows + entry, weights ? weights + entry : nullptr, strides ? strides + entry : nullptr,
            of_bytes};
  }
};

// A run of the cells of [R, C], in row-major order.
struct Cells {
  Index row, column, count;
};

// Rejects a term that does not fit a destination of this shape, [R, C, W].
void check_term(const Term& term, const Dims& shape);
void check_row_reduction(Reduction reduction, bool weighted);

// The window of an operand of up to three axes, without its shape. A step at a small batch spends
// its time fetching its own description, so this has no pointers to follow.
template <class T>
struct Grid {
  int slot = -1;  // none for an operand that is absent
  Index offset = 0;
  Index strides[3] = {};  // 0 on the leading axes that the operand lacks

  Grid() = default;
  explicit Grid(const OptionalOperand& operand) {
    if (!operand) return;
    slot = operand->slot;
    offset = operand->offset;
    std::copy_backward(operand->strides.begin(), operand->strides.end(), std::end(strides));
  }
  template <class Element = T>
  Element* data(const Frame& frame, Element* if_absent = nullptr) const {
    return slot < 0 ? if_absent : reinterpret_cast<Element*>(frame.slots[slot]) + offset;
  }
  Index at(Index i, Index j, Index k) const {
    return i * strides[0] + j * strides[1] + k * strides[2];
  }
};

// Turns the ids of a term, which has been checked, into rows.
class RowFinder {
 public:
  explicit RowFinder(const Term& term);
  Index length() const { return length_; }

  // Lists the L rows of each cell, from `first_column` on, with `pitch` entries from cell to cell.
  // Returns false if an id is out of range, and the list must then not be used.
  bool list_rows(const Frame& frame, Cells cells, Index first_column, RowList list,
                 Index pitch) const {
    if (list.weights || list.strides) list_weights_and_strides(frame, cells, list, pitch);
    return (this->*list_rows_)(frame, cells, first_column, list, pitch);
  }

 private:
  template <class Id, class Element>
  bool list_rows_of(const Frame& frame, Cells cells, Index first_column, RowList list,
                    Index pitch) const;
  void list_weights_and_strides(const Frame& frame, Cells cells, RowList list, Index pitch) const;

  bool (RowFinder::*list_rows_)(const Frame&, Cells, Index, RowList, Index) const;
  Index columns_, length_, table_rows_, skip_;
  Index prefetch_ahead_;  // how far into a row its second prefetch goes
  Grid<void> table_;
  Grid<void> ids_;
  Grid<const Index> offsets_;
  Grid<const float> weights_, table_scales_;
};

// Reduces `length` entries of the list into each row of `out`.
void reduce_rows(Reduction reduction, bool wide, RowList list, Index length, Tile out, Index rows,
                 Index width);

// The first id out of range among rows [0, rows), if any. `rows` then becomes the index of its row.
std::optional<BadId> find_bad_id(const Frame& frame, const Term& term, int source, Index& rows);

}  // namespace fusion::FUSION_ISA
