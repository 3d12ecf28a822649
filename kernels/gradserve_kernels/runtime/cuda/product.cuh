// Defines products as monoids for team.cuh.
//
// A tree of multiplications over equal factors makes the same rounding error in every leaf, so the
// errors add up instead of cancelling. For float64 results that would show, so those products
// carry their error along.
#pragma once
#include "numeric.cuh"

template <class W> struct PlainProduct {
  W value;
  __device__ static PlainProduct of(W factor) { return {factor}; }
  __device__ static PlainProduct identity() { return {one<W>()}; }
  __device__ PlainProduct then(PlainProduct next) const { return {value * next.value}; }
  __device__ PlainProduct times(W factor) const { return {value * factor}; }
  __device__ PlainProduct scaled(double power_of_two) const { return {scale(value, power_of_two)}; }
  __device__ W rounded() const { return value; }
};

// Returns a * b, and puts its rounding error in `lost`.
__device__ inline Guarded exact_product(Guarded a, Guarded b, double& lost) {
  const Guarded product = a * b;
  lost = fma(a.value, b.value, -product.value);
  return product;
}

__device__ inline double exact_dot(double a, double b, double c, double d, double& lost) {
  // These are intrinsics so that the compiler fuses neither product into the sum.
  const double left = __dmul_rn(a, b), right = __dmul_rn(c, d);
  const double sum = left + right, right_part = sum - left;
  lost = fma(a, b, right_part - sum) + fma(c, d, -right_part);
  return sum;
}

__device__ inline Complex<Guarded> exact_product(Complex<Guarded> a, Complex<Guarded> b,
                                                 complex128& lost) {
  const complex128 p = plain(a), q = plain(b);
  const double re = exact_dot(p.re, q.re, -p.im, q.im, lost.re);
  return zero_if_either_is(a, b, {re, exact_dot(p.re, q.im, p.im, q.re, lost.im)});
}

template <class T> struct CompensatedProduct {
  Wide<T> value;
  T error;
  // Every member is written out: NVRTC has left one that the braces omitted undefined, not zero.
  __device__ static CompensatedProduct of(Wide<T> factor) { return {factor, T{}}; }
  __device__ static CompensatedProduct identity() { return of(one<Wide<T>>()); }
  __device__ CompensatedProduct times(Wide<T> factor) const {
    T lost;
    const Wide<T> product = exact_product(value, factor, lost);
    return {product, multiply_add(error, plain(factor), lost)};
  }
  __device__ CompensatedProduct then(CompensatedProduct next) const {
    const CompensatedProduct product = times(next.value);
    return {product.value, multiply_add(plain(value), next.error, product.error)};
  }
  __device__ CompensatedProduct scaled(double power_of_two) const {
    return {scale(value, power_of_two), scale(error, power_of_two)};
  }
  // Past an overflow the error means nothing, and must not turn a zero into NaN.
  __device__ Wide<T> rounded() const {
    return is_finite(error) ? value + widen(error) : value;
  }
};

template <class W> struct ProductOf { using Type = PlainProduct<W>; };
template <> struct ProductOf<Guarded> { using Type = CompensatedProduct<float64>; };
template <> struct ProductOf<Complex<Guarded>> { using Type = CompensatedProduct<complex128>; };
template <class W> using Product = typename ProductOf<W>::Type;
