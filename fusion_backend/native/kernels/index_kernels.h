// The entry points of the kernels that make indices. _core.pyi says what each step computes.
#pragma once

#include "kernels/kernels.h"

namespace fusion {

FUSION_KERNEL(StepPtr arange(Index start, Index step, const Operand& out))
FUSION_KERNEL(StepPtr nonzero(const Operand& mask, const Operand& out))
FUSION_KERNEL(StepPtr repeat_indices(const Operand& repeats, const Operand& out))

}  // namespace fusion
