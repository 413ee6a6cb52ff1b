// Integer arithmetic on a call's free sizes, with the conditions under which a plan is right.
#pragma once

#include <optional>

#include "core/operand.h"

namespace fusion {

class SizeProgram {
 public:
  // The first values are those of the free sizes. Each instruction adds one.
  explicit SizeProgram(int inputs) : inputs_(inputs) {}
  // Returns the number of its value. The operands are numbers of values, but for "constant".
  int append(std::string_view op, Index a, Index b);
  // All values. None if a guard fails, or arithmetic overflows or divides by 0.
  std::optional<Dims> evaluate(Dims sizes) const;

 private:
  enum class Op { constant, add, sub, mul, floordiv, mod, min, max, less, equal, guard };
  struct Instruction {
    Op op;
    Index a, b;
  };
  int inputs_;
  std::vector<Instruction> instructions_;
};

}  // namespace fusion
