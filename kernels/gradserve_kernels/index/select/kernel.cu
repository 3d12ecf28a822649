// Finds the k best elements of each row. An element's rank is its key and then its position, and
// the lowest ranks are the best, so no two elements tie.
//
// For a few, each thread keeps the best k of its share in registers, and further rounds do the same
// to what was kept. For more, radix selection finds the k-th rank one byte at a time by counting,
// and a last pass collects the ranks up to it. Only integers are added atomically.
#include "grid.cuh"
#include "order.cuh"

[[maybe_unused]] constexpr int64 NOWHERE = 0x7fffffffffffffffll;
[[maybe_unused]] constexpr int TILE = 8192, DIGITS = 256;

struct Wanted { int64 length, k, largest; };

template <class K> struct Rank {
  K key;
  int64 position;
  __device__ bool operator<(Rank other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

template <class T> __device__ Rank<Key<T>> rank_of(const T* row, int64 position, Wanted wanted) {
  const Key<T> key = key_of(row[position]);
  return {wanted.largest ? Key<T>(~key) : key, position};
}

// Each row has `count` candidates, which `parts` threads share. A thread that finds fewer than k
// fills up with NOWHERE.
template <class T, int CAPACITY>
__global__ void keep_best(int64 first, int64 end, const T* __restrict__ x, Wanted wanted,
                          const int64* __restrict__ candidates, int64 count, int64 parts,
                          int64* __restrict__ kept) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const int64 row = at / parts;
  Rank<Key<T>> best[CAPACITY];
#pragma unroll
  for (int i = 0; i < CAPACITY; ++i) best[i] = {Key<T>(~Key<T>(0)), NOWHERE};
  for (int64 j = at % parts; j < count; j += parts) {
    const int64 position = candidates ? candidates[row * count + j] : j;
    if (position == NOWHERE) continue;
    auto rank = rank_of(x + row * wanted.length, position, wanted);
    if (!(rank < best[CAPACITY - 1])) continue;
#pragma unroll
    for (int i = 0; i < CAPACITY; ++i) {
      if (rank < best[i]) {
        const auto displaced = best[i];
        best[i] = rank;
        rank = displaced;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < CAPACITY; ++i) {
    if (i < wanted.k) kept[at * wanted.k + i] = best[i].position;
  }
}

// One row's radix selection, which starts as all zeros. `key` and `position` have the digits of the
// k-th rank that are known so far, and `below` counts the ranks with lower ones.
struct Search {
  uint64 counts[DIGITS];
  uint64 key, position, below, is_done, collected;
};
static_assert(sizeof(Search) == 8 * (DIGITS + 5));

// Digits 0 to 7 are the position's bytes, and those from 8 up are the key's.
template <class T>
__global__ void count_digits(int64 first, int64 end, const T* __restrict__ x, Wanted wanted,
                             Search* searches, int64 digit) {
  __shared__ unsigned counts[DIGITS];
  const int64 block = first / blockDim.x + blockIdx.x, tiles = (wanted.length + TILE - 1) / TILE;
  const int64 row = block / tiles, start = block % tiles * TILE;
  Search& search = searches[row];
  if (search.is_done) return;
  for (int i = threadIdx.x; i < DIGITS; i += blockDim.x) counts[i] = 0;
  __syncthreads();

  const bool is_of_key = digit >= 8;
  const int shift = 8 * int(digit % 8);
  const uint64 known_key = search.key, known = is_of_key ? known_key : search.position;
  for (int64 j = start + threadIdx.x; j < start + TILE && j < wanted.length; j += blockDim.x) {
    const uint64 key = rank_of(x + row * wanted.length, j, wanted).key;
    // This is under DIGITS just if all higher digits match, since the known value's own is still 0.
    const uint64 own = ((is_of_key ? key : uint64(j)) ^ known) >> shift;
    if (own < DIGITS && (is_of_key || key == known_key)) atomicAdd(&counts[own], 1u);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < DIGITS; i += blockDim.x) {
    if (counts[i]) atomicAdd(&search.counts[i], uint64(counts[i]));
  }
}

template <class T>
__global__ void choose_digit(int64 first, int64 end, Wanted wanted, Search* searches, int64 digit) {
  const int64 row = first + thread_in_grid();
  if (row >= end || searches[row].is_done) return;
  Search& search = searches[row];
  uint64 chosen = 0, below = search.below;
  while (below + search.counts[chosen] < uint64(wanted.k)) below += search.counts[chosen++];
  const int shift = 8 * int(digit % 8);
  uint64 digits = chosen << shift;
  // If every rank with these digits is wanted, the lower digits may as well be the highest.
  if (below + search.counts[chosen] == uint64(wanted.k)) {
    search.is_done = 1;
    digits |= (1ull << shift) - 1;
    if (digit >= 8) search.position = NOWHERE;
  }
  if (digit >= 8) search.key |= digits;
  else search.position |= digits;
  search.below = below;
  for (int i = 0; i < DIGITS; ++i) search.counts[i] = 0;
}

template <class T>
__global__ void collect(int64 first, int64 end, const T* __restrict__ x, Wanted wanted,
                        Search* searches, int64* __restrict__ out) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const int64 row = at / wanted.length, position = at % wanted.length;
  Search& search = searches[row];
  const Rank<Key<T>> last{Key<T>(search.key), int64(search.position)};
  if (!(last < rank_of(x + row * wanted.length, position, wanted))) {
    out[row * wanted.k + int64(atomicAdd(&search.collected, 1ull))] = position;
  }
}
