// The entry points of the kernels that arithmetic bounds. All are built on product.h.
#pragma once

#include "kernels/kernels.h"

namespace fusion {

FUSION_KERNEL(Index vector_lanes())
FUSION_KERNEL(Index panel_width())

FUSION_KERNEL(StepPtr fully_connected(const Operand& source, const Operand& panels,
                                      const OptionalOperand& bias, const OptionalOperand& addend,
                                      float low, float high, const Operand& out, int threads))
FUSION_KERNEL(StepPtr matmul(const Operand& a, const Operand& b, float scale, const Operand& out,
                             int threads))
FUSION_KERNEL(StepPtr attention(const Operand& query, const Operand& key, const Operand& value,
                                const std::vector<Operand>& masks, float scale, bool causal,
                                std::optional<float> fill, bool masked_rows_zero,
                                const Operand& out, int threads))
FUSION_KERNEL(StepPtr winograd_filters(const Operand& weight, const Operand& out, int threads))
FUSION_KERNEL(StepPtr winograd(const Operand& source, const Operand& weight, const Operand& filters,
                               const OptionalOperand& bias, const OptionalOperand& addend,
                               float low, float high, Index top, Index left, const Operand& out,
                               int threads))

}  // namespace fusion
