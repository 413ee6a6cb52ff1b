#include "core/formula.h"

#include <utility>

namespace fusion {
namespace {

enum Domain { kStored, kComputed, kIntegers, kNumbers, kFloat };

struct Signature {
  const char* name;
  size_t arguments;
  Domain domain;
  size_t immediates = 0;
};

// clang-format off
constexpr Signature kSignatures[] = {
    {"constant", 0, kStored, 1}, {"cast", 1, kStored}, {"where", 3, kStored},
    {"eq", 2, kComputed}, {"ne", 2, kComputed}, {"lt", 2, kComputed}, {"le", 2, kComputed},
    {"gt", 2, kComputed}, {"ge", 2, kComputed},
    {"add", 2, kComputed}, {"sub", 2, kComputed}, {"mul", 2, kComputed}, {"neg", 1, kComputed},
    {"abs", 1, kComputed}, {"square", 1, kComputed}, {"maximum", 2, kComputed},
    {"minimum", 2, kComputed}, {"relu", 1, kComputed},
    {"and", 2, kIntegers}, {"or", 2, kIntegers}, {"xor", 2, kIntegers}, {"not", 1, kIntegers},
    {"left_shift", 2, kIntegers}, {"right_shift", 2, kIntegers},
    {"floor_divide", 2, kNumbers}, {"trunc_divide", 2, kNumbers}, {"remainder", 2, kNumbers},
    {"fmod", 2, kNumbers},
    {"div", 2, kFloat}, {"pow", 2, kFloat}, {"reciprocal", 1, kFloat}, {"sqrt", 1, kFloat},
    {"rsqrt", 1, kFloat}, {"exp", 1, kFloat}, {"log", 1, kFloat}, {"log1p", 1, kFloat},
    {"log2", 1, kFloat}, {"log10", 1, kFloat}, {"sin", 1, kFloat}, {"cos", 1, kFloat},
    {"erf", 1, kFloat}, {"tanh", 1, kFloat},
    {"floor", 1, kFloat}, {"ceil", 1, kFloat}, {"round", 1, kFloat}, {"isnan", 1, kFloat},
    {"sigmoid", 1, kFloat}, {"silu", 1, kFloat}, {"mish", 1, kFloat}, {"gelu", 1, kFloat},
    {"gelu_tanh", 1, kFloat}, {"hardswish", 1, kFloat}, {"hardsigmoid", 1, kFloat},
    {"leaky_relu", 1, kFloat, 1}, {"elu", 1, kFloat, 3}, {"softplus", 1, kFloat, 2},
    {"quantize", 1, kFloat, 2}, {"dequantize", 1, kIntegers, 2},
};
// clang-format on
static_assert(std::size(kSignatures) == static_cast<size_t>(Op::dequantize) + 1);

bool contains(Domain domain, DType dtype) {
  switch (domain) {
    case kStored:
      return true;
    case kComputed:
      return dtype == DType::float32 || !is_float(dtype);
    case kIntegers:
      return !is_float(dtype);
    case kNumbers:
      return dtype != DType::boolean && contains(kComputed, dtype);
    default:
      return dtype == DType::float32;
  }
}

}  // namespace

Op op_named(std::string_view name) {
  for (const Signature& signature : kSignatures) {
    if (name == signature.name) return static_cast<Op>(&signature - kSignatures);
  }
  reject("there is no elementwise op '" + std::string(name) + "'");
}

Quantization Instruction::quantization() const {
  const int64_t* zero_point = std::get_if<int64_t>(&immediates[1]);
  require(zero_point && std::in_range<int>(*zero_point), "a zero point is a small integer");
  return {as_float(immediates[0]), static_cast<int>(*zero_point)};
}

Formula::Formula(std::vector<DType> inputs, std::vector<Instruction> instructions)
    : dtypes_(std::move(inputs)), instructions_(std::move(instructions)) {
  for (const Instruction& instruction : instructions_) {
    check(instruction);
    dtypes_.push_back(instruction.dtype);
  }
  require(!dtypes_.empty(), "a formula needs a value to return");
}

void Formula::check(const Instruction& instruction) const {
  const auto& [op, dtype, arguments, immediates] = instruction;
  const Signature& signature = kSignatures[static_cast<int>(op)];
  const auto expect = [&](bool condition, const std::string& fault) {
    if (!condition) reject(std::string("'") + signature.name + "' " + fault);
  };
  expect(arguments.size() == signature.arguments, "has the wrong number of operands");
  expect(immediates.size() == signature.immediates, "has the wrong number of immediates");
  for (int value : arguments) {
    expect(value >= 0 && value < value_count(), "reads a value that is not yet defined");
  }
  if (op == Op::constant || op == Op::cast) return;

  const DType operands = dtype_of(arguments.back());
  if (op == Op::where) expect(dtype_of(arguments[0]) == DType::boolean, "needs a bool condition");
  expect(dtype_of(arguments[op == Op::where]) == operands, "has operands of different dtypes");
  expect(contains(signature.domain, operands), std::string("does not take ") + name_of(operands));
  if (op == Op::quantize) return instruction.quantization().check(dtype);
  if (op == Op::dequantize) {
    expect(dtype == DType::float32, "gives float32");
    return instruction.quantization().check(operands);
  }
  const bool is_test = (op >= Op::eq && op <= Op::ge) || op == Op::isnan;
  expect(dtype == (is_test ? DType::boolean : operands),
         std::string("does not give ") + name_of(dtype));
}

}  // namespace fusion
