// Rows of floats to bytes, each with a scale of its own.
#pragma once

#include "kernels/kernels.h"

namespace fusion {

// To 127 steps of the row's largest magnitude, around 128. False if a value is not finite.
FUSION_KERNEL([[nodiscard]] bool round_row(const float* from, const float* factors, uint8_t* to,
                                           Index count, float& scale))
FUSION_KERNEL(StepPtr round_rows(const Operand& source, const OptionalOperand& factors,
                                 const Operand& bytes, const Operand& scales, int threads))

}  // namespace fusion
