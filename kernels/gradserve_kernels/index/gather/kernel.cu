// Picks `k` elements from each row of x, whose rows have `length` elements. `size` is that of out.
#include "grid.cuh"

template <class T>
__global__ void gather(const T* x, const int64* indices, T* out, int64 size, int64 length, int64 k) {
  const int64 at = thread_in_grid();
  if (at < size) out[at] = x[at / k * length + indices[at]];
}
