// The entry points of the kernels. _core.pyi says what each step computes.
//
// A file in this folder is compiled once for each instruction set. All that it defines lies in the
// namespace fusion::FUSION_ISA, and it has no global that needs a constructor, which would run on
// any CPU. To add a kernel, write its file, declare it here and bind it in python/steps.cpp.
#pragma once

#include <utility>

#include "core/isa.h"
#include "core/nest.h"
#include "core/program.h"
#include "core/step.h"

namespace fusion {

using OptionalOperand = std::optional<Operand>;
using OperandPair = std::pair<Operand, Operand>;  // a source and its destination

// The strides may be negative here. The tiles must not overlap, unless they are the same.
FUSION_KERNEL(void copy_tile(Tile from, Tile to, Index rows, Index columns, Index element_size))

FUSION_KERNEL(StepPtr copy(const std::vector<OperandPair>& pairs, int threads))
FUSION_KERNEL(StepPtr elementwise(const Program& program, const std::vector<Operand>& inputs,
                                  const Operand& out, int threads))

}  // namespace fusion
