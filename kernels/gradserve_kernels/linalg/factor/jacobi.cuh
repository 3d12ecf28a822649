// One thread's eigenvalues and singular values, by Jacobi's rotations.
#pragma once
#include "../../linalg/factor/householder.cuh"

namespace linalg {

// The rotations converge quadratically, and about ten sweeps are usual.
constexpr int MOST_SWEEPS = 60;
constexpr double EPSILON = 2.220446049250313e-16;

// This rotation makes the Hermitian matrix [[first, between], [., second]] diagonal.
template <class T> struct Rotation {
  double cosine, shift;
  T sine;

  __device__ Rotation(double first, double second, T between) {
    const double size = size_of(between), half_gap = (second - first) / 2;
    const double tangent = copysign(size / (fabs(half_gap) + hypot(half_gap, size)), half_gap);
    cosine = 1 / sqrt(1 + tangent * tangent);
    sine = between / size * (tangent * cosine);
    // The first diagonal element falls by this much, and the second rises by it.
    shift = tangent * size;
  }

  __device__ void turn_columns(Matrix<T> a, int p, int q) const {
    for (int i = 0; i < a.rows; i++) {
      const T x = a(i, p), y = a(i, q);
      a(i, p) = x * cosine - y * conjugate(sine);
      a(i, q) = x * sine + y * cosine;
    }
  }
};

// Scales a so that its largest element is about 1, and makes v the identity. Returns the unit.
template <class T> __device__ double begin_rotations(Matrix<T> a, Matrix<T> v) {
  const int n = a.rows;
  const double unit = unit_of(a.data, n * n);
  for (int i = 0; i < n * n; i++) {
    a.data[i] = a.data[i] / unit;
    v.data[i] = number<T>(i % (n + 1) == 0);
  }
  return unit;
}

// Sorts the values, and the columns of both matrices with them.
template <class T>
__device__ void sort_columns(double* values, Matrix<T> a, Matrix<T> v, bool descending) {
  for (int j = 0; j < a.columns; j++) {
    int best = j;
    for (int k = j + 1; k < a.columns; k++) {
      if (descending ? values[k] > values[best] : values[k] < values[best]) best = k;
    }
    exchange(values[j], values[best]);
    for (int i = 0; i < a.rows; i++) {
      exchange(a(i, j), a(i, best));
      exchange(v(i, j), v(i, best));
    }
  }
}

// Rotates a Hermitian matrix towards a diagonal one. Returns whether it was one already.
template <class T> __device__ bool sweep_both_sides(Matrix<T> a, Matrix<T> v) {
  bool is_done = true;
  for (int p = 0; p < a.rows; p++) {
    for (int q = p + 1; q < a.rows; q++) {
      const double first = real_of(a(p, p)), second = real_of(a(q, q));
      // The second bound is for eigenvalues of 0, and is far below the largest element's rounding.
      const double negligible = EPSILON / 2 * sqrt(fabs(first * second)) + 1e-100;
      if (size_of(a(p, q)) <= negligible) continue;
      is_done = false;
      const Rotation<T> rotation(first, second, a(p, q));
      rotation.turn_columns(a, p, q);
      rotation.turn_columns(v, p, q);
      a(p, p) = number<T>(first - rotation.shift);
      a(q, q) = number<T>(second + rotation.shift);
      a(p, q) = a(q, p) = T{};
      for (int i = 0; i < a.rows; i++) {
        a(p, i) = conjugate(a(i, p));
        a(q, i) = conjugate(a(i, q));
      }
    }
  }
  return is_done;
}

// Rotates a matrix's columns towards orthogonal ones. Returns whether they were so already.
template <class T> __device__ bool sweep_one_side(Matrix<T> a, Matrix<T> v) {
  bool is_done = true;
  for (int p = 0; p < a.rows; p++) {
    for (int q = p + 1; q < a.rows; q++) {
      double first = 0, second = 0;
      T between{};
      for (int i = 0; i < a.rows; i++) {
        first += squared_size(a(i, p));
        second += squared_size(a(i, q));
        between = between + conjugate(a(i, p)) * a(i, q);
      }
      // What is left of a dependent column may only shrink, and never become orthogonal.
      if (first < 1e-100 || second < 1e-100) continue;
      if (size_of(between) <= EPSILON * (2 + sqrt(1.0 * a.rows)) * sqrt(first * second)) continue;
      is_done = false;
      const Rotation<T> rotation(first, second, between);
      rotation.turn_columns(a, p, q);
      rotation.turn_columns(v, p, q);
    }
  }
  return is_done;
}

}  // namespace linalg
