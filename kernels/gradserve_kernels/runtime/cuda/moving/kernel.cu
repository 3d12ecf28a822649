// Each thread copies one unit of 1, 2, 4, 8 or 16 bytes. A null source stands for zeros.
#include "grid.cuh"

template <class Unit>
__device__ void move_one(void* target, const void* source, int64 at) {
  static_cast<Unit*>(target)[at] = source ? static_cast<const Unit*>(source)[at] : Unit{};
}

__global__ void move(int64 first, int64 end, void* target, const void* source, int64 unit) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  switch (unit) {
    case 16: return move_one<int4>(target, source, at);
    case 8: return move_one<int2>(target, source, at);
    case 4: return move_one<int>(target, source, at);
    case 2: return move_one<short>(target, source, at);
    default: return move_one<char>(target, source, at);
  }
}
