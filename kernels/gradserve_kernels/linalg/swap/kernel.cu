// Swaps rows in place, with a thread for each column.
#include "../../linalg/scalars.cuh"

namespace linalg {

// These are `width` columns, from `first` on, of `count` matrices with n rows and k columns.
struct Part { int64 count, n, k, first, width, reverse; };

template <class T> __global__ void swap_rows(Part part, const int64* pivots, T* x, int32* is_bad) {
  const int64 number = thread_in_grid() / part.width, n = part.n;
  if (number >= part.count) return;
  T* const column = x + number * n * part.k + part.first + thread_in_grid() % part.width;
  for (int64 step = 0; step < n; step++) {
    const int64 row = part.reverse ? n - 1 - step : step, other = pivots[number * n + row];
    if (other < 0 || other >= n) {
      is_bad[number] = 1;
    } else if (other != row) {
      exchange(column[row * part.k], column[other * part.k]);
    }
  }
}

}  // namespace linalg
