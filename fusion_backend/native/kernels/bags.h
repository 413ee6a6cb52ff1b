// The entry point of bags whose ids are a slice of a longer list.
#pragma once

#include "kernels/kernels.h"

namespace fusion {

FUSION_KERNEL(StepPtr sliced_embedding_bag(const Operand& table, const Operand& ids,
                                           const Operand& starts, const OptionalOperand& weights,
                                           std::optional<Index> skip, Reduction reduction,
                                           const Operand& out, int threads, bool wide,
                                           const OptionalOperand& table_scales))

}  // namespace fusion
