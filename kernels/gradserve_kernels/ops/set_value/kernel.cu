// The gradients of x[index] = value. clear_window reads only what lies outside the window and the
// others only what lies inside, so between them out_grad is read once.
#include "reduce.cuh"

// The elements first, first + step, ... first + span of an axis.
struct Slice {
  int64 first, span;
  Divisor step;

  __device__ bool holds(int64 coordinate) const {
    const unsigned long long past = coordinate - first;
    return past <= span && (step.value == 1 || step.divides(past));
  }
};

struct Window {
  int64 spacing;
  Slice slices[MAX_AXES];  // Innermost first. Axis 0 counts elements, though the grid's may not.
};

template <class T, class R>
__global__ __launch_bounds__(256, 4) void clear_window(
    const T* __restrict__ out_grad, T* __restrict__ x_grad, const __grid_constant__ Grid grid,
    const __grid_constant__ Window window) {
  constexpr unsigned ALL = (1 << R::width) - 1;
  // A bit for each element of a packet that lies in the window, as far as this axis goes.
  const auto inside = [&](int axis, int64 coordinate) {
    if (R::width == 1 || axis) return window.slices[axis].holds(coordinate) ? ALL : 0;
    unsigned mask = 0;
#pragma unroll
    for (int i = 0; i < R::width; ++i) mask |= window.slices[0].holds(coordinate * R::width + i) << i;
    return mask;
  };
  unsigned on_other_axes = ALL;
  int64 along_run = 0;
  const Place place = grid.locate(thread_in_grid(), [&](int axis, int64 coordinate) {
    if (axis == grid.run_axis) along_run = coordinate;
    else on_other_axes &= inside(axis, coordinate);
  });

  T values[R::size] = {};
  unsigned masks[R::packets];
  R::each(out_grad + place.offset, grid.step, place.count, [&](int i, const T* from) {
    unsigned& mask = masks[i / R::width];
    mask = on_other_axes;
    if (mask) mask &= inside(grid.run_axis, along_run + i / R::width * window.spacing);
    if (mask != ALL) load_packet<R::width>(from, values + i);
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

// For a value that was not broadcast. `other` is the offset in value_grad.
template <class T, class R>
__global__ __launch_bounds__(256, 4) void copy_window(
    const T* __restrict__ window, T* __restrict__ value_grad, const __grid_constant__ Grid grid) {
  const Place place = grid.locate(thread_in_grid());
  T values[R::size];
  R::load(window + place.offset, grid.step, place.count, T{}, values);
  R::store(value_grad + place.other, grid.other_step, place.count, values);
}

template <class T> struct WideSum {
  using Element = T;
  using Key = float;
  using Sum = Added<Wide<T>>;
  static constexpr bool KEYED = false;
  __device__ explicit WideSum(Options) {}
  __device__ T padding() const { return {}; }
  template <int SIZE> __device__ Sum sum(const T (&x)[SIZE], int, float) const {
    Sum total = {widen(x[0])};
#pragma unroll
    for (int i = 1; i < SIZE; ++i) total = total.then({widen(x[i])});
    return total;
  }
};

template <class Tile, class T = typename Tile::Element>
__global__ WHOLE_REDUCTION_BOUNDS(T) void sum_whole_lanes(
    const T* __restrict__ window, T* __restrict__ value_grad,
    const __grid_constant__ LaneGrids grids) {
  const Tile tile = Tile::own(grids, 0);
  typename Tile::Runs runs;
  tile.load(window, T{}, runs);
#pragma unroll
  for (int round = 0; round < Tile::rounds; ++round) {
    const auto total = team_reduce(WideSum<T>({}).sum(runs[round], 0, 0));
    if (tile.has_lane[round] && threadIdx.y == 0) narrow(total.value, value_grad[tile.slot[round]]);
  }
}

template <class T>
__global__ void narrow_sums(const Summary<WideSum<T>>* sums, T* value_grad, int64 lanes) {
  const int64 lane = thread_in_grid();
  if (lane < lanes) narrow(sums[lane].sum.value, value_grad[lane]);
}
