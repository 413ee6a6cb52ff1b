// Loops over operands of one shape, whatever their strides.
#pragma once

#include <algorithm>

#include "core/operand.h"

namespace fusion {

// Rows and columns in memory. The strides count elements.
struct Tile {
  void* data;
  Index row_stride;
  Index column_stride;
};

// A rectangle in one plane of a nest.
struct Patch {
  Index plane, row, column;
  Index rows, columns;
};

// The fewest loops that visit a shape, in the order in which the first operand lies in memory.
// The innermost two are the columns and the rows, and all others count planes.
class Nest {
 public:
  Nest() = default;
  // `strides` has an entry for each operand.
  Nest(const Dims& shape, const std::vector<Dims>& strides);

  Index count() const { return count_; }
  Index columns() const { return axes_[0].size; }
  Index rows() const { return axes_[1].size; }
  Index column_stride(int operand) const { return axes_[0].strides[operand]; }
  Index row_stride(int operand) const { return axes_[1].strides[operand]; }

  // Makes the rows of the axis on which this operand is dense, so that a plane is a transpose.
  void take_rows_from(int operand);
  // Makes the rows of the longest outer axis, if a plane is too small to pay for its set-up.
  void enlarge_planes();

  Index offset(int operand, const Patch& patch) const {
    Index offset = patch.row * row_stride(operand) + patch.column * column_stride(operand);
    Index plane = patch.plane;
    for (size_t axis = 2; plane > 0; ++axis) {
      offset += plane % axes_[axis].size * axes_[axis].strides[operand];
      plane /= axes_[axis].size;
    }
    return offset;
  }

  Tile tile(int operand, const Patch& patch, std::byte* data, Index element_size) const {
    return {data + offset(operand, patch) * element_size, row_stride(operand),
            column_stride(operand)};
  }

  // The largest patch that starts at element `begin` and ends by `end`, in the order of the loops.
  Patch first_patch(Index begin, Index end) const {
    Patch patch{0, 0, 0, 1, columns()};
    if (begin > 0) {
      const Index line = begin / columns();
      patch = {line / rows(), line % rows(), begin % columns(), 1, columns()};
    }
    if (patch.column > 0 || end - begin <= columns()) {
      patch.columns = std::min(columns() - patch.column, end - begin);
    } else {
      patch.rows = std::min(rows() - patch.row, (end - begin) / columns());
    }
    return patch;
  }

  template <class Visit>
  void for_each_patch(Index begin, Index end, const Visit& visit) const {
    while (begin < end) {
      const Patch patch = first_patch(begin, end);
      visit(patch);
      begin += patch.rows * patch.columns;
    }
  }

 private:
  struct Axis {
    Index size;
    Dims strides;
  };
  std::vector<Axis> axes_;  // from the innermost
  Index count_ = 0;
};

}  // namespace fusion
