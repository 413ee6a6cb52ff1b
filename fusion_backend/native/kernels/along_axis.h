// The base of the steps that map each line along one axis to a line of the same length.
#pragma once

#include "core/nest.h"
#include "core/parallel.h"
#include "core/step.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {

class AlongAxis : public Step {
 protected:
  AlongAxis(const char* name, const Operand& source, int axis, const Operand& out, int threads)
      : Step(kernel_name(name), threads), source_(reads(source)), out_(writes(out)), axis_(axis) {
    source.expect_axis(axis);
    out.expect("out", source.dtype);
    out.expect_shape("out", source.shape);
    Dims starts = source.shape;
    length_ = std::exchange(starts[axis], std::min<Index>(starts[axis], 1));
    lines_ = Nest(starts, {out.strides, source.strides});
  }

  // Calls visit(from, to, lines, thread) on tiles whose rows are the lines.
  template <class Visit>
  void for_each_tile(const Frame& frame, const Visit& visit) const {
    const Index size = size_of(out_.dtype);
    parallel_for(threads_, lines_.count(), [&](Index begin, Index end, int thread) {
      lines_.for_each_patch(begin, end, [&](Patch patch) {
        const auto tile = [&](int index, const Operand& operand) {
          return Tile{frame.data(operand) + lines_.offset(index, patch) * size,
                      lines_.column_stride(index), operand.strides[axis_]};
        };
        for (Index rows = patch.rows; rows > 0; --rows, ++patch.row) {
          visit(tile(1, source_), tile(0, out_), patch.columns, thread);
        }
      });
    });
  }

  Operand source_, out_;
  int axis_;
  Index length_;

 private:
  Nest lines_;
};

}  // namespace fusion::FUSION_ISA
