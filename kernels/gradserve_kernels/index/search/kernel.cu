// Bisects a row of `length` sorted entries for each of the `k` values in the same row of `values`.
#include "grid.cuh"
#include "order.cuh"

template <class T>
__global__ void search(int64 first, int64 end, const T* __restrict__ table,
                       const T* __restrict__ values, int64* __restrict__ out, int64 length, int64 k,
                       int64 is_right) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  table += at / k * length;
  const Key<T> value = key_of(values[at]);
  int64 low = 0, high = length;
  while (low < high) {
    const int64 middle = (low + high) >> 1;
    const Key<T> entry = key_of(table[middle]);
    if (entry < value || (is_right && entry == value)) low = middle + 1;
    else high = middle;
  }
  out[at] = low;
}
