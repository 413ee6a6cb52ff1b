#include "core/operand.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace fusion {
namespace {

constexpr const char* kNames[] = {"float32", "float64", "float16", "bfloat16", "bool",
                                  "uint8",   "int8",    "int16",   "int32",    "int64"};

}  // namespace

void reject(std::string_view message) { throw std::invalid_argument(std::string(message)); }

DType dtype_named(std::string_view name) {
  const auto found = std::find(std::begin(kNames), std::end(kNames), name);
  if (found == std::end(kNames)) reject("there is no native dtype '" + std::string(name) + "'");
  return static_cast<DType>(found - kNames);
}

const char* name_of(DType dtype) { return kNames[static_cast<int>(dtype)]; }

Index count_of(const Dims& shape) {
  Index product = 1;
  bool empty = false;
  for (Index size : shape) {
    if (size < 0 || size > kMaxCount / product) reject(to_string(shape) + " is no valid shape");
    product *= std::max<Index>(size, 1);
    empty |= size == 0;
  }
  return empty ? 0 : product;
}

std::string to_string(const Dims& shape) {
  std::string text;
  for (Index size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void Quantization::check(DType dtype) const {
  require(dtype == DType::uint8 || dtype == DType::int8, "a quantized value is uint8 or int8");
  const int lowest = dtype == DType::int8 ? -128 : 0;
  require(zero_point >= lowest && zero_point <= lowest + 255, "a zero point is outside its dtype");
  require(scale > 0 && std::isfinite(scale) && std::isfinite(1 / scale),
          "a scale must be positive and finite, and its inverse too");
}

Index Operand::extent() const {
  if (count() == 0) return 0;
  Index last = 0;
  for (int axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return last + 1;
}

void Operand::validate() const {
  require(slot >= 0, "an operand's slot is negative");
  require(offset >= 0 && offset <= kMaxCount, "an operand's offset is negative or too large");
  require(shape.size() == strides.size(), "an operand needs one stride for each axis");
  count();
  Index room = kMaxCount;
  for (int axis = 0; axis < rank(); ++axis) {
    require(strides[axis] >= 0, "an operand's stride is negative");
    require(strides[axis] <= room / std::max<Index>(shape[axis], 1), "an operand is too large");
    room -= shape[axis] * strides[axis];
  }
}

void Operand::expect(const char* role, DType wanted) const {
  if (dtype != wanted) {
    reject(std::string(role) + " must be " + name_of(wanted) + ", not " + name_of(dtype));
  }
}

void Operand::expect(const char* role, DType wanted, int wanted_rank) const {
  expect(role, wanted);
  expect_rank(role, wanted_rank);
}

void Operand::expect_rank(const char* role, int wanted) const {
  if (rank() != wanted) {
    reject(std::string(role) + " must have " + std::to_string(wanted) + " axes, not shape " +
           to_string(shape));
  }
}

void Operand::expect_shape(const char* role, const Dims& wanted) const {
  if (shape != wanted) {
    reject(std::string(role) + " must have shape " + to_string(wanted) + ", not " +
           to_string(shape));
  }
}

void Operand::expect_axis(int axis) const {
  if (axis < 0 || axis >= rank()) {
    reject("shape " + to_string(shape) + " has no axis " + std::to_string(axis));
  }
}

}  // namespace fusion
