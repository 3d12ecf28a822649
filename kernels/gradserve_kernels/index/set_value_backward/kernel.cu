// Computes the gradients of x[index] = value. The window is the part of x that the index selects.
// clear_window reads only what lies outside it, and copy_window or a sum from reduce/forward only
// what lies inside, so between them out_grad is read once.
//
// runtime/lanes.py defines the term run.
#include "grid.cuh"

// A slice is the elements first, first + step, ... last of an axis. Each method tests COUNT
// elements from `start` on, and sets a bit for each one that passes.
struct Slice {
  // `phase` added to an element on a step gives a multiple of the step.
  int64 first, last, phase;
  Divisor step;

  template <int COUNT> __device__ unsigned between_ends(int64 start) const {
    if constexpr (COUNT == 1) return first <= start & start <= last;
    const auto below = [&](int64 end) { return (1u << max(0ll, min(int64(COUNT), end - start))) - 1; };
    return below(last + 1) & ~below(first);
  }

  template <int COUNT> __device__ unsigned on_steps(int64 start) const {
    if (step.value == 1) return ~0u;
    const int64 distance = start + phase;
    unsigned mask = 0;
    int64 next = step.divide(distance + step.value - 1) * step.value - distance;
    for (; next < COUNT; next += step.value) mask |= 1 << int(next);
    return mask;
  }
};

struct Window {
  // This is the distance between a run's packets. It is a multiple of the step of the run axis's
  // slice, so that all of the packets fall on the steps alike.
  int64 spacing;
  Slice slices[MAX_AXES];  // Innermost first. Axis 0 counts elements, though the grid's may not.
};

template <class T, class R>
__global__ __launch_bounds__(256, 4) void clear_window(
    const T* __restrict__ out_grad, T* __restrict__ x_grad, const __grid_constant__ Grid grid,
    const __grid_constant__ Window window) {
  // A mask has a bit for each element of a packet that lies in the window.
  constexpr unsigned ALL = (1 << R::width) - 1;
  const auto between_ends = [&](int axis, int64 coordinate) {
    const Slice& slice = window.slices[axis];
    if (R::width == 1 || axis) return slice.between_ends<1>(coordinate) * ALL;
    return slice.between_ends<R::width>(coordinate * R::width);
  };
  unsigned common = ALL;
  int64 along_run = 0;
  const Place place = grid.locate(thread_in_grid(), [&](int axis, int64 coordinate) {
    const Slice& slice = window.slices[axis];
    if (R::width == 1 || axis) common &= (slice.on_steps<1>(coordinate) & 1) * ALL;
    else common &= slice.on_steps<R::width>(coordinate * R::width);
    if (axis == grid.run_axis) along_run = coordinate;
    else common &= between_ends(axis, coordinate);
  });

  unsigned masks[R::packets];
#pragma unroll
  for (int packet = 0; packet < R::packets; ++packet, along_run += window.spacing) {
    masks[packet] = common & between_ends(grid.run_axis, along_run);
  }
  T values[R::size] = {};
  R::each(out_grad + place.offset, grid.step, place.count, [&](int first, const T* from) {
    if (masks[first / R::width] != ALL) load_packet<R::width>(from, values + first);
  });
  R::each(x_grad + place.offset, grid.step, place.count, [&](int first, T* to) {
    if constexpr (R::width > 1) {
#pragma unroll
      for (int i = 0; i < R::width; ++i) {
        if (masks[first / R::width] >> i & 1) values[first + i] = T{};
      }
    }
    store_packet<R::width>(to, values + first);
  });
}

// Copies the window to value_grad, for a value that was not broadcast. `other` is the offset there.
template <class T, class R>
__global__ __launch_bounds__(256, 4) void copy_window(
    const T* __restrict__ window, T* __restrict__ value_grad, const __grid_constant__ Grid grid) {
  const Place place = grid.locate(thread_in_grid());
  T values[R::size];
  R::load(window + place.offset, grid.step, place.count, T{}, values);
  R::store(value_grad + place.other, grid.other_step, place.count, values);
}
