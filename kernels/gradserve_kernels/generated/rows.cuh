// What the generated kernels are built on. __init__.py describes their arguments.
#pragma once
#include "../../elementwise/random.cuh"
#include "../../generated/steady.cuh"
#include "vectors.cuh"

template <int COUNT> struct Words { int64 words[COUNT]; };

template <class T, int WIDTH> struct alignas(WIDTH * sizeof(T)) Adjacent { T items[WIDTH]; };

// These unsigned types have the sizes that one instruction can move.
template <int BYTES> struct BitsOf;
template <> struct BitsOf<1> { using Type = unsigned char; };
template <> struct BitsOf<2> { using Type = unsigned short; };
template <> struct BitsOf<4> { using Type = unsigned; };
template <> struct BitsOf<8> { using Type = uint2; };
template <> struct BitsOf<16> { using Type = uint4; };

template <int WIDTH, class T> __device__ __forceinline__ Adjacent<T, WIDTH> load(const T* memory) {
  const auto bits = __ldg(reinterpret_cast<const typename BitsOf<WIDTH * sizeof(T)>::Type*>(memory));
  Adjacent<T, WIDTH> found;
  memcpy(&found, &bits, sizeof(found));
  return found;
}

template <int WIDTH, class T>
__device__ __forceinline__ void store(T* memory, Adjacent<T, WIDTH> values) {
  if constexpr (sizeof(values) == VECTOR_BYTES) store_vector(memory, values.items);
  else *reinterpret_cast<Adjacent<T, WIDTH>*>(memory) = values;
}

// Gives the value that the thread `source` has. The two halves of `slots` are used in turn, so one
// barrier is enough: a half is written again only after the next exchange's barrier.
template <int THREADS, class T>
__device__ __forceinline__ T exchange(T value, int source, int64* slots, int& half) {
  T* used = reinterpret_cast<T*>(slots + (half ^= THREADS));
  used[threadIdx.x] = value;
  __syncthreads();
  return used[source];
}

// Hides how an index was made. NVRTC 13.0 takes a[8 - 4 * i] never to be a[0], and then drops the
// store to a[0].
__device__ __forceinline__ int hidden(int index) {
  asm("" : "+r"(index));
  return index;
}

// Normal numbers in float32's own arithmetic. They are within a few ulps of random_normal's.
__device__ __forceinline__ float random_normal_float32(double low, double high, double place) {
  const RandomWords bits = philox_words(low, high, place, 1);
  const float rest = float(bits.a & ~0x7ffu) * 0x1p-64f;
  const float first = fmaf(float(bits.b), 0x1p-32f, rest);
  // Near 1, the subtraction must come before the rounding. Near 0, its error is added back.
  const bool is_high = bits.b >> 31;
  const float above = fmaf(float(~bits.b), 0x1p-32f, float((~bits.a >> 11) + 1) * 0x1p-53f);
  const float other = is_high ? above : 1 - first;
  const float lost = is_high ? 0 : ((1 - other) - first) * approximate_reciprocal(other);
  const float logarithm = logf(other) + lost;
  const int64 turn = int64(uint64(bits.d ^ 0x80000000u) << 32 | bits.c & ~0x7ffu);
  return steady_sqrt(-2 * logarithm) * sinpif(float(turn) * 0x1p-64f);
}

struct Sum {
  template <class W> __device__ static W identity() { return 0; }
  template <class W> __device__ static W then(W a, W b) { return a + b; }
};

struct Max {
  template <class W> __device__ static W identity() {
    if constexpr (IS_INTEGER<W>) return -0x7fffffffffffffffll - 1;
    else return -infinity<W>();
  }
  template <class W> __device__ static W then(W a, W b) { return maximum(a, b); }
};

struct Min {
  template <class W> __device__ static W identity() {
    if constexpr (IS_INTEGER<W>) return 0x7fffffffffffffffll;
    else return infinity<W>();
  }
  template <class W> __device__ static W then(W a, W b) { return minimum(a, b); }
};

constexpr int FINISH_THREADS = 256, FINISH_PLACES = 4;

// Combines the blocks' partial totals for FINISH_PLACES places of one output, from `first` on. The
// row after the blocks' own keeps the totals of the slices so far.
template <class Op, class W, class T>
__device__ void finish_places(W* partials, int64 blocks, int width, bool is_first_slice, int first,
                              int size, int64 divisor, T* out, int64* slots) {
  constexpr int PARTS = FINISH_THREADS / FINISH_PLACES, WARPS = FINISH_THREADS / 32;
  const int place = first + threadIdx.x % FINISH_PLACES;
  W total = Op::template identity<W>();
  if (place < size) {
#pragma unroll 8
    for (int block = threadIdx.x / FINISH_PLACES; block < blocks; block += PARTS) {
      total = Op::then(total, partials[int64(block) * width + place]);
    }
  }
  for (int bit = FINISH_PLACES; bit < 32; bit *= 2) {
    total = Op::then(total, __shfl_xor_sync(~0u, total, bit));
  }
  W* warps = reinterpret_cast<W*>(slots);
  warps[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= FINISH_PLACES || place >= size) return;
  for (int warp = 1; warp < WARPS; ++warp) total = Op::then(total, warps[32 * warp + threadIdx.x]);
  W& so_far = partials[blocks * width + place];
  so_far = total = is_first_slice ? total : Op::then(so_far, total);
  assign(out[place], divisor > 1 ? total / divisor : total);
}
