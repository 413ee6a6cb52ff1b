// Batched products of two matrices that are both computed at run time.
#include "core/tasks.h"
#include "kernels/strips.h"

namespace fusion::FUSION_ISA {
namespace {

Operand transposed(Operand matrix) {
  const int rank = matrix.rank();
  std::swap(matrix.shape[rank - 2], matrix.shape[rank - 1]);
  std::swap(matrix.strides[rank - 2], matrix.strides[rank - 1]);
  return matrix;
}

class Matmul final : public Step {
 public:
  Matmul(const Operand& a, const Operand& b, float scale, const Operand& out, int threads)
      : Step(kernel_name("matmul"), threads),
        a_(reads(a)),
        b_(reads(b)),
        out_(writes(out)),
        scale_(scale),
        row_axis_(out.rank() - 2),
        column_axis_(out.rank() - 1),
        depth_(a.shape[column_axis_]),
        pass_depth_(std::min(depth_, kPassDepth)),
        batch_(count_of(Dims(out.shape.begin(), out.shape.end() - 2))),
        blocks_(cached_row_blocks(out.shape[row_axis_], depth_)),
        strips_(column_strips(out.shape[column_axis_])) {
    reserve_scratch(count_of({pass_depth_ + blocks_.largest(), kStripColumns, sizeof(float)}));
  }

  void run(const Frame& frame) const override {
    const Index per_matrix = blocks_.count() * strips_.count();
    for_each_task(threads_, batch_ * per_matrix, [&](Index task, int thread) {
      const Index within = task % per_matrix;
      run_task(frame, task / per_matrix, within / strips_.count(), within % strips_.count(),
               thread_scratch<float>(frame, thread));
    });
  }

 private:
  // A longer sum is taken in passes, which rounds less and keeps the strip of `b` in the cache.
  static constexpr Index kPassDepth = 2048;

  void run_task(const Frame& frame, Index matrix, Index block, Index strip, float* scratch) const {
    const Index row = blocks_.begin(block), column = strips_.begin(strip);
    const Index rows = blocks_.size(block), columns = strips_.size(strip);
    const float* a = frame.data<float>(a_) + row * a_.strides[row_axis_];
    const float* b = frame.data<float>(b_) + column * b_.strides[column_axis_];
    float* out = frame.data<float>(out_) + row * out_.strides[row_axis_] +
                 column * out_.strides[column_axis_];
    for (int axis = row_axis_ - 1; matrix > 0; matrix /= out_.shape[axis--]) {
      const Index position = matrix % out_.shape[axis];
      a += position * a_.strides[axis];
      b += position * b_.strides[axis];
      out += position * out_.strides[axis];
    }

    const bool reads_in_place =
        b_.is_dense(column_axis_) && columns % kLanes == 0 && rows <= 4 * kStripRows;
    const bool writes_in_place = out_.is_dense(column_axis_);
    float* staged = scratch + pass_depth_ * kStripColumns;
    float* c = writes_in_place ? out : staged;
    const Index c_row = writes_in_place ? out_.strides[row_axis_] : kStripColumns;
    const Index a_step = a_.strides[column_axis_], b_step = b_.strides[row_axis_];
    for (Index first = 0; first == 0 || first < depth_; first += kPassDepth) {
      const Index depth = std::min(kPassDepth, depth_ - first);
      if (!reads_in_place) {
        pack_strip(b + first * b_step, b_step, b_.strides[column_axis_], depth, columns, scratch);
      }
      multiply({
          .rows = rows,
          .columns = columns,
          .depth = depth,
          .a = a + first * a_step,
          .a_row = a_.strides[row_axis_],
          .a_step = a_step,
          .b = reads_in_place ? b + first * b_step : scratch,
          .b_step = reads_in_place ? b_step : kStripColumns,
          .c = c,
          .c_row = c_row,
          .scale = scale_,
          .addend = first > 0 ? c : nullptr,
          .addend_row = c_row,
      });
    }
    if (!writes_in_place) {
      unpack_strip(staged, rows, columns, out, out_.strides[row_axis_], out_.strides[column_axis_]);
    }
  }

  Operand a_, b_, out_;
  float scale_;
  int row_axis_, column_axis_;
  Index depth_, pass_depth_, batch_;
  Pieces blocks_;
  Pieces strips_;
};

}  // namespace

StepPtr matmul(const Operand& a, const Operand& b, float scale, const Operand& out, int threads) {
  const int rank = out.rank();
  require(rank >= 2, "a matrix has at least two axes");
  a.expect("the left factor", DType::float32, rank);
  b.expect("the right factor", DType::float32, rank);
  out.expect("the destination", DType::float32);
  Dims a_shape = out.shape, b_shape = out.shape;
  a_shape[rank - 1] = b_shape[rank - 2] = a.shape[rank - 1];
  a.expect_shape("the left factor", a_shape);
  b.expect_shape("the right factor", b_shape);

  // Vectors run along the result's rows. Its transpose is the better problem if that is dense, or
  // if it spares a single row the transposing of all of `b`.
  const bool by_columns = !out.is_dense(rank - 1) && out.is_dense(rank - 2);
  const bool single_row = out.shape[rank - 2] == 1 && !b.is_dense(rank - 1);
  if (by_columns || single_row) {
    return std::make_unique<Matmul>(transposed(b), transposed(a), scale, transposed(out), threads);
  }
  return std::make_unique<Matmul>(a, b, scale, out, threads);
}

}  // namespace fusion::FUSION_ISA
