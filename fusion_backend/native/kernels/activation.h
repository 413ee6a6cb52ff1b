// An elementwise function of one float, which a layer applies to its results while they are cached.
#pragma once

#include <algorithm>
#include <optional>

#include "core/step.h"
#include "kernels/operations.h"

namespace fusion::FUSION_ISA {

class Activation {
 public:
  Activation() = default;
  explicit Activation(const std::optional<Instruction>& instruction) {
    if (!instruction) return;
    const Formula checked({DType::float32}, {*instruction});
    require(instruction->arguments.size() == 1 && checked.result_dtype() == DType::float32,
            "an activation is a function of one float");
    operation_ = find_operation(instruction->op, DType::float32, DType::float32);
    std::ranges::transform(instruction->immediates, immediates_, as_float);
  }

  explicit operator bool() const { return operation_; }

  // In place, on `count` floats.
  void operator()(void* values, Index count) const {
    const void* const arguments[] = {values};
    operation_(values, arguments, immediates_, count);
  }

 private:
  Operation operation_ = nullptr;
  float immediates_[3] = {};
};

}  // namespace fusion::FUSION_ISA
