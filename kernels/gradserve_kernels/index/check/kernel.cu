// Checks that each index is at least `least` and under `length`.
#include "grid.cuh"

template <class I>
__global__ void check_range(int64 first, int64 end, const I* indices, int64 least, int64 length,
                            int64* out, int64* fault) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const int64 index = indices[at];
  const bool is_bad = index < least || index >= length;
  if (is_bad) *fault = 1;
  out[at] = is_bad ? 0 : index < 0 ? index + length : index;
}

// This runs only after a fault. It finds how far from the end the first bad index is.
template <class I>
__global__ void find_fault(int64 first, int64 end, const I* indices, int64 least, int64 length,
                           int64 size, unsigned long long* from_end) {
  const int64 at = first + thread_in_grid();
  if (at < end && (indices[at] < least || indices[at] >= length)) {
    atomicMax(from_end, static_cast<unsigned long long>(size - at));
  }
}
