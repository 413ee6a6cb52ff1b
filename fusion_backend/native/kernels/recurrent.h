// The entry point of the recurrent layers.
#pragma once

#include "kernels/kernels.h"

namespace fusion {

FUSION_KERNEL(StepPtr recurrent(const std::string& cell, const Operand& gates,
                                const Operand& panels, const Operand& bias,
                                const OptionalOperand& projection, const OptionalOperand& lengths,
                                bool reverse, const std::vector<OperandPair>& states,
                                const OptionalOperand& out, int threads))

}  // namespace fusion
