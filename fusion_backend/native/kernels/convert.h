// The C++ type of each dtype, and eager's conversions between them.
#pragma once

#include <bit>
#include <limits>
#include <type_traits>

#include "core/operand.h"

namespace fusion::FUSION_ISA {

// Not `bool`, since a caller's bytes may hold any value.
enum class Bool : uint8_t {};
enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

// Returns visit(T{}), with T the type of `dtype`.
template <class Visit>
auto with_type(DType dtype, const Visit& visit) {
  // clang-format off
  switch (dtype) {
    case DType::float32: return visit(float{});
    case DType::float64: return visit(double{});
    case DType::float16: return visit(Float16{});
    case DType::bfloat16: return visit(BFloat16{});
    case DType::boolean: return visit(Bool{});
    case DType::uint8: return visit(uint8_t{});
    case DType::int8: return visit(int8_t{});
    case DType::int16: return visit(int16_t{});
    case DType::int32: return visit(int32_t{});
    default: return visit(int64_t{});
  }
  // clang-format on
}

// Returns visit(T{}), with T the unsigned integer of `size` bytes: enough to move any element.
template <class Visit>
auto with_size(Index size, const Visit& visit) {
  if (size == 4) return visit(uint32_t{});
  if (size == 8) return visit(uint64_t{});
  return size == 1 ? visit(uint8_t{}) : visit(uint16_t{});
}

inline float widen(BFloat16 value) {
  return std::bit_cast<float>(static_cast<uint32_t>(value) << 16);
}

inline float widen(Float16 value) {
  const uint32_t bits = static_cast<uint32_t>(value), magnitude = bits & 0x7fff;
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 255 - 31 : 127 - 15) << 23);
  const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// Drops the lowest bits, rounding to the nearest and a tie to even.
template <int kBits>
uint32_t round_off(uint32_t bits) {
  return (bits + (1u << (kBits - 1)) - 1 + (bits >> kBits & 1)) >> kBits;
}

inline BFloat16 to_bfloat16(float value) {
  return BFloat16(value != value ? 0x7fc0 : round_off<16>(std::bit_cast<uint32_t>(value)));
}

inline Float16 to_float16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const float magnitude = __builtin_fabsf(value);
  const uint32_t normal = round_off<13>((bits & 0x7fffffff) - ((127 - 15) << 23));
  // The last place of 0.5 is worth that of a subnormal, so this sum does the rounding.
  const uint32_t subnormal = std::bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff;
  const uint32_t finite = magnitude < 0x1p-14f ? subnormal : normal;
  const uint32_t special = value != value ? 0x7e00 : 0x7c00;
  return Float16((magnitude < 0x1p16f ? finite : special) | (bits >> 16 & 0x8000));
}

// Whether truncating is defined: the value is a number, and its whole part fits.
template <class Integer, class Float>
bool fits(Float value) {
  constexpr Float kLowest = std::numeric_limits<Integer>::min();
  return (value >= kLowest) & (value < -kLowest);
}

// Where C++ leaves the result undefined, it is what this CPU's instruction gives to eager.
template <class Integer, class Float>
Integer truncate(Float value) {
  using Limits = std::numeric_limits<Integer>;
#ifdef __x86_64__
  return static_cast<Integer>(fits<Integer>(value) ? value : static_cast<Float>(Limits::min()));
#else
  if (fits<Integer>(value)) return static_cast<Integer>(value);
  return value != value ? 0 : value < 0 ? Limits::min() : Limits::max();
#endif
}

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<From, To>) {
    return value;
  } else if constexpr (std::is_same_v<From, Bool>) {
    return convert<To>(int32_t{value != Bool{}});
  } else if constexpr (std::is_enum_v<From>) {
    return convert<To>(widen(value));
  } else if constexpr (std::is_same_v<To, Bool>) {
    return Bool(value != 0);
  } else if constexpr (std::is_same_v<To, Float16>) {
    return to_float16(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return to_bfloat16(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    // Eager reaches uint8 by way of int64, and the other narrow types by way of int32.
    constexpr bool kWide = sizeof(To) == 8 || std::is_unsigned_v<To>;
    return static_cast<To>(truncate<std::conditional_t<kWide, int64_t, int32_t>>(value));
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace fusion::FUSION_ISA
