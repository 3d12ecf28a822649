// Arithmetic on the four real floats, in float where that is enough and else in double.
#pragma once
#include "numeric.cuh"

__device__ inline float to_real(float16 a) { return half_bits_to_float(a.bits); }
__device__ inline float to_real(bfloat16 a) { return __uint_as_float(a.bits << 16); }
__device__ inline float to_real(float32 a) { return a; }
__device__ inline double to_real(float64 a) { return a; }

template <class T> using Real = decltype(to_real(T{}));

template <class T> __device__ T from_real(Real<T> a) { return a; }
template <> __device__ inline float16 from_real(float a) { return {float_to_half_bits(a)}; }
template <> __device__ inline bfloat16 from_real(float a) { return {float_to_bfloat_bits(a)}; }

__device__ inline float power_of_two(float a) { return fast_exp2(a); }
__device__ inline double power_of_two(double a) { return exp2(a); }
__device__ inline float binary_log(float a) { return fast_log2(a); }
__device__ inline double binary_log(double a) { return log2(a); }

// factor * 2^exponent, in halves: the power alone may not fit where the result does.
template <class R> __device__ R times_power_of_two(R factor, R exponent) {
  const R half = power_of_two(exponent * R(0.5));
  return factor * half * half;
}

// log2|a| as a whole part and the rest, so that a difference of two loses nothing.
template <class R> struct Logarithm {
  R whole, rest;
  __device__ R minus(Logarithm other) const { return (rest - other.rest) + (whole - other.whole); }
};

__device__ inline Logarithm<float> logarithm(float a) {
  const unsigned bits = __float_as_uint(a);
  const float mantissa = __uint_as_float(bits & 0x7fffff | 0x3f800000);
  // The low bits of 2^23 count in ones, which spares a conversion.
  return {__uint_as_float(bits >> 23 & 0xff | 0x4b000000) - (0x1p23f + 127), fast_log2(mantissa)};
}

__device__ inline Logarithm<double> logarithm(double a) {
  int exponent;
  const double mantissa = frexp(fabs(a), &exponent);
  return {double(exponent), log2(mantissa)};
}

// The exponent of `size`, kept to where it and its negative are both normal.
__device__ inline int exponent_of(double size) {
  return max(-1022, min(1022, (__double2hiint(size) >> 20 & 0x7ff) - 1023));
}

__device__ inline double two_to(int exponent) { return __hiloint2double(exponent + 1023 << 20, 0); }

constexpr unsigned SIGN_BIT = 0x80000000;

__device__ inline unsigned top_word(float a) { return __float_as_uint(a); }
__device__ inline unsigned top_word(double a) { return __double2hiint(a); }
__device__ inline float with_top_word(float, unsigned word) { return __uint_as_float(word); }
__device__ inline double with_top_word(double a, unsigned word) {
  return __hiloint2double(word, __double2loint(a));
}

// `value`, negated where `sign` is negative and `mask` is SIGN_BIT.
template <class R> __device__ R times_sign(R value, R sign, unsigned mask = SIGN_BIT) {
  return with_top_word(value, top_word(value) ^ top_word(sign) & mask);
}
