// The gradient of top-k. x_grad is (slabs, length, stride); indices and out_grad are (slabs, k,
// stride), and one of their elements is an entry. Only an element's size matters here.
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

// Sets `fault` for an index out of range or repeated. With few to a lane, each is compared with
// those before it. With many, `seen` is a cleared bit for each element of x_grad.
template <class Index>
__global__ void check_indices(const Index* __restrict__ indices, Scatter scatter, unsigned* seen,
                              int* fault) {
  const int64 number = thread_in_grid(), stride = scatter.stride.value;
  if (number >= scatter.entries) return;
  const Entry entry(number, scatter.k, scatter.stride);
  const Index index = indices[number];
  bool bad = index < 0 || index >= scatter.length;
  if (!seen) {
    const Index* earlier = indices + number - entry.rank * stride;
#pragma unroll 4
    for (int rank = 0; rank < int(entry.rank); ++rank, earlier += stride) bad |= *earlier == index;
  } else if (!bad) {
    const int64 place = (entry.slab * scatter.length + index) * stride + entry.column;
    const unsigned bit = 1u << place % 32;
    bad = atomicOr(seen + place / 32, bit) & bit;
  }
  if (bad) *fault = 1;
}

// By the threads of a warp or of a block.
template <class T> __device__ void clear(T* start, int64 count, int thread, int threads) {
  const int head = min(count, int64((VECTOR<T> - misalignment(start)) % VECTOR<T>));
  const int64 tail = count - (count - head) % VECTOR<T>;
  for (int64 i = head + thread * VECTOR<T>; i < tail; i += threads * VECTOR<T>) {
    *reinterpret_cast<uint4*>(start + i) = {};
  }
  const int64 edge = thread < head ? thread : tail + thread - head;
  if (edge < count) start[edge] = {};
}

// A tile of x_grad: whole slabs, or some rows and columns of one.
struct Tiles {
  int64 slabs, rows;
  Divisor columns, across, down;
};

// A block clears a tile, then writes the entries that fall in it while it is still in the cache.
template <class T, class Index>
__global__ __launch_bounds__(256) void clear_and_scatter(
    const Index* __restrict__ indices, const T* __restrict__ out_grad, T* x_grad, Scatter scatter,
    Tiles tiles) {
  const Entry tile(blockIdx.x, tiles.down, tiles.across);
  const int64 stride = scatter.stride.value, first_slab = tile.slab * tiles.slabs;
  const int64 first_row = tile.rank * tiles.rows, first_column = tile.column * tiles.columns.value;
  const int64 slabs = min(tiles.slabs, scatter.slabs - first_slab);
  const int64 rows = min(tiles.rows, scatter.length - first_row);
  const int64 columns = min(tiles.columns.value, stride - first_column);
  T* corner = x_grad + (first_slab * scatter.length + first_row) * stride + first_column;

  if (columns == stride) {
    clear(corner, slabs * rows * stride, threadIdx.x, blockDim.x);
  } else {
    for (int64 row = threadIdx.x / 32; row < rows; row += blockDim.x / 32) {
      clear(corner + row * stride, columns, threadIdx.x % 32, 32);
    }
  }
  __syncthreads();

  const int64 entries = slabs * scatter.k.value * tiles.columns.value;
  for (int64 number = threadIdx.x; number < entries; number += blockDim.x) {
    const Entry entry(number, scatter.k, tiles.columns);
    if (entry.column >= columns) continue;
    const int64 source = ((first_slab + entry.slab) * scatter.k.value + entry.rank) * stride +
                         first_column + entry.column;
    // Unsigned, so that one comparison keeps every bad index from writing.
    const unsigned long long row = indices[source] - static_cast<unsigned long long>(first_row);
    const T value = out_grad[source];
    if (row < rows) corner[(entry.slab * scatter.length + row) * stride + entry.column] = value;
  }
}

// For a few huge lanes with many entries, which every tile would have to search.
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
