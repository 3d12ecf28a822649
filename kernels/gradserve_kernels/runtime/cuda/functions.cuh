// Conversions between any two element types, and the elementary functions that CUDA lacks.
#pragma once
#include "numeric.cuh"

using uint64 = unsigned long long;

template <class T> constexpr bool IS_COMPLEX = false;
template <class Real> constexpr bool IS_COMPLEX<Complex<Real>> = true;
template <class T> constexpr bool IS_INTEGER = false;
template <> constexpr bool IS_INTEGER<int64> = true;
template <> constexpr bool IS_INTEGER<uint64> = true;
template <class T> constexpr bool IS_REAL = !IS_COMPLEX<T> && !IS_INTEGER<T>;

template <class T> __device__ T real_part(T a) { return a; }
template <class Real> __device__ Real real_part(Complex<Real> a) { return a.re; }
__device__ inline float real_part(float16 a) { return half_bits_to_float(a.bits); }
__device__ inline float real_part(bfloat16 a) { return __uint_as_float(a.bits << 16); }

template <class To, class From> __device__ void assign(To& to, From a) { to = To(real_part(a)); }
template <class From> __device__ void assign(float16& to, From a) {
  to.bits = float_to_half_bits(real_part(a));
}
template <class From> __device__ void assign(bfloat16& to, From a) {
  to.bits = float_to_bfloat_bits(real_part(a));
}
template <class Real, class From> __device__ void assign(Complex<Real>& to, From a) {
  if constexpr (IS_COMPLEX<From>) to = {Real(a.re), Real(a.im)};
  else to = {Real(real_part(a)), 0};
}

template <class To, class From> __device__ To convert(From a) {
  To to;
  assign(to, a);
  return to;
}

template <class T> __device__ T widest(T a) { return a; }
__device__ inline double widest(float a) { return a; }

template <class Real> __device__ Real magnitude(Real a) { return fabs(a); }
__device__ inline int64 magnitude(int64 a) { return a < 0 ? 0ull - a : a; }
__device__ inline uint64 magnitude(uint64 a) { return a; }
__device__ inline uint64 sign(uint64 a) { return a != 0; }
template <class Real> __device__ Real sign(Real a) { return a > 0 ? 1 : a < 0 ? -1 : a; }
template <class Real> __device__ Real power(Real a, Real b) { return pow(a, b); }

// Never exp of a large positive number, which would overflow where the result is still above 0.
template <class Real> __device__ Real sigmoid(Real a) {
  const Real small = exp(-fabs(a));
  return (a < 0 ? small : 1) / (1 + small);
}

template <class Real> __device__ Real sigmoid_derivative(Real a) {
  const Real small = exp(-fabs(a));
  return small / ((1 + small) * (1 + small));
}

template <class Real> __device__ Real logaddexp(Real a, Real b) {
  // Two equal infinities have no difference.
  return (a > b || a != a ? a : b) + log1p(exp(a == b ? 0 : -fabs(a - b)));
}

// NaN wins, as in NumPy.
template <class T> __device__ T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ T minimum(T a, T b) { return a < b || a != a ? a : b; }

__device__ inline uint64 power(uint64 base, uint64 exponent) {
  uint64 result = 1;
  for (; exponent; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

// A negative exponent truncates toward zero.
__device__ inline int64 power(int64 base, int64 exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  return power(uint64(base), uint64(exponent));
}

__device__ inline bool operator==(complex128 a, complex128 b) { return a.re == b.re && a.im == b.im; }
__device__ inline complex128 operator-(complex128 a) { return {-a.re, -a.im}; }
__device__ inline complex128 operator-(complex128 a, complex128 b) { return a + -b; }
__device__ inline complex128 magnitude(complex128 a) { return {hypot(a.re, a.im), 0}; }

__device__ inline complex128 sign(complex128 a) {
  // Beside an infinite part, a finite one counts for nothing.
  if (isinf(a.re) != isinf(a.im)) a = {isinf(a.re) * sign(a.re), isinf(a.im) * sign(a.im)};
  const double size = hypot(a.re, a.im);
  return size == 0 ? a : complex128{a.re / size, a.im / size};
}

// Scaled by the divisor's larger part, so that no square overflows.
__device__ __noinline__ inline complex128 operator/(complex128 a, complex128 b) {
  const double size = fmax(fabs(b.re), fabs(b.im));
  if (size == 0) return {a.re / size, a.im / size};
  const complex128 unit = {b.re / size, -b.im / size}, top = a * unit;
  const double norm = unit.re * unit.re + unit.im * unit.im;
  return {top.re / norm / size, top.im / norm / size};
}

__device__ __noinline__ inline complex128 exp(complex128 a) {
  const double size = exp(a.re);
  return {size * cos(a.im), a.im == 0 ? a.im : size * sin(a.im)};
}

__device__ __noinline__ inline complex128 expm1(complex128 a) {
  const double half_sine = sin(a.im / 2);
  return {expm1(a.re) * cos(a.im) - 2 * half_sine * half_sine, exp(a).im};
}

__device__ __noinline__ inline complex128 log(complex128 a) {
  return {log(hypot(a.re, a.im)), atan2(a.im, a.re)};
}

__device__ inline complex128 log2(complex128 a) { return scale(log(a), 1.4426950408889634); }
__device__ inline complex128 log10(complex128 a) { return scale(log(a), 0.4342944819032518); }

__device__ __noinline__ inline complex128 log1p(complex128 a) {
  if (!(hypot(a.re, a.im) < 0.5)) return log(complex128{1 + a.re, a.im});
  return {log1p(a.re * (2 + a.re) + a.im * a.im) / 2, atan2(a.im, 1 + a.re)};
}

__device__ __noinline__ inline complex128 sqrt(complex128 a) {
  const double major = sqrt(fabs(a.re) / 2 + hypot(a.re, a.im) / 2);
  const double minor = major == 0 ? 0 : fabs(a.im) / (2 * major);
  return {a.re < 0 ? minor : major, copysign(a.re < 0 ? major : minor, a.im)};
}

__device__ __noinline__ inline complex128 tanh(complex128 a) {
  const complex128 less_one = expm1(a.re < 0 ? a + a : -(a + a));
  const complex128 result = less_one / (less_one + complex128{2, 0});
  return a.re < 0 ? result : -result;
}

__device__ __noinline__ inline complex128 sigmoid(complex128 a) {
  const complex128 unit = {1, 0}, small = exp(a.re < 0 ? a : -a);
  return (a.re < 0 ? small : unit) / (unit + small);
}

__device__ __noinline__ inline complex128 power(complex128 a, complex128 b) {
  if (equals_zero(b)) return {1, 0};
  return equals_zero(a) && b.re > 0 ? a : exp(b * log(a));
}

__device__ __noinline__ inline complex128 sigmoid_derivative(complex128 a) {
  const complex128 small = exp(a.re < 0 ? a : -a), more = small + complex128{1, 0};
  return small / (more * more);
}

// Whether it has all of its precision: it is not 0, subnormal, infinite or NaN.
__device__ inline bool is_normal(float a) { return fabs(a) >= 0x1p-126f && isfinite(a); }
__device__ inline bool is_normal(double a) { return fabs(a) >= 0x1p-1022 && is_finite(a); }
__device__ inline bool is_normal(complex128 a) { return is_normal(fabs(a.re) + fabs(a.im)); }

// If b / c is out of range, b and 1 / c scale a the same way, so it is safe to apply them in turn.
template <class T> __device__ T multiply_ratio(T a, T b, T c) {
  const T ratio = b / c;
  return is_normal(ratio) ? a * ratio : a * b / c;
}

template <class T> __device__ T multiply_power(T a, T base, T exponent) {
  const T factor = power(base, exponent);
  if constexpr (!IS_COMPLEX<T>) {
    if (!is_normal(factor) && base != 0 && isfinite(base)) {
      // A power that has overflowed or underflowed still has its sign.
      const T half = factor == factor ? power(fabs(base), exponent / 2) : factor;
      return a * copysign(half, factor) * half;
    }
  }
  return a * factor;
}
