// Moving a strip of a matrix between any strides and the dense rows that a product wants.
#pragma once

#include "kernels/matrix_kernels.h"
#include "kernels/product.h"

namespace fusion::FUSION_ISA {

// Fills `rows` rows of `to`, kStripColumns apart, with zeros up to a whole vector.
inline void pack_strip(const float* from, Index row_stride, Index column_stride, Index rows,
                       Index columns, float* to) {
  if (columns % kLanes != 0) {
    const Index last = columns / kLanes * kLanes;
    for (Index row = 0; row < rows; ++row) store(to + row * kStripColumns + last, Vec{});
  }
  copy_tile({const_cast<float*>(from), row_stride, column_stride}, {to, kStripColumns, 1}, rows,
            columns, sizeof(float));
}

inline void unpack_strip(float* from, Index rows, Index columns, float* to, Index row_stride,
                         Index column_stride) {
  copy_tile({from, kStripColumns, 1}, {to, row_stride, column_stride}, rows, columns,
            sizeof(float));
}

}  // namespace fusion::FUSION_ISA
