// Sorts short rows with a bitonic network in shared memory. Each row is padded to 2^bits places,
// and a block takes as many rows as fill its tile. Equal keys go by position, so the sort is stable
// and the padding stays last.
#include "grid.cuh"
#include "order.cuh"

[[maybe_unused]] constexpr int TILE = 2048;

template <class T>
__global__ void sort_rows(int64 first, int64 end, const T* __restrict__ x, int64* __restrict__ out,
                          int64 rows, int64 length, int64 row_bits) {
  __shared__ Key<T> keys[TILE];
  __shared__ unsigned short places[TILE];
  const int bits = int(row_bits), last_place = (1 << bits) - 1;
  const int64 first_row = (first / blockDim.x + blockIdx.x) * (TILE >> bits);

  for (int i = threadIdx.x; i < TILE; i += blockDim.x) {
    const int64 row = first_row + (i >> bits);
    const int place = i & last_place;
    keys[i] = row < rows && place < length ? key_of(x[row * length + place]) : ~Key<T>(0);
    places[i] = place;
  }
  __syncthreads();

  // Each round merges sorted stretches of `half` places in pairs. Its first stage compares places
  // that mirror each other, so every comparison puts the lesser in front.
  for (int half = 1; half <= last_place; half *= 2) {
    for (int gap = half; gap > 0; gap /= 2) {
      for (int pair = threadIdx.x; pair < TILE / 2; pair += blockDim.x) {
        const int a = 2 * pair - (pair & (gap - 1)), b = a ^ (gap == half ? 2 * gap - 1 : gap);
        const Key<T> key_a = keys[a], key_b = keys[b];
        const unsigned short place_a = places[a], place_b = places[b];
        if (key_b < key_a || (key_b == key_a && place_b < place_a)) {
          keys[a] = key_b;
          keys[b] = key_a;
          places[a] = place_b;
          places[b] = place_a;
        }
      }
      __syncthreads();
    }
  }

  for (int i = threadIdx.x; i < TILE; i += blockDim.x) {
    const int64 row = first_row + (i >> bits);
    const int place = i & last_place;
    if (row < rows && place < length) out[row * length + place] = places[i];
  }
}

// Longer rows are sorted by these keys, since CuPy's radix sort would put a negative NaN first.
template <class T>
__global__ void make_keys(int64 first, int64 end, const T* __restrict__ x,
                          Key<T>* __restrict__ keys) {
  const int64 at = first + thread_in_grid();
  if (at < end) keys[at] = key_of(x[at]);
}
