// Elementwise arithmetic in SSA form, checked and free of any instruction set.
#pragma once

#include "core/step.h"

namespace fusion {

// In the order of the table in formula.cpp.
// clang-format off
enum class Op {
  constant, cast, where, eq, ne, lt, le, gt, ge, add, sub, mul, neg, abs, square, maximum, minimum,
  relu, bit_and, bit_or, bit_xor, bit_not, left_shift, right_shift, floor_divide, trunc_divide,
  remainder, fmod, div, pow, reciprocal, sqrt, rsqrt, exp, log, log1p, log2, log10, sin, cos, erf,
  tanh, floor, ceil, round, isnan,
  sigmoid, silu, mish, gelu, gelu_tanh, hardswish, hardsigmoid, leaky_relu, elu, softplus,
  quantize, dequantize,
};
// clang-format on

Op op_named(std::string_view name);

struct Instruction {
  Op op;
  DType dtype;
  std::vector<int> arguments;
  std::vector<Number> immediates;

  // Of `quantize` and `dequantize`.
  Quantization quantization() const;
};

// The inputs are the first values, each instruction makes one more, and the last is the result.
class Formula {
 public:
  Formula(std::vector<DType> inputs, std::vector<Instruction> instructions);

  int input_count() const { return value_count() - static_cast<int>(instructions_.size()); }
  int value_count() const { return static_cast<int>(dtypes_.size()); }
  DType dtype_of(int value) const { return dtypes_[value]; }
  DType result_dtype() const { return dtypes_.back(); }
  const std::vector<Instruction>& instructions() const { return instructions_; }

 private:
  void check(const Instruction& instruction) const;

  std::vector<DType> dtypes_;
  std::vector<Instruction> instructions_;
};

}  // namespace fusion
