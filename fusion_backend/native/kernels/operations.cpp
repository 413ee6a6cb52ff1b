#include "kernels/operations.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "kernels/convert.h"
#include "kernels/vector_math.h"

namespace fusion::FUSION_ISA {
namespace {

// A loop over elements, which the compiler vectorises where it can.
template <class T, class Function>
Operation each(Function) {
  return [](void* out, const void* const* arguments, const float*, Index count) {
    const T* a = static_cast<const T*>(arguments[0]);
    if constexpr (std::is_invocable_v<Function, T>) {
      auto* result = static_cast<std::invoke_result_t<Function, T>*>(out);
#pragma omp simd
      for (Index i = 0; i < count; ++i) result[i] = Function{}(a[i]);
    } else {
      const T* b = static_cast<const T*>(arguments[1]);
      auto* result = static_cast<std::invoke_result_t<Function, T, T>*>(out);
#pragma omp simd
      for (Index i = 0; i < count; ++i) result[i] = Function{}(a[i], b[i]);
    }
  };
}

// A loop over vectors, of a function that takes the op's immediates after x.
template <size_t... kImmediate, class Function>
Operation vectors(Function) {
  return [](void* out, const void* const* arguments, const float* immediates, Index count) {
    const float* x = static_cast<const float*>(arguments[0]);
    [[maybe_unused]] const float values[] = {immediates[0], immediates[1], immediates[2]};
    for_each_vector(count, [&](Index i, auto lanes) {
      lanes.store(static_cast<float*>(out) + i,
                  Function{}(lanes.load(x + i), values[kImmediate]...));
    });
  };
}

template <class T>
void select(void* out, const void* const* arguments, const float*, Index count) {
  const auto* condition = static_cast<const uint8_t*>(arguments[0]);
  const T *a = static_cast<const T*>(arguments[1]), *b = static_cast<const T*>(arguments[2]);
#pragma omp simd
  for (Index i = 0; i < count; ++i) {
    const T if_true = a[i], if_false = b[i];
    static_cast<T*>(out)[i] = condition[i] ? if_true : if_false;
  }
}

// Huge angles are rare, and left to the C library.
template <bool kCosine>
void sine_of_any(void* out, const void* const* arguments, const float*, Index count) {
  const float* angles = static_cast<const float*>(arguments[0]);
  for_each_vector(count, [&](Index i, auto lanes) {
    const Vec x = lanes.load(angles + i);
    Vec y = sine<kCosine>(x);
    if (largest_lane(larger(abs(x), Vec{})) > kSineLimit) {
      for (int lane = 0; lane < kLanes; ++lane) {
        if (__builtin_fabsf(x[lane]) <= kSineLimit) continue;
        y[lane] = kCosine ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
      }
    }
    lanes.store(static_cast<float*>(out) + i, y);
  });
}

// From float32 to float16, back, or there and back. No compiler finds F16C's instructions alone.
template <class From, class To>
void through_float16(void* out, const void* const* arguments, const float*, Index count) {
  const From* from = static_cast<const From*>(arguments[0]);
  To* to = static_cast<To*>(out);
  Index i = 0;
#ifdef __F16C__
  for (; i + 8 <= count; i += 8) {
    __m128i halves;
    if constexpr (std::is_same_v<From, float>) {
      halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    } else {
      std::memcpy(&halves, from + i, sizeof halves);
    }
    if constexpr (std::is_same_v<To, float>) {
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    } else {
      std::memcpy(to + i, &halves, sizeof halves);
    }
  }
#endif
#pragma omp simd
  for (Index rest = i; rest < count; ++rest) to[rest] = convert<To>(convert<Float16>(from[rest]));
}

Operation find_cast(DType from, DType to) {
  if (from == DType::float32 && to == DType::float16) return through_float16<float, Float16>;
  if (from == DType::float16 && to == DType::float32) return through_float16<Float16, float>;
  return with_type(from, [&]<class From>(From) {
    return with_type(
        to, []<class To>(To) { return each<From>([](From x) { return convert<To>(x); }); });
  });
}

// The ops that floats and integers spell alike.
template <class T>
Operation find_ordering(Op op) {
  // clang-format off
  switch (op) {
    case Op::eq: return each<T>([](T a, T b) -> uint8_t { return a == b; });
    case Op::ne: return each<T>([](T a, T b) -> uint8_t { return a != b; });
    case Op::lt: return each<T>([](T a, T b) -> uint8_t { return a < b; });
    case Op::le: return each<T>([](T a, T b) -> uint8_t { return a <= b; });
    case Op::gt: return each<T>([](T a, T b) -> uint8_t { return a > b; });
    case Op::ge: return each<T>([](T a, T b) -> uint8_t { return a >= b; });
    case Op::maximum: return each<T>([](T a, T b) { return maximum(a, b); });
    case Op::minimum: return each<T>([](T a, T b) { return minimum(a, b); });
    case Op::relu: return each<T>([](T x) { return maximum(T{}, x); });
    default: reject("an elementwise op has no loop for its dtype");
  }
  // clang-format on
}

// Dividing by 0, or the lowest integer by -1, would trap.
template <class T>
T truncated_quotient(T a, T b) {
  if (std::is_signed_v<T> && b == T(-1)) return T(-std::make_unsigned_t<T>(a));
  return b == 0 ? 0 : a / b;
}

template <class T>
T truncated_remainder(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return __builtin_fmodf(a, b);
  } else {
    return b == 0 || (std::is_signed_v<T> && b == T(-1)) ? 0 : a % b;
  }
}

// Whether the division that left this remainder rounded up.
template <class T>
bool rounded_up(T remainder, T divisor) {
  return remainder != 0 && (remainder < T{}) != (divisor < T{});
}

template <class T>
T floored_remainder(T a, T b) {
  const T remainder = truncated_remainder(a, b);
  return rounded_up(remainder, b) ? remainder + b : remainder;
}

template <class T>
T floored_quotient(T a, T b) {
  const T remainder = truncated_remainder(a, b);
  if constexpr (std::is_floating_point_v<T>) {
    // floor(a / b) would be one too many where the quotient rounds up to a whole number.
    if (b == 0) return a / b;
    const T quotient = (a - remainder) / b - rounded_up(remainder, b);
    if (quotient == 0) return __builtin_copysignf(0, a / b);
    const T whole = __builtin_floorf(quotient);
    return quotient - whole > 0.5f ? whole + 1 : whole;
  } else {
    return truncated_quotient(a, b) - rounded_up(remainder, b);
  }
}

// The ops in which the sign plays no part. Unsigned arithmetic wraps around, as eager's does.
template <class T>
Operation find_wrapping(Op op) {
  // clang-format off
  switch (op) {
    case Op::add: return each<T>([](T a, T b) -> T { return a + b; });
    case Op::sub: return each<T>([](T a, T b) -> T { return a - b; });
    case Op::mul: return each<T>([](T a, T b) -> T { return 1u * a * b; });
    case Op::square: return each<T>([](T x) -> T { return 1u * x * x; });
    case Op::neg: return each<T>([](T x) -> T { return -x; });
    case Op::bit_and: return each<T>([](T a, T b) -> T { return a & b; });
    case Op::bit_or: return each<T>([](T a, T b) -> T { return a | b; });
    case Op::bit_xor: return each<T>([](T a, T b) -> T { return a ^ b; });
    case Op::bit_not: return each<T>([](T x) -> T { return ~x; });
    default: return nullptr;
  }
  // clang-format on
}

// Whether a shift by `amount` leaves no bit of the value. In eager a negative one does.
template <class T>
bool shifts_out(T amount) {
  return std::make_unsigned_t<T>(amount) >= 8 * sizeof(T);
}

template <class T>
Operation find_integer(Op op) {
  using Unsigned = std::make_unsigned_t<T>;
  if (Operation wrapping = find_wrapping<Unsigned>(op)) return wrapping;
  // clang-format off
  switch (op) {
    case Op::abs: return each<T>([](T x) -> T { return x < T{} ? T(-Unsigned(x)) : x; });
    case Op::trunc_divide: return each<T>([](T a, T b) { return truncated_quotient(a, b); });
    case Op::floor_divide: return each<T>([](T a, T b) { return floored_quotient(a, b); });
    case Op::remainder: return each<T>([](T a, T b) { return floored_remainder(a, b); });
    case Op::fmod: return each<T>([](T a, T b) { return truncated_remainder(a, b); });
    case Op::left_shift: return each<T>([](T a, T b) -> T { return shifts_out(b) ? 0 : Unsigned(a) << b; });
    case Op::right_shift: return each<T>([](T a, T b) -> T { return shifts_out(b) ? -(a < T{}) : a >> b; });
    default: return find_ordering<T>(op);
  }
  // clang-format on
}

Operation find_logical(Op op) {
  // clang-format off
  switch (op) {
    case Op::add: return find_integer<uint8_t>(Op::bit_or);
    case Op::sub: return find_integer<uint8_t>(Op::bit_xor);
    case Op::neg: return find_integer<uint8_t>(Op::abs);
    case Op::bit_not: return each<uint8_t>([](uint8_t x) -> uint8_t { return x == 0; });
    default: return find_integer<uint8_t>(op);
  }
  // clang-format on
}

Operation find_float(Op op) {
  using T = float;
  // clang-format off
  switch (op) {
    case Op::add: return each<T>([](T a, T b) { return a + b; });
    case Op::sub: return each<T>([](T a, T b) { return a - b; });
    case Op::mul: return each<T>([](T a, T b) { return a * b; });
    case Op::div: return each<T>([](T a, T b) { return a / b; });
    case Op::pow: return each<T>([](T a, T b) { return __builtin_powf(a, b); });
    case Op::trunc_divide: return each<T>([](T a, T b) { return __builtin_truncf(a / b); });
    case Op::floor_divide: return each<T>([](T a, T b) { return floored_quotient(a, b); });
    case Op::remainder: return each<T>([](T a, T b) { return floored_remainder(a, b); });
    case Op::fmod: return each<T>([](T a, T b) { return truncated_remainder(a, b); });
    case Op::neg: return each<T>([](T x) { return -x; });
    case Op::abs: return each<T>([](T x) { return __builtin_fabsf(x); });
    case Op::square: return each<T>([](T x) { return x * x; });
    case Op::reciprocal: return each<T>([](T x) { return 1 / x; });
    case Op::sqrt: return each<T>([](T x) { return __builtin_sqrtf(x); });
    case Op::rsqrt: return each<T>([](T x) { return 1 / __builtin_sqrtf(x); });
    case Op::sin: return sine_of_any<false>;
    case Op::cos: return sine_of_any<true>;
    case Op::floor: return each<T>([](T x) { return __builtin_floorf(x); });
    case Op::ceil: return each<T>([](T x) { return __builtin_ceilf(x); });
    case Op::round: return each<T>([](T x) { return __builtin_nearbyintf(x); });
    case Op::isnan: return each<T>([](T x) -> uint8_t { return x != x; });
    case Op::exp: return vectors([](Vec x) { return exp(x); });
    case Op::log: return vectors([](Vec x) { return log(x); });
    case Op::log1p: return vectors([](Vec x) { return log1p(x); });
    case Op::log2: return vectors([](Vec x) { return log<true>(x); });
    case Op::log10: return each<T>([](T x) { return __builtin_log10f(x); });
    case Op::erf: return vectors([](Vec x) { return erf(x); });
    case Op::tanh: return vectors([](Vec x) { return tanh(x); });
    case Op::sigmoid: return vectors([](Vec x) { return sigmoid(x); });
    case Op::silu: return vectors([](Vec x) { return silu(x); });
    case Op::mish: return vectors([](Vec x) { return mish(x); });
    case Op::gelu: return vectors([](Vec x) { return gelu(x); });
    case Op::gelu_tanh: return vectors([](Vec x) { return gelu_tanh(x); });
    case Op::hardsigmoid: return vectors([](Vec x) { return hardsigmoid(x); });
    case Op::hardswish: return vectors([](Vec x) { return x * smaller(splat(6), relu(x + 3)) / 6; });
    // clang-format on
    case Op::leaky_relu:
      return vectors<0>([](Vec x, T slope) { return x > 0 ? x : x * slope; });
    case Op::elu:
      return vectors<0, 1, 2>([](Vec x, T alpha, T scale, T input_scale) {
        // A negative input_scale turns the argument positive, where e^y - 1 = -e^y (e^-y - 1).
        const Vec y = x * input_scale, below = expm1_nonpositive(-abs(y));
        const Vec curve = input_scale < 0 ? -exp(y) * below : below;
        return x > 0 ? x * scale : curve * (alpha * scale);
      });
    case Op::softplus:
      return vectors<0, 1>([](Vec x, T beta, T threshold) {
        return x * beta > threshold ? x : log1p(exp(x * beta)) / beta;
      });
    default:
      return find_ordering<T>(op);
  }
}

}  // namespace

Operation find_operation(Op op, DType operands, DType result) {
  if (op == Op::cast) return find_cast(operands, result);
  if (op == Op::where) {
    return with_size(size_of(result), []<class T>(T) -> Operation { return select<T>; });
  }
  return with_type(operands, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) return find_integer<T>(op);
    return std::is_same_v<T, Bool> ? find_logical(op) : find_float(op);
  });
}

Operation find_rounding(DType narrow) {
  if (narrow == DType::float16) return through_float16<float, float>;
  if (narrow != DType::bfloat16) return nullptr;
  return vectors([](Vec x) {
    const BitsVec bits = BitsVec(x);
    return x == x ? Vec((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : splat(kNaN);
  });
}

Operation find_power(float exponent) {
  if (exponent == 2) return find_float(Op::square);
  if (exponent == 3) return each<float>([](float x) { return x * x * x; });
  if (exponent == 0.5f) return find_float(Op::sqrt);
  if (exponent == -0.5f) return find_float(Op::rsqrt);
  if (exponent == -1) return find_float(Op::reciprocal);
  if (exponent == -2) return each<float>([](float x) { return 1 / (x * x); });
  return nullptr;
}

}  // namespace fusion::FUSION_ISA
