// One thread's QR factorisation, with the reflections that LAPACK's geqrf and orgqr make.
#pragma once
#include "../../linalg/scalars.cuh"

namespace linalg {

// A matrix that lies column by column.
template <class T> struct Matrix {
  T* data;
  int rows, columns;

  // This is matrix `number` of a stack.
  __device__ Matrix(T* stack, int64 number, int64 m, int64 n)
      : data(stack + number * m * n), rows(m), columns(n) {}
  __device__ T& operator()(int row, int column) const { return data[column * rows + row]; }
};

template <class T> __device__ double largest_size(const T* x, int length) {
  double largest = 0;
  for (int i = 0; i < length; i++) largest = larger(largest, rough_size(x[i]) / 2);
  return largest;
}

// Returns a power of two in whose units x's squares neither overflow nor all vanish.
template <class T> __device__ double unit_of(const T* x, int length) {
  const double largest = largest_size(x, length);
  return largest > 0 && is_finite(largest) ? ldexp(1.0, ilogb(largest)) : 1;
}

template <class T> __device__ double length_of(const T* x, int length) {
  const double unit = unit_of(x, length);
  double sum = 0;
  for (int i = 0; i < length; i++) sum += squared_size(x[i] / unit);
  return sqrt(sum) * unit;
}

// Multiplies the columns after j by I - tau v v^H, where v is 1 and then column j below the diagonal.
template <class T> __device__ void reflect(Matrix<T> a, int j, T tau) {
  if (equals_zero(tau)) return;
  for (int k = j + 1; k < a.columns; k++) {
    T along = a(j, k);
    for (int i = j + 1; i < a.rows; i++) along = along + conjugate(a(i, j)) * a(i, k);
    along = along * tau;
    a(j, k) = a(j, k) - along;
    for (int i = j + 1; i < a.rows; i++) a(i, k) = a(i, k) - along * a(i, j);
  }
}

// Leaves R in the upper triangle, and the reflections below it and in tau.
template <class T> __device__ void triangularise(Matrix<T> a, T* tau) {
  for (int j = 0; j < a.columns; j++) {
    T* const column = &a(j, j);
    const int length = a.rows - j;
    tau[j] = T{};
    if (largest_size(column + 1, length - 1) == 0 && imaginary_of(column[0]) == 0) continue;
    // The reflection is the same in any unit, and this one keeps all the digits of a tiny column.
    const double unit = unit_of(column, length);
    for (int i = 0; i < length; i++) column[i] = column[i] / unit;
    const T first = column[0];
    const double diagonal = -copysign(length_of(column, length), real_of(first));
    tau[j] = (number<T>(diagonal) - first) / diagonal;
    for (int i = 1; i < length; i++) column[i] = quotient(column[i], first - number<T>(diagonal));
    column[0] = number<T>(diagonal * unit);
    reflect(a, j, conjugate(tau[j]));
  }
}

// Replaces what `triangularise` left with Q.
template <class T> __device__ void form_q(Matrix<T> a, const T* tau) {
  for (int j = a.columns - 1; j >= 0; j--) {
    reflect(a, j, tau[j]);
    for (int i = 0; i < j; i++) a(i, j) = T{};
    a(j, j) = one<T>() - tau[j];
    for (int i = j + 1; i < a.rows; i++) a(i, j) = -(a(i, j) * tau[j]);
  }
}

}  // namespace linalg
