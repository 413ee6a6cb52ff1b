// The entry points of the kernels. _core.pyi says what each step computes.
//
// A file in this folder is compiled once for each instruction set. All that it defines lies in the
// namespace fusion::FUSION_ISA, and it has no global that needs a constructor, which would run on
// any CPU. To add a kernel, write its file, declare it here and bind it in python/steps.cpp.
#pragma once

#include <utility>

#include "core/formula.h"
#include "core/isa.h"
#include "core/nest.h"
#include "core/step.h"

namespace fusion {

using OptionalOperand = std::optional<Operand>;
using OperandPair = std::pair<Operand, Operand>;  // a source and its destination

enum class Reduction { sum, mean, max, min, norm1, norm2, prod };

struct Term {
  Operand table, ids;
  OptionalOperand offsets, weights;
  std::optional<Index> skip;
  OptionalOperand table_scales;  // for each row of an int8 table
};

struct Field {
  std::vector<Term> terms;
  Reduction reduction;
  Operand out;
};

// How lookups write bytes. There are factors, or none, for each field and then each dense part.
struct LookupsCode {
  Quantization quantization;
  std::vector<OptionalOperand> factors;
};

struct TakeIndex {
  Operand index;
  Index size, stride;
};

struct PoolWindow {
  Index first, count, step, divisor;
};

// The strides may be negative here. The tiles must not overlap, unless they are the same.
FUSION_KERNEL(void copy_tile(Tile from, Tile to, Index rows, Index columns, Index element_size))

FUSION_KERNEL(StepPtr copy(const std::vector<OperandPair>& pairs, int threads))
FUSION_KERNEL(StepPtr elementwise(const Formula& formula, const std::vector<Operand>& inputs,
                                  const Operand& out, int threads))
FUSION_KERNEL(StepPtr reduce(Reduction op, const Operand& source, const std::vector<int>& axes,
                             const Operand& out, int threads, bool wide))
FUSION_KERNEL(StepPtr cumsum(const Operand& source, int axis, const Operand& out, int threads))
FUSION_KERNEL(StepPtr sort(const Operand& source, int axis, bool descending, const Operand& values,
                           const Operand& indices, int threads))
FUSION_KERNEL(StepPtr topk(const Operand& source, int axis, bool largest, bool sorted,
                           const Operand& values, const Operand& indices, int threads))
FUSION_KERNEL(StepPtr searchsorted(const Operand& lines, const Operand& values, bool right,
                                   const Operand& out, int threads))
FUSION_KERNEL(StepPtr scatter(const Operand& source, const Operand& index, int axis, bool wrap,
                              std::optional<Reduction> reduction, const Operand& out))
FUSION_KERNEL(StepPtr distances(Reduction norm, const Operand& a, const Operand& b,
                                const Operand& out, int threads))
FUSION_KERNEL(StepPtr grid_sample(const Operand& source, const Operand& grid, bool nearest,
                                  const std::string& padding, bool align_corners,
                                  const Operand& out, int threads))
FUSION_KERNEL(StepPtr softmax(const Operand& source, int axis, bool log, const Operand& out,
                              int threads, bool wide))
FUSION_KERNEL(StepPtr lookups(const std::vector<Field>& fields,
                              const std::vector<OperandPair>& dense, int threads, bool wide,
                              const std::optional<LookupsCode>& code))
FUSION_KERNEL(StepPtr embedding_bag(const Operand& table, const Operand& ids, const Operand& starts,
                                    const OptionalOperand& weights, std::optional<Index> skip,
                                    Reduction reduction, const Operand& out, int threads, bool wide,
                                    const OptionalOperand& table_scales))
FUSION_KERNEL(StepPtr take(const Operand& source, const std::vector<TakeIndex>& indices, bool wrap,
                           const Operand& out, int threads))
FUSION_KERNEL(StepPtr normalize(const Operand& source, const OptionalOperand& residual,
                                const OptionalOperand& weight, const OptionalOperand& bias,
                                float eps, bool center, const Operand& out, int threads, bool wide))
FUSION_KERNEL(StepPtr group_norm(const Operand& source, Index groups, const OptionalOperand& weight,
                                 const OptionalOperand& bias, float eps, const Operand& out,
                                 int threads))
FUSION_KERNEL(StepPtr pool(Reduction op, const Operand& source,
                           const std::vector<std::vector<PoolWindow>>& windows, const Operand& out,
                           int threads, const std::optional<Quantization>& source_code,
                           const std::optional<Quantization>& out_code))

}  // namespace fusion
