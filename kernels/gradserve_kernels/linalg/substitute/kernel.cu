// Solves small triangular systems, with a thread for each column of the right-hand sides.
#include "../../linalg/scalars.cuh"

namespace linalg {

struct System { int64 n, k, lower, unit, transposed; };

template <class T>
__global__ void find_singular(int64 count, int64 n, const T* a, int32* is_singular) {
  const int64 number = thread_in_grid();
  if (number >= count) return;
  bool has_zero = false;
  for (int64 i = 0; i < n; i++) has_zero |= equals_zero(a[number * n * n + i * (n + 1)]);
  is_singular[number] = has_zero;
}

// `first` and `last` count the columns of the whole stack.
template <class T>
__global__ void substitute(int64 first, int64 last, System system, const T* a, const T* b, T* x) {
  const int64 at = first + thread_in_grid(), n = system.n, k = system.k;
  if (at >= last) return;
  const int64 number = at / k, start = number * n * k + at % k;
  const int64 down = system.transposed ? 1 : n, across = system.transposed ? n : 1;
  const bool is_forward = system.lower != system.transposed;
  for (int64 step = 0; step < n; step++) {
    const int64 i = is_forward ? step : n - 1 - step;
    const T* const row = a + number * n * n + i * down;
    T rest = b[start + i * k];
    for (int64 j = is_forward ? 0 : i + 1; j < (is_forward ? i : n); j++) {
      rest = rest - row[j * across] * x[start + j * k];
    }
    x[start + i * k] = system.unit ? rest : quotient(rest, row[i * across]);
  }
}

}  // namespace linalg
