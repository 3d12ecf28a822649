// Factorises small matrices with a thread for each, and tidies what cuSOLVER gives for larger ones.
// Every kernel takes its number of threads, and the rows and columns of a matrix.
#include "../../linalg/factor/jacobi.cuh"

namespace linalg {

// Copies the lower or upper triangle of each matrix's top square, with a real diagonal.
template <class T>
__global__ void copy_triangle(int64 size, int64 m, int64 n, const T* source, T* target,
                              int64 is_lower) {
  const int64 at = thread_in_grid();
  if (at >= size) return;
  const int64 row = at % n, column = at / n % n;
  const T element = source[at / n * m + row];
  const bool is_kept = is_lower ? row > column : row < column;
  target[at] = row == column ? number<T>(real_of(element)) : is_kept ? element : T{};
}

// A matrix that is not positive definite gets a 0 or a NaN on its diagonal.
template <class T> __global__ void small_cholesky(int64 count, int64 m, int64 n, T* lower) {
  if (thread_in_grid() >= count) return;
  const Matrix<T> a(lower, thread_in_grid(), m, n);
  for (int j = 0; j < n; j++) {
    double diagonal = real_of(a(j, j));
    for (int k = 0; k < j; k++) diagonal -= squared_size(a(j, k));
    diagonal = sqrt(diagonal);
    a(j, j) = number<T>(diagonal);
    for (int i = j + 1; i < n; i++) {
      T rest = a(i, j);
      for (int k = 0; k < j; k++) rest = rest - a(i, k) * conjugate(a(j, k));
      a(i, j) = rest / diagonal;
    }
  }
}

template <class T>
__global__ void check_cholesky(int64 count, int64 m, int64 n, T* lower, int32* info) {
  if (thread_in_grid() >= count) return;
  const Matrix<T> a(lower, thread_in_grid(), m, n);
  for (int j = 0; j < n; j++) {
    if (!(real_of(a(j, j)) > 0 && is_finite(a(j, j)))) info[thread_in_grid()] = 1;
  }
}

template <class T> __global__ void small_lu(int64 count, int64 m, int64 n, T* lu, int32* pivots) {
  if (thread_in_grid() >= count) return;
  const Matrix<T> a(lu, thread_in_grid(), m, n);
  for (int j = 0; j < n; j++) {
    int best = j;
    for (int i = j + 1; i < n; i++) {
      if (rough_size(a(i, j)) > rough_size(a(best, j))) best = i;
    }
    pivots[thread_in_grid() * n + j] = best;
    for (int k = 0; k < n; k++) exchange(a(j, k), a(best, k));
    if (!equals_zero(a(j, j))) {
      for (int i = j + 1; i < n; i++) a(i, j) = quotient(a(i, j), a(j, j));
    }
    for (int k = j + 1; k < n; k++) {
      for (int i = j + 1; i < n; i++) a(i, k) = a(i, k) - a(i, j) * a(j, k);
    }
  }
}

// cuSOLVER's pivots count from 1. One that a NaN has put out of range becomes no swap.
template <class T> __global__ void count_from_zero(int64 size, int64 m, int64 n, int32* pivots) {
  const int64 at = thread_in_grid();
  if (at < size) pivots[at] = pivots[at] >= 1 && pivots[at] <= n ? pivots[at] - 1 : at % n;
}

// `q` comes with the matrices in it.
template <class T> __global__ void small_qr(int64 count, int64 m, int64 n, T* q, T* r, T* taus) {
  if (thread_in_grid() >= count) return;
  const Matrix<T> a(q, thread_in_grid(), m, n), upper(r, thread_in_grid(), n, n);
  T* const tau = taus + thread_in_grid() * n;
  triangularise(a, tau);
  for (int j = 0; j < n; j++) {
    for (int i = 0; i < n; i++) upper(i, j) = i <= j ? a(i, j) : T{};
  }
  form_q(a, tau);
}

// It overwrites `matrices`.
template <class T>
__global__ void small_eigh(int64 count, int64 m, int64 n, T* matrices, double* all_values,
                           T* vectors, int32* info) {
  if (thread_in_grid() >= count) return;
  const Matrix<T> a(matrices, thread_in_grid(), n, n), v(vectors, thread_in_grid(), n, n);
  double* const values = all_values + thread_in_grid() * n;
  const double unit = begin_rotations(a, v);
  int sweeps = 0;
  while (sweeps < MOST_SWEEPS && !sweep_both_sides(a, v)) sweeps++;
  info[thread_in_grid()] = sweeps == MOST_SWEEPS;
  for (int j = 0; j < n; j++) values[j] = real_of(a(j, j)) * unit;
  sort_columns(values, a, v, false);
}

// `u` comes with the matrices in it.
template <class T>
__global__ void small_svd(int64 count, int64 m, int64 n, T* u, double* all_values, T* vh,
                          T* all_signs, T* taus, int32* info) {
  if (thread_in_grid() >= count) return;
  const Matrix<T> a(u, thread_in_grid(), n, n), v(vh, thread_in_grid(), n, n);
  double* const values = all_values + thread_in_grid() * n;
  T *const signs = all_signs + thread_in_grid() * n, *const tau = taus + thread_in_grid() * n;
  const double unit = begin_rotations(a, v);
  int sweeps = 0;
  while (sweeps < MOST_SWEEPS && !sweep_one_side(a, v)) sweeps++;
  info[thread_in_grid()] = sweeps == MOST_SWEEPS;
  for (int j = 0; j < n; j++) values[j] = length_of(&a(0, j), n) * unit;
  sort_columns(values, a, v, true);
  // Dividing by the lengths would give no vector for a singular value of 0, and a QR does.
  triangularise(a, tau);
  for (int j = 0; j < n; j++) signs[j] = phase_of(a(j, j));
  form_q(a, tau);
  for (int j = 0; j < n; j++) {
    for (int i = 0; i < n; i++) a(i, j) = a(i, j) * signs[j];
    for (int i = 0; i < j; i++) exchange(v(i, j), v(j, i));
  }
  for (int i = 0; i < n * n; i++) v.data[i] = conjugate(v.data[i]);
}

}  // namespace linalg
