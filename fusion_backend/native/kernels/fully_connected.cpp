// Rows times weights that were packed ahead of time into panels of a few columns.
#include "core/tasks.h"
#include "kernels/matrix_kernels.h"
#include "kernels/product.h"

namespace fusion::FUSION_ISA {
namespace {

class FullyConnected final : public Step {
 public:
  FullyConnected(const Operand& source, const Operand& panels, const OptionalOperand& bias,
                 const OptionalOperand& addend, Clamp clamp, const Operand& out, int threads)
      : Step(kernel_name("fully_connected"), threads),
        source_(reads(source)),
        panels_(reads(panels)),
        bias_(reads(bias)),
        addend_(reads(addend)),
        out_(writes(out)),
        clamp_(clamp),
        blocks_(RowBlocks::cached(out.shape[0], source.shape[1])) {
    // A narrow layer has too few panels to keep the threads busy.
    const Index panel_count = std::max<Index>(panels.shape[0], 1);
    const Index wanted = threads > 1 ? ceil_div(kTasksPerThread * threads, panel_count) : 1;
    if (blocks_.count() < wanted) blocks_ = {out.shape[0], wanted};
  }

  void run(const Frame& frame) const override {
    const Index panel_count = panels_.shape[0], width = panels_.shape[2], depth = panels_.shape[1];
    for_each_task(threads_, blocks_.count() * panel_count, [&](Index task, int) {
      const Index block = task / panel_count, panel = task % panel_count;
      const Index row = blocks_.begin(block), column = panel * width;
      const auto weights = [&](Index index) {
        return frame.data<float>(panels_) + index * panels_.strides[0];
      };
      Product product{
          .rows = blocks_.size(block),
          .columns = std::min(width, out_.shape[1] - column),
          .depth = depth,
          .a = frame.data<float>(source_) + row * source_.strides[0],
          .a_row = source_.strides[0],
          .a_step = source_.strides[1],
          .b = weights(panel),
          .b_step = panels_.strides[1],
          .c = frame.data<float>(out_) + row * out_.strides[0] + column,
          .c_row = out_.strides[0],
          .bias = bias_ ? frame.data<float>(bias_) + column : nullptr,
          .clamp = clamp_,
          .upcoming = weights(panel + 1 < panel_count ? panel + 1 : 0),
          .upcoming_count = depth * width,
      };
      if (addend_) {
        product.addend_row = addend_->strides[0];
        product.addend = frame.data<float>(addend_) + row * product.addend_row + column;
      }
      multiply(product);
    });
  }

 private:
  static constexpr Index kTasksPerThread = 4;

  Operand source_, panels_;
  OptionalOperand bias_, addend_;
  Operand out_;
  Clamp clamp_;
  RowBlocks blocks_;
};

}  // namespace

StepPtr fully_connected(const Operand& source, const Operand& panels, const OptionalOperand& bias,
                        const OptionalOperand& addend, float low, float high, const Operand& out,
                        int threads) {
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
  return std::make_unique<FullyConnected>(source, panels, bias, addend, Clamp{low, high}, out,
                                          threads);
}

}  // namespace fusion::FUSION_ISA
