// Computes the gradient of top-k. x_grad is (slabs, length, stride); indices and out_grad are
// (slabs, k, stride), and one of their elements is an entry. Only an element's size matters here.
//
// runtime/lanes.py defines the terms lane and tile.
#include "grid.cuh"

struct Scatter {
  int64 entries, slabs, length;
  Divisor k, stride;
};

struct Entry {
  int64 slab, rank, column;
  __device__ Entry(int64 number, Divisor k, Divisor columns) {
    const int64 row = columns.divide(number);
    slab = k.divide(row);
    rank = row - slab * k.value;
    column = number - row * columns.value;
  }
};

// A thread has this many entries in flight.
enum { BATCH = 4 };

// Sets `fault` to 1 more than the number of an entry whose index is out of range or repeated. If a
// lane has few entries, each is compared with those before it. If it has many, `seen` is a cleared
// bitmap with a bit for each element of x_grad.
template <class Index>
__global__ void check_indices(const Index* __restrict__ indices, Scatter scatter, unsigned* seen,
                              int64* fault) {
  const int64 first = blockIdx.x * int64(BATCH * blockDim.x) + threadIdx.x;
  const int64 stride = scatter.stride.value;
  Index batch[BATCH];
#pragma unroll
  for (int i = 0; i < BATCH; ++i) batch[i] = indices[min(first + i * blockDim.x, scatter.entries - 1)];
  bool bad = false;
  int good = 0;
#pragma unroll
  for (int i = 0; i < BATCH; ++i) {
    const int64 number = first + i * blockDim.x;
    const Index index = batch[i];
    if (!bad) good = i;
    bad |= index < 0 || index >= scatter.length;
    if (bad || number >= scatter.entries || scatter.k.value == 1) continue;
    const Entry entry(number, scatter.k, scatter.stride);
    if (seen) {
      const int64 place = (entry.slab * scatter.length + index) * stride + entry.column;
      const unsigned bit = 1u << (place & 31);
      bad = atomicOr(seen + (place >> 5), bit) & bit;
    } else {
      const Index* earlier = indices + number;
#pragma unroll 4
      for (int rank = entry.rank; rank > 0; --rank) bad |= *(earlier -= stride) == index;
    }
  }
  if (bad) *fault = 1 + min(first + good * blockDim.x, scatter.entries - 1);
}

// Zeroes `count` elements, using `threads` threads. There must be at least twice as many threads as
// a vector has elements.
template <class T> __device__ void clear(T* start, int count, int thread, int threads) {
  const int head = min(count, (VECTOR<T> - misalignment(start)) % VECTOR<T>);
  const int tail = count - (count - head) % VECTOR<T>;
  for (int i = head + thread * VECTOR<T>; i < tail; i += threads * VECTOR<T>) {
    __stwb(reinterpret_cast<uint4*>(start + i), uint4{});
  }
  const int edge = thread < head ? thread : tail + thread - head;
  if (edge < count) start[edge] = {};
}

// A tile of x_grad is several full slabs, or some rows and columns of one slab. It is small enough
// to index with an int, and to divide its indices with a 32-bit reciprocal: see small_divide.
struct Tiles {
  int64 slabs, rows, columns, per_column, per_k;
  Divisor across, down;
};

// Divides, exactly while number * divisor < 2^31. `reciprocal` is 2^31 / divisor, rounded up.
__device__ inline int small_divide(int number, int64 reciprocal) {
  return __umulhi(2 * number, unsigned(reciprocal));
}

// A block clears a tile, then writes the entries that fall in it while it is still in the cache.
template <class T, class Index>
__global__ __launch_bounds__(256) void clear_and_scatter(
    const Index* __restrict__ indices, const T* __restrict__ out_grad, T* x_grad, Scatter scatter,
    Tiles tiles) {
  const Entry tile(blockIdx.x, tiles.down, tiles.across);
  const int64 stride = scatter.stride.value, first_slab = tile.slab * tiles.slabs;
  const int64 first_row = tile.rank * tiles.rows, first_column = tile.column * tiles.columns;
  const int slabs = min(tiles.slabs, scatter.slabs - first_slab);
  const int rows = min(tiles.rows, scatter.length - first_row);
  const int columns = min(tiles.columns, stride - first_column);
  const int entries = slabs * int(scatter.k.value) * int(tiles.columns);
  const int64 first_entry = first_slab * scatter.k.value * stride + first_column;
  T* corner = x_grad + (first_slab * scatter.length + first_row) * stride + first_column;

  for (int first = threadIdx.x; first - int(threadIdx.x) < entries; first += BATCH * blockDim.x) {
    // These are unsigned, so that one comparison keeps every bad index from writing.
    unsigned long long targets[BATCH];
    T values[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int number = first + i * blockDim.x, row = small_divide(number, tiles.per_column);
      const int column = number - row * int(tiles.columns);
      targets[i] = first_row - 1;
      if (number < entries && column < columns) {
        targets[i] = indices[first_entry + row * stride + column];
        values[i] = out_grad[first_entry + row * stride + column];
      }
    }
    // The tile is cleared while the loads of the first entries are in flight.
    if (first == threadIdx.x) {
      if (columns == stride) {
        clear(corner, slabs * rows * columns, threadIdx.x, blockDim.x);
      } else {
        for (int row = threadIdx.x / 16; row < rows; row += blockDim.x / 16) {
          clear(corner + row * stride, columns, threadIdx.x % 16, 16);
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int number = first + i * blockDim.x, row = small_divide(number, tiles.per_column);
      const int column = number - row * int(tiles.columns), slab = small_divide(row, tiles.per_k);
      const unsigned long long target = targets[i] - first_row;
      if (target < rows) corner[(slab * rows + int(target)) * stride + column] = values[i];
    }
  }
}

// Scatters into an x_grad that is already cleared. This serves a few huge lanes with many entries,
// where every tile of clear_and_scatter would have to search them all.
template <class T, class Index>
__global__ void scatter_only(const Index* __restrict__ indices, const T* __restrict__ out_grad,
                             T* x_grad, Scatter scatter) {
  const int64 number = thread_in_grid();
  if (number >= scatter.entries) return;
  const Entry entry(number, scatter.k, scatter.stride);
  const int64 row = indices[number];
  if (row < 0 || row >= scatter.length) return;
  x_grad[(entry.slab * scatter.length + row) * scatter.stride.value + entry.column] = out_grad[number];
}
