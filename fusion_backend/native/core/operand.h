// Element types, and the windows on memory that steps read and write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fusion {

using Index = int64_t;
using Dims = std::vector<Index>;

constexpr Index kCacheLine = 64;
// No count of elements or bytes is larger, which leaves arithmetic on them room below overflow.
constexpr Index kMaxCount = Index{1} << 56;

constexpr Index ceil_div(Index count, Index unit) { return (count + unit - 1) / unit; }
constexpr Index round_up(Index count, Index unit) { return ceil_div(count, unit) * unit; }

// Throws what Python sees as a ValueError.
[[noreturn]] void reject(std::string_view message);

inline void require(bool condition, std::string_view message) {
  if (!condition) reject(message);
}

enum class DType { float32, float64, float16, bfloat16, boolean, uint8, int8, int16, int32, int64 };

DType dtype_named(std::string_view name);
const char* name_of(DType dtype);

constexpr Index size_of(DType dtype) {
  constexpr Index sizes[] = {4, 8, 2, 2, 1, 1, 1, 2, 4, 8};
  return sizes[static_cast<int>(dtype)];
}

constexpr bool is_float(DType dtype) { return dtype <= DType::bfloat16; }

// The number of elements. Rejects a negative size, and a product beyond kMaxCount.
Index count_of(const Dims& shape);
std::string to_string(const Dims& shape);

// A byte q stands for (q - zero_point) * scale.
struct Quantization {
  float scale = 1;
  int zero_point = 0;

  // Rejects a dtype other than uint8 and int8, and numbers that do not suit it.
  void check(DType dtype) const;
};

// A window on a slot. The offset and the strides count elements.
struct Operand {
  int slot = 0;
  Index offset = 0;
  DType dtype = DType::float32;
  Dims shape;
  Dims strides;

  int rank() const { return static_cast<int>(shape.size()); }
  Index count() const { return count_of(shape); }
  // The elements from the first to the last, gaps included.
  Index extent() const;
  // Whether neighbours on the axis are neighbours in memory.
  bool is_dense(int axis) const { return strides[axis] == 1 || shape[axis] <= 1; }

  // Rejects what is no window at all. Every operand that comes from Python has passed this.
  void validate() const;
  // Each rejects an operand that is otherwise, and calls it `role` in the message.
  void expect(const char* role, DType wanted) const;
  void expect(const char* role, DType wanted, int wanted_rank) const;
  void expect_rank(const char* role, int wanted) const;
  void expect_shape(const char* role, const Dims& wanted) const;
  void expect_axis(int axis) const;
};

}  // namespace fusion
