// The order of sorting and of top-k, and a heap that keeps the best of a stream.
#pragma once

#include <algorithm>

#include "kernels/simd.h"

namespace fusion::FUSION_ISA {

// An integer that orders as eager does: -0 equals 0, and every NaN is above infinity.
inline int64_t rank_of(float value) {
  if (value != value) return std::numeric_limits<int32_t>::max();
  int32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits < 0 ? -int64_t{bits & 0x7fffffff} : bits;
}
inline int64_t rank_of(int64_t value) { return value; }

// Puts `entry` in place of the worst of a heap of `count`, which has room for one more.
template <class Entry, class Precedes>
void replace_worst(Entry* heap, Index count, Entry entry, const Precedes& precedes) {
  heap[count] = entry;
  std::pop_heap(heap, heap + count + 1, precedes);
}

// Whether any lane of a comparison holds.
FUSION_INLINE bool any_lane(IntVec mask) {
#if FUSION_LANES == 16
  return __builtin_ia32_cvtd2mask512(mask);
#elif FUSION_LANES == 8
  return __builtin_ia32_movmskps256(Vec(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

}  // namespace fusion::FUSION_ISA
