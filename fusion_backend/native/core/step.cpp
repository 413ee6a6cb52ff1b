#include "core/step.h"

#include "core/parallel.h"

namespace fusion {

Step::Step(std::string kernel, int threads) : threads_(threads), kernel_(std::move(kernel)) {
  require_thread_count(threads);
}

Operand Step::reads(const Operand& operand) { return reads_.emplace_back(operand); }

std::optional<Operand> Step::reads(const std::optional<Operand>& operand) {
  if (operand) reads(*operand);
  return operand;
}

Operand Step::writes(const Operand& operand) {
  for (int axis = 0; axis < operand.rank(); ++axis) {
    require(operand.strides[axis] > 0 || operand.shape[axis] <= 1 || operand.count() == 0,
            "a destination cannot be broadcast");
  }
  return writes_.emplace_back(operand);
}

void Step::reserve_scratch(Index bytes_per_thread, Index shared_bytes) {
  require(bytes_per_thread >= 0 && bytes_per_thread <= kMaxCount / threads_ && shared_bytes >= 0 &&
              shared_bytes <= kMaxCount,
          "a step's scratch memory has an impossible size");
  thread_scratch_ = round_up(bytes_per_thread, kCacheLine);
  shared_scratch_ = round_up(shared_bytes, kCacheLine);
}

}  // namespace fusion
