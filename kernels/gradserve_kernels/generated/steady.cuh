// CUDA's division and square root branch to slow code for common operands, such as a dividend of 0,
// and a branch also keeps the work on several elements from overlapping. These have none.
#pragma once
#include "functions.cuh"

__device__ __forceinline__ float approximate_reciprocal(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

// It is scaled so that its reciprocal is a normal number.
struct Divisor32 {
  float scale, scaled, reciprocal;
  __device__ __forceinline__ explicit Divisor32(float a)
      : scale(fabsf(a) > 0x1p126f ? 0.25f : fabsf(a) < 0x1p-126f ? 0x1p24f : 1),
        scaled(a * scale),
        reciprocal(approximate_reciprocal(scaled)) {}
  __device__ __forceinline__ float roughly_into(float a) const { return a * scale * reciprocal; }
};

// One correction makes the quotient exact where it can be, and otherwise nearly always the nearest.
__device__ __forceinline__ float steady_divide(float a, float b) {
  const Divisor32 by(b);
  const float rough = by.roughly_into(a);
  const float better = fmaf(fmaf(-rough, by.scaled, a * by.scale), by.reciprocal, rough);
  return fabsf(better) > 0 ? better : rough;
}

__device__ __forceinline__ double steady_divide(double a, double b) {
  const bool is_zero = a == 0 && fabs(b) > 0;
  const double quotient = (is_zero ? 1 : a) / b;
  return is_zero ? a * copysign(1.0, b) : quotient;
}

__device__ __forceinline__ float steady_sqrt(float a) {
  float inverse;
  asm("rsqrt.approx.f32 %0, %1;" : "=f"(inverse) : "f"(a));
  const float rough = a * inverse;
  const float better = fmaf(fmaf(-rough, rough, a), 0.5f * inverse, rough);
  return a == 0 || a == infinity<float>() ? a : better;
}

__device__ __forceinline__ double steady_sqrt(double a) { return sqrt(a); }

// These three are parts of larger formulas, where an error of a few ulps does not show.

__device__ __forceinline__ float steady_multiply_ratio(float a, float b, float c) {
  const Divisor32 by(c);
  const float ratio = by.roughly_into(b);
  return is_normal(ratio) ? a * ratio : by.roughly_into(a * b);
}

__device__ __forceinline__ float steady_sigmoid(float a) {
  const float small = expf(-fabsf(a));
  return (a < 0 ? small : 1) * approximate_reciprocal(1 + small);
}

__device__ __forceinline__ float steady_sigmoid_derivative(float a) {
  const float small = expf(-fabsf(a)), share = approximate_reciprocal(1 + small);
  return small * share * share;
}

__device__ __forceinline__ double steady_multiply_ratio(double a, double b, double c) {
  const double ratio = steady_divide(b, c);
  return is_normal(ratio) || b == 0 ? a * ratio : a * b / c;
}

__device__ __forceinline__ double steady_sigmoid(double a) { return sigmoid(a); }
__device__ __forceinline__ double steady_sigmoid_derivative(double a) {
  return sigmoid_derivative(a);
}
