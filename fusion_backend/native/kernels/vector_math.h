// Elementary functions of vectors, within a few ulp, and right on NaN, infinities and zeros.
#pragma once

#include "kernels/simd.h"

namespace fusion::FUSION_ISA {

// The coefficients start with the constant one.
template <class... Rest>
FUSION_INLINE Vec polynomial(Vec x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return polynomial(x, rest...) * x + first;
  }
}

namespace detail {

constexpr float kLog2E = 1.44269504f;
// ln 2 in two parts, the first so short that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
// A sum with this has no bits left for a fraction, so its lowest ones hold the nearest integer.
constexpr float kRounder = 0x1.8p23f;

FUSION_INLINE Vec power_of_two(BitsVec exponent) { return Vec((exponent + 127) << 23); }

// The value 2^exponent * (1 + fraction).
struct Power {
  BitsVec exponent;
  Vec fraction;
};

// Here and below, the coefficients are minimax fits. This one is of 2^r - 1 for |r| <= 1/2.
FUSION_INLINE Power make_power(Vec rounded, Vec r) {
  return {BitsVec(rounded) - BitsVec(splat(kRounder)),
          r * polynomial(r, 0.693147203f, 0.240226479f, 0.0555033246f, 0.00961843735f,
                         0.0013398879f, 0.000153533746f)};
}

FUSION_INLINE Power split_exp(Vec x) {
  const Vec rounded = x * kLog2E + kRounder, whole = rounded - kRounder;
  return make_power(rounded, (x - whole * kLn2High - whole * kLn2Low) * kLog2E);
}

// For an exponent that a normal float can have.
FUSION_INLINE Vec value_of(Power power) {
  const Vec scale = power_of_two(power.exponent);
  return scale * power.fraction + scale;
}

// The chance that a standard normal variable exceeds t >= 0, to 1e-7, from a fit of its logarithm.
FUSION_INLINE Vec normal_tail(Vec t) {
  const Vec limit = splat(5.6f), inside = smaller(limit, t);
  const Vec log2 = polynomial(inside, -1.0f, -1.15111255f, -0.459125738f, -0.0527923755f,
                              0.00754143803f, -0.000528496472f, -1.88102203e-05f, 4.19749373e-06f);
  const Vec rounded = log2 + kRounder;
  const Vec tail = value_of(make_power(rounded, log2 - (rounded - kRounder)));
  return t > limit ? Vec{} : tail;
}

}  // namespace detail

FUSION_INLINE Vec exp(Vec x) {
  const auto [exponent, fraction] = detail::split_exp(smaller(splat(89), larger(splat(-104), x)));
  // Two factors, since one could reach neither the subnormals nor the largest floats.
  const BitsVec half = BitsVec(IntVec(exponent) >> 1);
  return detail::value_of({half, fraction}) * detail::power_of_two(exponent - half);
}

// exp for x <= 0, as in attention. It gives 0 for a subnormal, which some CPUs are slow to make.
FUSION_INLINE Vec exp_nonpositive(Vec x) {
  const Vec limit = splat(-87.3365f);
  const Vec value = detail::value_of(detail::split_exp(larger(limit, x)));
  return x < limit ? Vec{} : value;
}

// exp(x) - 1 for x <= 0.
FUSION_INLINE Vec expm1_nonpositive(Vec x) {
  const auto [exponent, fraction] = detail::split_exp(larger(splat(-20), x));
  const Vec scale = detail::power_of_two(exponent);
  return scale * fraction + (scale - 1);
}

// To the base 2, a power of two gives its exponent exactly, on which bucketing by `floor` relies.
template <bool kBaseTwo = false>
FUSION_INLINE Vec log(Vec x) {
  const IntVec subnormal = x < std::numeric_limits<float>::min();
  const BitsVec bits = BitsVec(subnormal ? x * 0x1p23f : x);
  // x = 2^exponent * m with m between sqrt(1/2) and sqrt(2), and log m = 2 atanh s.
  const IntVec exponent = IntVec(bits - BitsVec(splat(0.70710678f))) >> 23;
  const Vec m = Vec(bits - (BitsVec(exponent) << 23));
  const Vec s = (m - 1) / (m + 1), square = s * s;
  const Vec log_m = s * square * polynomial(square, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9) + 2 * s;
  const Vec whole = __builtin_convertvector(exponent - (subnormal & 23), Vec);
  const Vec value = kBaseTwo ? whole + log_m * 1.44269504f
                             : whole * detail::kLn2High + (whole * detail::kLn2Low + log_m);
  return x > 0 ? (x == kInfinity ? x : value) : (x == 0 ? splat(-kInfinity) : splat(kNaN));
}

FUSION_INLINE Vec log1p(Vec x) {
  // The quotient makes up for the rounding of the sum.
  const Vec sum = 1 + x;
  const Vec value = log(sum) * (x / (sum - 1));
  return (sum == 1) | (x == kInfinity) ? x : value;
}

// sin x, or else cos x, for |x| up to kSineLimit.
constexpr float kSineLimit = 1e5f;
template <bool kCosine>
FUSION_INLINE Vec sine(Vec x) {
  using Wide = double __attribute__((vector_size(kLanes * sizeof(double))));
  // x = r + quarters * pi / 2, worked out in doubles, since r may be tiny beside x.
  const Vec rounded = x * 0.636619772f + detail::kRounder;
  const Wide quarters = __builtin_convertvector(rounded - detail::kRounder, Wide);
  const Wide wide = __builtin_convertvector(x, Wide) - quarters * 0x1.921fb544p0;
  const Vec r = __builtin_convertvector(wide - quarters * 6.077100506506192e-11, Vec);
  const Vec square = r * r;
  const Vec odd = r * polynomial(square, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
  const Vec even = polynomial(square, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320);
  const BitsVec quadrant = BitsVec(rounded) + unsigned{kCosine};
  return Vec(BitsVec((quadrant & 1) == 0 ? odd : even) ^ (quadrant >> 1 << 31));
}

FUSION_INLINE Vec tanh(Vec x) {
  const Vec e = expm1_nonpositive(-2 * abs(x));
  return copy_sign(e / (e + 2), x);
}

FUSION_INLINE Vec erf(Vec x) {
  const Vec near = x * polynomial(x * x, 1.12837917f, -0.376126199f, 0.112833929f, -0.0268354322f,
                                  0.00511597655f, -0.000676105603f);
  const Vec far = copy_sign(1 - 2 * detail::normal_tail(abs(x) * 1.41421356f), x);
  return abs(x) < 0.75f ? near : far;
}

// x / (1 + exp(-gate)). Beyond the limit exp no longer changes the sum.
FUSION_INLINE Vec gated(Vec x, Vec gate) { return x / (1 + exp(larger(splat(-20), -gate))); }

FUSION_INLINE Vec relu(Vec x) { return larger(Vec{}, x); }
FUSION_INLINE Vec sigmoid(Vec x) { return gated(splat(1), x); }
FUSION_INLINE Vec silu(Vec x) { return gated(x, x); }
FUSION_INLINE Vec hardsigmoid(Vec x) { return smaller(splat(6), relu(x + 3)) / 6; }

FUSION_INLINE Vec gelu(Vec x) {
  const Vec tail = detail::normal_tail(abs(x));
  return x * (x < 0 ? tail : 1 - tail);
}

// (1 + tanh u) / 2 is the sigmoid of 2u.
FUSION_INLINE Vec gelu_tanh(Vec x) {
  return gated(x, x * polynomial(x * x, 1.59576912f, 1.59576912f * 0.044715f));
}

// tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2).
FUSION_INLINE Vec mish(Vec x) {
  const Vec e = exp(smaller(splat(20), x)), n = e * (e + 2);
  return x * (n / (n + 2));
}

}  // namespace fusion::FUSION_ISA
