// The entry point of retrieval from a table of items.
#pragma once

#include "kernels/kernels.h"

namespace fusion {

// How a query scores each item. native/__init__.py says what each part is.
struct ItemScores {
  Operand table, panels, steps;
  OptionalOperand bias;
  float scale;
  OptionalOperand addend, mask, excluded;
  bool masks_if, wrap;
  float fill;
};

FUSION_KERNEL(StepPtr linear_topk(const Operand& queries, const ItemScores& scores,
                                  const Operand& values, const Operand& indices, int threads))

}  // namespace fusion
