// Gives float64 and complex128 the same arithmetic, so that one template factorises both.
#pragma once
#include "grid.cuh"

namespace linalg {

__device__ inline complex128 operator-(complex128 a) { return {-a.re, -a.im}; }
__device__ inline complex128 operator-(complex128 a, complex128 b) {
  return {a.re - b.re, a.im - b.im};
}
__device__ inline complex128 operator*(complex128 a, double b) { return {a.re * b, a.im * b}; }
__device__ inline complex128 operator/(complex128 a, double b) { return {a.re / b, a.im / b}; }

__device__ inline double real_of(double a) { return a; }
__device__ inline double real_of(complex128 a) { return a.re; }
__device__ inline double imaginary_of(double) { return 0; }
__device__ inline double imaginary_of(complex128 a) { return a.im; }
__device__ inline double size_of(double a) { return fabs(a); }
__device__ inline double size_of(complex128 a) { return hypot(a.re, a.im); }

template <class T> __device__ T number(double real) { return one<T>() * real; }
template <class T> __device__ double squared_size(T a) { return real_of(a * conjugate(a)); }
// LAPACK chooses pivots by this.
template <class T> __device__ double rough_size(T a) {
  return fabs(real_of(a)) + fabs(imaginary_of(a));
}
// Returns a / |a|, or 1 for 0.
template <class T> __device__ T phase_of(T a) { return equals_zero(a) ? one<T>() : a / size_of(a); }

__device__ inline double quotient(double a, double b) { return a / b; }
// This is Smith's division, which squares nothing and so does not overflow.
__device__ inline complex128 quotient(complex128 a, complex128 b) {
  if (fabs(b.re) >= fabs(b.im)) {
    const double ratio = b.im / b.re;
    return complex128{a.re + a.im * ratio, a.im - a.re * ratio} / (b.re + b.im * ratio);
  }
  const double ratio = b.re / b.im;
  return complex128{a.re * ratio + a.im, a.im * ratio - a.re} / (b.re * ratio + b.im);
}

template <class T> __device__ void exchange(T& a, T& b) {
  const T old = a;
  a = b;
  b = old;
}

}  // namespace linalg
