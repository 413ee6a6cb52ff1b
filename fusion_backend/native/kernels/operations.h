// The loop of each elementwise op, over dense arrays.
#pragma once

#include "core/formula.h"

namespace fusion::FUSION_ISA {

// `out` may be the same array as an argument of the same dtype.
using Operation = void (*)(void* out, const void* const* arguments, const float* immediates,
                           Index count);

// `operands` is the dtype of the last argument. The formula has checked that the op takes it.
Operation find_operation(Op op, DType operands, DType result);

// A loop that is faster than pow for this exponent, as eager has too, or null.
Operation find_power(float exponent);

// float32 to `narrow` and back, in one loop. Null unless that is a 16-bit float.
Operation find_rounding(DType narrow);

}  // namespace fusion::FUSION_ISA
