// The entry points of the kernels that arithmetic bounds. See product.h and int8_product.h.
#pragma once

#include "kernels/kernels.h"

namespace fusion {

constexpr Index kInt8PanelColumns = 64;
// A run of an int8 layer's inputs is padded to a multiple of this.
constexpr Index kInt8DepthUnit = 8;
constexpr Index kMaxInt8Depth = 65536;  // so that no sum leaves 32 bits

struct Groups {
  Index inputs, outputs;  // of each group, or 0
};

// All of an int8 layer but its source and its destination. _core.pyi says what each part is.
struct Int8Layer {
  OptionalOperand source_factors;
  Operand panels, offsets, scales, bias;
  OptionalOperand addend, addend_scales;
  int addend_zero_point;
  std::optional<Instruction> activation;
  float low, high;
  OptionalOperand factors;
  int zero_point;
  bool is_depthwise;
  Groups groups;
};

// A paired product takes a depth of whole units, in spans of up to this length.
constexpr Index kPairedSpan = 384, kPairedUnit = 48;

// Of one column's weights in one span. `Pairing` in __init__.py says what each part is.
struct ColumnSummary {
  float correction, size, quartile;
};

struct Pairing {
  Operand summaries;
  float typical_weight;
};

// How attention gets from products to weights. _core.pyi says what each part is.
struct Scoring {
  float scale;
  std::optional<float> cap;
  bool causal;
  std::optional<float> fill;
  bool masked_rows_zero, skips;
};

FUSION_KERNEL(Index vector_lanes())
FUSION_KERNEL(Index panel_width())
FUSION_KERNEL(Index int8_strip_width())

FUSION_KERNEL(StepPtr fully_connected(const Operand& source, const Operand& panels,
                                      const OptionalOperand& bias, const OptionalOperand& addend,
                                      float low, float high, const Operand& out, int threads,
                                      const std::optional<Instruction>& activation,
                                      const std::optional<Pairing>& pairing))
FUSION_KERNEL(StepPtr int8_layer(const Operand& source, int row_rank, const Int8Layer& layer,
                                 const Operand& out, int threads))
FUSION_KERNEL(StepPtr matmul(const Operand& a, const Operand& b, float scale, const Operand& out,
                             int threads))
FUSION_KERNEL(StepPtr attention(const Operand& query, const Operand& key, const Operand& value,
                                const std::vector<Operand>& masks, const Scoring& scoring,
                                const Operand& out, int threads, const OptionalOperand& band,
                                const OptionalOperand& spans))
FUSION_KERNEL(StepPtr winograd_filters(const Operand& weight, const Operand& out, int threads))
FUSION_KERNEL(StepPtr winograd(const Operand& source, const Operand& weight, const Operand& filters,
                               const OptionalOperand& bias, const OptionalOperand& addend,
                               float low, float high, Index top, Index left, const Operand& out,
                               int threads))

}  // namespace fusion
