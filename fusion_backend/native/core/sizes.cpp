#include "core/sizes.h"

#include <algorithm>
#include <limits>

namespace fusion {

int SizeProgram::append(std::string_view op, Index a, Index b) {
  constexpr const char* kNames[] = {"constant", "add", "sub",  "mul",   "floordiv", "mod",
                                    "min",      "max", "less", "equal", "guard"};
  const auto found = std::find(std::begin(kNames), std::end(kNames), op);
  require(found != std::end(kNames), "there is no such operation on sizes");
  const Index count = inputs_ + std::ssize(instructions_);
  require(found == kNames || (std::min(a, b) >= 0 && std::max(a, b) < count),
          "an operation on sizes reads a value that is not yet computed");
  instructions_.push_back({static_cast<Op>(found - kNames), a, b});
  return static_cast<int>(count);
}

std::optional<Dims> SizeProgram::evaluate(Dims values) const {
  require(std::ssize(values) == inputs_, "the plan has another number of free sizes");
  values.reserve(values.size() + instructions_.size());
  for (const auto& [op, first, second] : instructions_) {
    if (op == Op::constant) {
      values.push_back(first);
      continue;
    }
    const Index a = values[first], b = values[second];
    Index result = 0;
    bool fails = false;
    // clang-format off
    switch (op) {
      case Op::add: fails = __builtin_add_overflow(a, b, &result); break;
      case Op::sub: fails = __builtin_sub_overflow(a, b, &result); break;
      case Op::mul: fails = __builtin_mul_overflow(a, b, &result); break;
      case Op::min: result = std::min(a, b); break;
      case Op::max: result = std::max(a, b); break;
      case Op::less: result = a < b; break;
      case Op::equal: result = a == b; break;
      case Op::guard: fails = a != b; break;
      default: {  // a division, which rounds down as Python's does
        if (b == 0 || a == std::numeric_limits<Index>::min()) return std::nullopt;
        const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = op == Op::floordiv ? a / b - rounded_up : a % b + rounded_up * b;
      }
    }
    // clang-format on
    if (fails) return std::nullopt;
    values.push_back(result);
  }
  return values;
}

}  // namespace fusion
