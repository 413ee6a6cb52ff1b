// Reading ids of any dtype, and reporting those that are out of range.
#pragma once

#include <stdexcept>

#include "core/step.h"
#include "kernels/convert.h"

namespace fusion::FUSION_ISA {

template <class T>
constexpr bool kIsFloat = !std::is_integral_v<T> && !std::is_same_v<T, Bool>;

// The sum wraps around, as eager's does. A float that is no integer of 64 bits gives the lowest
// one, which lies outside every table.
template <class T>
Index to_id(T stored, Index offset = 0) {
  if constexpr (kIsFloat<T>) {
    const auto value =
        convert<std::conditional_t<std::is_same_v<T, double>, double, float>>(stored);
    if (!fits<Index>(value)) return std::numeric_limits<Index>::min();
    return to_id(static_cast<Index>(value), offset);
  } else {
    return convert<uint64_t>(stored) + static_cast<uint64_t>(offset);
  }
}

inline bool is_inside(Index id, Index size) {
  return static_cast<uint64_t>(id) < static_cast<uint64_t>(size);
}

// The id at `position` from the start of the window, for code in which speed does not count.
inline Number id_at(const Frame& frame, const Operand& ids, Index position, Index offset = 0) {
  return with_type(ids.dtype, [&]<class T>(T) -> Number {
    const T stored = frame.data<T>(ids)[position];
    if (kIsFloat<T> && !fits<Index>(convert<double>(stored))) return convert<double>(stored);
    return to_id(stored, offset);
  });
}

inline bool is_between(const Number& id, Index lowest, Index end) {
  const Index* integer = std::get_if<Index>(&id);
  return integer && *integer >= lowest && *integer < end;
}

// The threads of a step only note that some id was bad. One then searches for the first.
[[noreturn]] inline void report(const std::optional<BadId>& first) {
  if (first) throw *first;
  throw std::runtime_error("the ids were changed while a call was reading them");
}

}  // namespace fusion::FUSION_ISA
