#include <atomic>

#include "core/parallel.h"
#include "kernels/evaluator.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {
namespace {

class Elementwise : public Step {
 public:
  Elementwise(const Formula& formula, const std::vector<Operand>& inputs, const Operand& out,
              int threads)
      : Step(kernel_name("elementwise"), threads), evaluator_(formula), operands_{writes(out)} {
    require(std::ssize(inputs) == formula.input_count(), "the formula has other inputs than these");
    out.expect("out", formula.result_dtype());
    std::vector<Dims> strides{out.strides};
    for (int input = 0; input < formula.input_count(); ++input) {
      inputs[input].expect("an input", formula.dtype_of(input));
      inputs[input].expect_shape("an input", out.shape);
      operands_.push_back(reads(inputs[input]));
      strides.push_back(inputs[input].strides);
    }
    nest_ = Nest(out.shape, strides);
    nest_.enlarge_planes();
    reserve_scratch(evaluator_.scratch_bytes() + operands_.size() * sizeof(Tile));
  }

  void run(const Frame& frame) const override {
    std::atomic<bool> finite = true;
    parallel_for(threads_, nest_.count(), [&](Index begin, Index end, int thread) {
      std::byte* scratch = thread_scratch(frame, thread);
      Tile* tiles = reinterpret_cast<Tile*>(scratch + evaluator_.scratch_bytes());
      nest_.for_each_patch(begin, end, [&](const Patch& patch) {
        for (int i = 0; i < std::ssize(operands_); ++i) {
          tiles[i] = nest_.tile(i, patch, frame.data(operands_[i]), size_of(operands_[i].dtype));
        }
        if (!evaluator_.run(tiles + 1, tiles[0], patch.rows, patch.columns, scratch)) {
          finite = false;
        }
      });
    });
    if (!finite) throw NotFinite{};
  }

 private:
  Evaluator evaluator_;
  std::vector<Operand> operands_;  // the output, then the inputs
  Nest nest_;
};

}  // namespace

StepPtr elementwise(const Formula& formula, const std::vector<Operand>& inputs, const Operand& out,
                    int threads) {
  return std::make_unique<Elementwise>(formula, inputs, out, threads);
}

}  // namespace fusion::FUSION_ISA
