// Rows times weights that were packed ahead of time into panels of a few columns.
#include "core/tasks.h"
#include "kernels/activation.h"
#include "kernels/matrix_kernels.h"
#include "kernels/product.h"
#include "kernels/summation.h"

namespace fusion::FUSION_ISA {
namespace {

class FullyConnected final : public Step {
 public:
  FullyConnected(const Operand& source, const Operand& panels, const OptionalOperand& bias,
                 const OptionalOperand& addend, Clamp clamp, Activation activation,
                 const Operand& out, int threads)
      : Step(kernel_name("fully_connected"), threads),
        source_(reads(source)),
        panels_(reads(panels)),
        bias_(reads(bias)),
        addend_(reads(addend)),
        out_(writes(out)),
        clamp_(clamp),
        activation_(activation),
        blocks_(cached_row_blocks(out.shape[0], source.shape[1])) {
    const Index depth = panels.shape[1];
    pass_depth_ = ceil_div(
        depth, std::max<Index>(ceil_div(count_of({depth, panels.shape[2]}), kPassFloats), 1));
    streams_rows_ = out.shape[0] > kStreamedRows * 8 * threads &&
                    panels.count() <= 4 * kPassFloats && source.is_dense(1);
    if (streams_rows_) blocks_ = row_blocks(out.shape[0], ceil_div(out.shape[0], kStreamedRows));
    // A narrow layer has too few panels to keep the threads busy.
    const Index panel_count = std::max<Index>(panels.shape[0], 1);
    const Index wanted = threads > 1 ? ceil_div(kTasksPerThread * threads, panel_count) : 1;
    if (blocks_.count() < wanted) blocks_ = row_blocks(out.shape[0], wanted);
  }

  void run(const Frame& frame) const override {
    const Index panel_count = panels_.shape[0], depth = panels_.shape[1];
    for_each_task(threads_, blocks_.count() * panel_count, [&](Index task, int) {
      Index first = 0;
      do {
        const Index count = std::min(pass_depth_, depth - first);
        run_pass(frame, task / panel_count, task % panel_count, first, count);
        first += count;
      } while (first < depth);
    });
  }

 private:
  static constexpr Index kTasksPerThread = 4, kStreamedRows = 96;
  // The weights of one pass, which share the second-level cache with a block of rows.
  static constexpr Index kPassFloats = 32 * 1024;

  // Adds `count` rows of a panel, from `first`, to a block of the destination.
  void run_pass(const Frame& frame, Index block, Index panel, Index first, Index count) const {
    const Index width = panels_.shape[2], row = blocks_.begin(block), column = panel * width;
    const bool is_last = first + count == panels_.shape[1];
    const auto weights = [&](Index index, Index depth) {
      return frame.data<float>(panels_) + index * panels_.strides[0] + depth * panels_.strides[1];
    };
    const Operand* addend = first > 0 ? &out_ : addend_ ? &*addend_ : nullptr;
    Product product{
        .rows = blocks_.size(block),
        .columns = std::min(width, out_.shape[1] - column),
        .depth = count,
        .a = frame.data<float>(source_) + row * source_.strides[0] + first * source_.strides[1],
        .a_row = source_.strides[0],
        .a_step = source_.strides[1],
        .b = weights(panel, first),
        .b_step = panels_.strides[1],
        .c = frame.data<float>(out_) + row * out_.strides[0] + column,
        .c_row = out_.strides[0],
        .bias = bias_ && first == 0 ? frame.data<float>(bias_) + column : nullptr,
        .addend = addend ? frame.data<float>(*addend) + row * addend->strides[0] + column : nullptr,
        .addend_row = addend ? addend->strides[0] : 0,
        .clamp = is_last ? clamp_ : Clamp{},
        .upcoming = is_last ? weights(panel + 1 < panels_.shape[0] ? panel + 1 : 0, 0)
                            : weights(panel, first + count),
        .upcoming_count = count * width,
    };
    if (streams_rows_) {
      const Index floats = product.rows * product.a_row;
      product.upcoming_count = ceil_div(floats, panels_.shape[0]);
      product.upcoming = product.a + floats + panel * product.upcoming_count;
    }
    multiply(product);
    if (!is_last || !activation_) return;
    for (Index i = 0; i < product.rows; ++i) {
      activation_(product.c + i * product.c_row, product.columns);
    }
  }

  Operand source_, panels_;
  OptionalOperand bias_, addend_;
  Operand out_;
  Clamp clamp_;
  Activation activation_;
  Pieces blocks_;
  Index pass_depth_;
  // Many rows and few weights: then it is the rows that come from afar, and are fetched ahead.
  bool streams_rows_;
};

// A model's last layer often has an output or two, which would fill few of a vector's lanes. Here
// vectors run along the inputs instead.
class DotProducts final : public Step {
 public:
  static bool pays(const Operand& source, Index columns) {
    return 0 < columns && columns <= kLanes / 4 && source.is_dense(1) &&
           source.shape[1] >= columns * kLanes && source.shape[0] >= kFewestRows * columns;
  }

  DotProducts(const Operand& source, const Operand& panels, const OptionalOperand& bias,
              const OptionalOperand& addend, Clamp clamp, const Operand& out, int threads)
      : Step(kernel_name("dot_products"), threads),
        source_(reads(source)),
        panel_(reads(panels)),
        bias_(reads(bias)),
        addend_(reads(addend)),
        out_(writes(out)),
        clamp_(clamp),
        blocks_(out.shape[0], kFewestRows, threads) {
    reserve_scratch(count_of({out.shape[1], source.shape[1], sizeof(float)}));
  }

  void run(const Frame& frame) const override {
    for_each_task(threads_, blocks_.count(), [&](Index block, int thread) {
      run_block(frame, block, thread_scratch<float>(frame, thread));
    });
  }

 private:
  // For each output. Fewer would not repay gathering its weights from the panel.
  static constexpr Index kFewestRows = 8;

  void run_block(const Frame& frame, Index block, float* weights) const {
    const Index depth = source_.shape[1], columns = out_.shape[1];
    const float *bias = frame.data<float>(bias_), *addend = frame.data<float>(addend_);
    copy_tile({frame.data<float>(panel_), 1, panel_.strides[1]}, {weights, depth, 1}, columns,
              depth, sizeof(float));
    for (Index row = blocks_.begin(block), end = blocks_.begin(block + 1); row < end; ++row) {
      const float* x = frame.data<float>(source_) + row * source_.strides[0];
      for (Index j = 0; j < columns; ++j) {
        const float* w = weights + j * depth;
        const auto term = [=](Index i, auto lanes) {
          return lanes.load(x + i) * lanes.load(w + i);
        };
        float sum = sum_vectors(depth, term) + (bias ? bias[j] : 0);
        if (addend) sum += addend[row * addend_->strides[0] + j];
        frame.data<float>(out_)[row * out_.strides[0] + j] = clamp_(splat(sum))[0];
      }
    }
  }

  Operand source_, panel_;
  OptionalOperand bias_, addend_;
  Operand out_;
  Clamp clamp_;
  Pieces blocks_;
};

}  // namespace

StepPtr fully_connected(const Operand& source, const Operand& panels, const OptionalOperand& bias,
                        const OptionalOperand& addend, float low, float high, const Operand& out,
                        int threads, const std::optional<Instruction>& activation) {
  source.expect("the source", DType::float32, 2);
  panels.expect("the panels", DType::float32, 3);
  out.expect("the destination", DType::float32, 2);
  const Index columns = out.shape[1], width = panels.shape[2];
  require(width > 0 && width % kLanes == 0 && panels.is_dense(2),
          "a panel's row must be dense, and a whole number of vectors");
  panels.expect_shape("the panels", {ceil_div(columns, width), source.shape[1], width});
  out.expect_shape("the destination", {source.shape[0], columns});
  require(out.is_dense(1), "the destination's rows must be dense");
  if (bias) {
    bias->expect("the bias", DType::float32);
    bias->expect_shape("the bias", {columns});
    require(bias->is_dense(0), "the bias must be dense");
  }
  if (addend) {
    addend->expect("the addend", DType::float32);
    addend->expect_shape("the addend", out.shape);
    require(addend->is_dense(1), "the addend's rows must be dense");
  }
  const Clamp clamp{low, high};
  if (!activation && DotProducts::pays(source, columns)) {
    return std::make_unique<DotProducts>(source, panels, bias, addend, clamp, out, threads);
  }
  return std::make_unique<FullyConnected>(source, panels, bias, addend, clamp,
                                          Activation(activation), out, threads);
}

}  // namespace fusion::FUSION_ISA
