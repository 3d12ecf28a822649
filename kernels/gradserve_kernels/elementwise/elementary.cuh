// NumPy's elementwise functions that CUDA lacks, or has only for real numbers.
#pragma once
#include "functions.cuh"

constexpr double PI = 3.141592653589793;

__device__ inline double not_a_number() { return __uint_as_float(0x7fc00000); }

// Integers. As in NumPy, a division by 0 gives 0, and a long shift moves all of the bits out.

__device__ inline uint64 truncated_remainder(uint64 a, uint64 b) { return b ? a % b : 0; }
__device__ inline int64 truncated_remainder(int64 a, int64 b) { return b && b != -1 ? a % b : 0; }
__device__ inline uint64 floor_remainder(uint64 a, uint64 b) { return truncated_remainder(a, b); }
__device__ inline uint64 floor_divide(uint64 a, uint64 b) { return b ? a / b : 0; }

__device__ inline int64 floor_remainder(int64 a, int64 b) {
  const int64 rest = truncated_remainder(a, b);
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

__device__ inline int64 floor_divide(int64 a, int64 b) {
  if (b == 0 || b == -1) return uint64(a) * uint64(b);
  const int64 quotient = a / b;
  return quotient - (quotient * b != a && (a < 0) != (b < 0));
}

template <class T> __device__ T left_shift(T a, T b) { return uint64(b) < 64 ? uint64(a) << b : 0; }
template <class T> __device__ T right_shift(T a, T b) {
  return uint64(b) < 64 ? a >> b : a >> 63 >> 1;
}

__device__ __noinline__ inline uint64 common_divisor(uint64 a, uint64 b) {
  while (b) {
    const uint64 rest = a % b;
    a = b, b = rest;
  }
  return a;
}

__device__ inline uint64 common_multiple(uint64 a, uint64 b) {
  return floor_divide(a, common_divisor(a, b)) * b;
}

// Real numbers

template <class Real> __device__ __noinline__ Real truncated_remainder(Real a, Real b) {
  return fmod(a, b);
}

template <class Real> __device__ Real floor_remainder(Real a, Real b) {
  const Real rest = truncated_remainder(a, b);
  return rest == 0 ? copysign(rest, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

// It agrees with the remainder, which floor(a / b) may not: 1 // 0.1 is 9.
template <class Real> __device__ Real floor_divide(Real a, Real b) {
  if (b == 0) return a / b;
  const Real rest = truncated_remainder(a, b);
  const Real quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  const Real whole = floor(quotient);
  return quotient == 0 ? copysign(quotient, a / b) : whole + (quotient - whole > Real(0.5));
}

template <class Real> __device__ Real binary_exponent(Real a) {
  int exponent = 0;
  if (isfinite(a)) frexp(a, &exponent);
  return exponent;
}

template <class Real> __device__ Real times_two_to(Real a, Real exponent) {
  return ldexp(a, int(fmin(fmax(exponent, Real(-4096)), Real(4096))));
}

template <class Real> __device__ Real logaddexp2(Real a, Real b) {
  if (a == b) return a + 1;
  return maximum(a, b) + log1p(exp2(-fabs(a - b))) * Real(1.4426950408889634);
}

template <class Real> __device__ Real direction_cosine(Real a, Real b) {
  const Real size = maximum(fabs(a), fabs(b));
  if (size == 0) return 0;
  a = fabs(a) == size ? sign(a) : a / size;
  b = fabs(b) == size ? sign(b) : b / size;
  return a / sqrt(a * a + b * b);
}

template <class T> __device__ T one_minus_square(T a) { return (one<T>() - a) * (one<T>() + a); }

// The derivative of sin(pi x) / (pi x) of that order.
__device__ __noinline__ inline double sinc_derivative(double x, double order) {
  if (!(order >= 0 && order < 33)) return not_a_number();
  const int n = order;
  const double angle = PI * x;
  double result = 0;
  if (fabs(angle) < 2 + n / 2) {
    double term = (n % 2 ? angle : 1) * ((n + 1) / 2 % 2 ? -1 : 1);
#pragma unroll 1
    for (int k = n % 2; k < 24 + 4 * n; k += 2) {
      result += term / (n + k + 1);
      term *= -angle * angle / ((k + 1) * (k + 2));
    }
  } else {
    double sine = sinpi(x), cosine = cospi(x);
#pragma unroll 1
    for (int k = 0; k <= n; ++k) {
      result = (sine - k * result) / angle;
      const double turned = -sine;
      sine = cosine, cosine = turned;
    }
  }
#pragma unroll 1
  for (int k = 0; k < n; ++k) result *= PI;
  return result;
}

// Complex numbers. The inverse functions follow Kahan's "Branch cuts for complex elementary
// functions", so the sign of a zero picks the side of a cut.

// Swapping the parts turns an odd circular function into its hyperbolic one, and back.
__device__ inline complex128 swapped(complex128 a) { return {a.im, a.re}; }
// A zero factor stays one beside a factor that has overflowed.
__device__ inline double times_bounded(double a, double bounded) {
  return bounded == 0 ? bounded : a * bounded;
}

__device__ __noinline__ inline complex128 sinh(complex128 a) {
  return {sinh(a.re) * cos(a.im), times_bounded(cosh(a.re), sin(a.im))};
}

__device__ __noinline__ inline complex128 cosh(complex128 a) {
  return {cosh(a.re) * cos(a.im), times_bounded(sinh(a.re), sin(a.im))};
}

__device__ __noinline__ inline complex128 asin(complex128 a) {
  const complex128 less = sqrt(complex128{1 - a.re, -a.im}), more = sqrt(complex128{1 + a.re, a.im});
  return {atan2(a.re, less.re * more.re - less.im * more.im),
          asinh(less.re * more.im - less.im * more.re)};
}

__device__ __noinline__ inline complex128 acos(complex128 a) {
  const complex128 less = sqrt(complex128{1 - a.re, -a.im}), more = sqrt(complex128{1 + a.re, a.im});
  return {2 * atan2(less.re, more.re), asinh(more.re * less.im - more.im * less.re)};
}

__device__ inline complex128 acosh(complex128 a) {
  const complex128 angle = acos(a);
  return {fabs(angle.im), copysign(angle.re, a.im)};
}

__device__ inline complex128 atanh(complex128 a) { return scale(log1p(a) - log1p(-a), 0.5); }
__device__ inline complex128 sin(complex128 a) { return swapped(sinh(swapped(a))); }
__device__ inline complex128 cos(complex128 a) { return cosh(complex128{-a.im, a.re}); }
__device__ inline complex128 tan(complex128 a) { return swapped(tanh(swapped(a))); }
__device__ inline complex128 asinh(complex128 a) { return swapped(asin(swapped(a))); }
__device__ inline complex128 atan(complex128 a) { return swapped(atanh(swapped(a))); }
__device__ inline complex128 exp2(complex128 a) { return exp(scale(a, 0.6931471805599453)); }
__device__ inline complex128 rint(complex128 a) { return {rint(a.re), rint(a.im)}; }
__device__ inline double imaginary_part(complex128 a) { return a.im; }
