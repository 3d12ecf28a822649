// Combines values into the rows of tables with no atomics, so that the bits repeat. x has the shape
// (slabs, k, inner) and out (slabs, rows, inner). Slab s takes row s % batch of the indices.
//
// For a small table, each thread combines its share of the values into a private copy of one
// column (or each warp does), and a tree then joins the copies.
// For a large table, the indices are sorted, which makes each row's values one segment.
// A tree over the sorted values keeps a long segment's loop short.
#include "grid.cuh"

[[maybe_unused]] constexpr int FAN_BITS = 5;
[[maybe_unused]] constexpr int64 FAN = 1 << FAN_BITS;

struct Sizes { int64 slabs, batch, k, rows, inner; };

// Totals are doubles or int64s.
__device__ inline double as_total(float32 x) { return float_to_double(x); }
__device__ inline double as_total(float64 x) { return x; }
__device__ inline int64 as_total(int64 x) { return x; }
__device__ inline void store(double total, float32& to) { to = double_to_float(total); }
__device__ inline void store(double total, float64& to) { to = total; }
__device__ inline void store(int64 total, int64& to) { to = total; }

template <class T> struct Add {
  using Element = T;
  using Total = decltype(as_total(T{}));
  __device__ static Total identity() { return 0; }
  __device__ static double join(double a, double b) { return a + b; }
  // Integers must wrap, and signed overflow is undefined.
  __device__ static int64 join(int64 a, int64 b) { return widen(a) + widen(b); }
};

__device__ inline double lowest(double) { return -infinity<double>(); }
__device__ inline int64 lowest(int64) { return -0x7fffffffffffffffll - 1; }

template <class T> struct Max {
  using Element = T;
  using Total = decltype(as_total(T{}));
  __device__ static Total identity() { return lowest(Total{}); }
  __device__ static double join(double a, double b) { return larger(a, b); }
  __device__ static int64 join(int64 a, int64 b) { return a > b ? a : b; }
};

// A thread's number as a position in a tensor of shape (any, middle, inner).
struct Position {
  int64 outer, middle, column;
  __device__ Position(int64 at, int64 middles, int64 inner)
      : outer(at / inner / middles), middle(at / inner % middles), column(at % inner) {}
};

template <class T>
__global__ void put(int64 first, int64 end, Sizes n, const T* x, const int64* indices, T* out) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const Position own(at, n.k, n.inner);
  const int64 row = indices[own.outer % n.batch * n.k + own.middle];
  out[(own.outer * n.rows + row) * n.inner + own.column] = x[at];
}

// The copies have the shape (rows, slabs, parts, inner), so that neighbouring threads write
// neighbouring addresses when they meet the same row.
template <class Op>
__global__ void fill_copies(int64 first, int64 end, Sizes n,
                            const typename Op::Element* __restrict__ x,
                            const int64* __restrict__ indices,
                            typename Op::Total* __restrict__ copies, int64 parts) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const Position own(at, parts, n.inner);
  const int64 row_stride = n.slabs * parts * n.inner;
  for (int64 row = 0; row < n.rows; ++row) copies[row * row_stride + at] = Op::identity();
  x += own.outer * n.k * n.inner + own.column;
  indices += own.outer % n.batch * n.k;
  for (int64 j = own.middle; j < n.k; j += parts) {
    auto& total = copies[indices[j] * row_stride + at];
    total = Op::join(total, as_total(x[j * n.inner]));
  }
}

// This is plan.py's MOST_WARP_ROWS.
[[maybe_unused]] constexpr int MOST_WARP_ROWS = 512;

// The same for a long list of values, with one copy in shared memory for each warp. Threads that
// meet the same row take turns, in their order.
template <class Op>
__global__ void fill_warp_copies(int64 first, int64 end, Sizes n,
                                 const typename Op::Element* __restrict__ x,
                                 const int64* __restrict__ indices,
                                 typename Op::Total* __restrict__ copies, int64 parts) {
  __shared__ typename Op::Total tables[8][MOST_WARP_ROWS];
  if (first + thread_in_grid() >= end) return;
  const int64 at = (first + thread_in_grid()) / 32;
  const int thread = threadIdx.x % 32;
  auto* table = tables[threadIdx.x / 32];
  const Position own(at, parts, n.inner);
  for (int row = thread; row < n.rows; row += 32) table[row] = Op::identity();
  x += own.outer * n.k * n.inner + own.column;
  indices += own.outer % n.batch * n.k;
  for (int64 start = own.middle * 32; start < n.k; start += parts * 32) {
    const bool has_value = start + thread < n.k;
    const int row = has_value ? indices[start + thread] : -1;
    const auto value = has_value ? as_total(x[(start + thread) * n.inner]) : Op::identity();
    const unsigned alike = __match_any_sync(~0u, row);
    const int turn = has_value ? __popc(alike & (1u << thread) - 1) : -1;
    for (int now = 0; __any_sync(~0u, turn >= now); ++now) {
      __syncwarp();
      if (turn == now) table[row] = Op::join(table[row], value);
    }
  }
  __syncwarp();
  for (int row = thread; row < n.rows; row += 32) {
    copies[row * n.slabs * parts * n.inner + at] = table[row];
  }
}

// Joins the first `left` copies into the first `kept`, in place.
template <class Op>
__global__ void join_copies(int64 first, int64 end, Sizes n, typename Op::Total* copies,
                            int64 parts, int64 left, int64 kept) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const Position own(at, kept, n.inner);
  copies += own.outer * parts * n.inner + own.column;
  auto total = Op::identity();
  for (int64 part = own.middle; part < left; part += kept) {
    total = Op::join(total, copies[part * n.inner]);
  }
  copies[own.middle * n.inner] = total;
}

template <class Op>
__global__ void store_copies(int64 first, int64 end, Sizes n, const typename Op::Total* copies,
                             int64 parts, int64 left, typename Op::Element* out) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const Position own(at, n.rows, n.inner);
  copies += (own.middle * n.slabs + own.outer) * parts * n.inner + own.column;
  auto total = Op::identity();
  for (int64 part = 0; part < left; ++part) total = Op::join(total, copies[part * n.inner]);
  store(total, out[at]);
}

// Sets the flag unless each member's indices are in order already.
__global__ void find_descent(int64 first, int64 end, Sizes n, const int64* indices, int64* flag) {
  const int64 at = first + thread_in_grid();
  if (at < end && at > 0 && indices[at] < indices[at - 1] && at % n.k) *flag = 1;
}

// One member's indices in sorted order. Without an `order`, they are sorted as they are.
struct Sorted {
  const int64 *indices, *order;
  __device__ Sorted(Sizes n, int64 slab, const int64* indices, const int64* order)
      : indices(indices + slab % n.batch * n.k), order(order ? order + slab % n.batch * n.k : order) {}
  __device__ int64 source(int64 j) const { return order ? order[j] : j; }
  __device__ int64 row(int64 j) const { return indices[source(j)]; }
};

// A row's values are those from `begin` up to `end` in sorted order. Segments start out empty.
struct Segment { int64 begin, end; };

__global__ void mark_segments(int64 first, int64 end, Sizes n, const int64* indices,
                              const int64* order, Segment* segments) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const int64 member = at / n.k, j = at % n.k;
  const Sorted sorted(n, member, indices, order);
  const int64 row = sorted.row(j);
  Segment& segment = segments[member * n.rows + row];
  if (j == 0 || sorted.row(j - 1) != row) segment.begin = j;
  if (j == n.k - 1 || sorted.row(j + 1) != row) segment.end = j + 1;
}

// A chunk of level L is FAN^L sorted values that start at a multiple of that number, so level 0 is
// the values themselves. The tree has the levels from 1 up, each of shape (slabs, chunks, inner).
template <class Op> struct Tree {
  Sizes n;
  const typename Op::Element* x;
  Sorted sorted;
  typename Op::Total* totals;
  int64 slab, column;

  __device__ typename Op::Total& cell(int level, int64 chunk) const {
    int64 below = 0;
    for (int each = 1; each < level; ++each) below += n.k >> (FAN_BITS * each);
    const int64 chunks = n.k >> (FAN_BITS * level);
    return totals[(below * n.slabs + slab * chunks + chunk) * n.inner + column];
  }

  __device__ typename Op::Total read(int level, int64 chunk) const {
    if (level) return cell(level, chunk);
    return as_total(x[(slab * n.k + sorted.source(chunk)) * n.inner + column]);
  }

  // At each level, this takes the chunks at the segment's two ends that make up no larger chunk.
  __device__ typename Op::Total total_of(Segment left) const {
    auto total = Op::identity();
    for (int level = 0; left.begin < left.end; ++level) {
      while (left.begin < left.end && left.begin % FAN) {
        total = Op::join(total, read(level, left.begin++));
      }
      while (left.begin < left.end && left.end % FAN) {
        total = Op::join(total, read(level, --left.end));
      }
      left = {left.begin / FAN, left.end / FAN};
    }
    return total;
  }
};

// Only a chunk that lies within one segment is ever read, so the others are skipped.
template <class Op>
__global__ void join_chunks(int64 first, int64 end, Sizes n, const typename Op::Element* x,
                            const int64* indices, const int64* order, typename Op::Total* totals,
                            int64 level) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const int bits = FAN_BITS * int(level);
  const Position own(at, n.k >> bits, n.inner);
  const Sorted sorted(n, own.outer, indices, order);
  if (sorted.row(own.middle << bits) != sorted.row(((own.middle + 1) << bits) - 1)) return;
  const Tree<Op> tree{n, x, sorted, totals, own.outer, own.column};
  auto total = Op::identity();
  for (int64 i = 0; i < FAN; ++i) {
    total = Op::join(total, tree.read(int(level) - 1, own.middle * FAN + i));
  }
  tree.cell(int(level), own.middle) = total;
}

template <class Op>
__global__ void join_segments(int64 first, int64 end, Sizes n, const typename Op::Element* x,
                              const int64* indices, const int64* order, typename Op::Total* totals,
                              const Segment* segments, typename Op::Element* out) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const Position own(at, n.rows, n.inner);
  const Tree<Op> tree{n, x, Sorted(n, own.outer, indices, order), totals, own.outer, own.column};
  store(tree.total_of(segments[own.outer % n.batch * n.rows + own.middle]), out[at]);
}

// The same for a table of zeros that has more rows than there are values. The thread of each
// segment's first value finds the segment's end, with steps that double and then halve.
template <class Op>
__global__ void join_few_segments(int64 first, int64 end, Sizes n, const typename Op::Element* x,
                                  const int64* indices, const int64* order,
                                  typename Op::Total* totals, typename Op::Element* out) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const Position own(at, n.k, n.inner);
  const Sorted sorted(n, own.outer, indices, order);
  const int64 row = sorted.row(own.middle);
  if (own.middle && sorted.row(own.middle - 1) == row) return;
  int64 last = own.middle, step = 1;
  for (; last + step < n.k && sorted.row(last + step) == row; step *= 2) last += step;
  while (step /= 2) last += last + step < n.k && sorted.row(last + step) == row ? step : 0;
  const Tree<Op> tree{n, x, sorted, totals, own.outer, own.column};
  store(tree.total_of({own.middle, last + 1}), out[(own.outer * n.rows + row) * n.inner + own.column]);
}
