// Computes the gradient of cumprod, without division: x_grad[i] = before[i] * own[i].
//
// before[i] is the product of the x that precede i, and own[i] = out_grad[i] + x[i + 1] * own[i +
// 1]. An exclusive product takes out_grad[i + 1] there instead. A stretch of a lane adds a term,
// `after`, to the own[] of the element just before it. That term is affine in the next stretch's,
// and the slope is the stretch's product. So one scan yields both `before` and `after`.
//
// runtime/lanes.py defines the terms lane, team, run, tile and span.
#include "levels.cuh"
#include "product.cuh"
#include "scan_tile.cuh"

// A span scales `before` by `product`, and maps `after` to product * after + sum.
template <class W, class P = Product<W>> struct alignas(sizeof(W) < 8 ? 8 : 16) Span {
  P product;
  W sum;
  __device__ static Span identity() { return {P::identity(), W{}}; }
  __device__ W pass(W after) const { return multiply_add(product.rounded(), after, sum); }
  __device__ Span then(Span next) const { return {product.then(next.product), pass(next.sum)}; }
};

// A carry is what the rest of a lane contributes to a stretch of it. It is stored over a Span.
template <class W> struct Carry {
  W before, after;
  __device__ static Carry none() { return {one<W>(), W{}}; }
  __device__ static Carry from(Span<W> stored) { return {stored.product.value, stored.sum}; }
  __device__ Span<W> stored() const { return {Product<W>::of(before), after}; }
  template <class S> __device__ Carry within(Scanned<S> rest) const {
    return {before * rest.before.product.rounded(), rest.after.pass(after)};
  }
};

// A piece is a thread's elements of one tile. The gradient overwrites out_grad in `grad`.
//
// Wide values take twice the registers or more, so only a part of a run is wide at any time.
template <class Tile, class P = Product<Wide<typename Tile::Element>>> struct Piece {
  using T = typename Tile::Element;
  using W = Wide<T>;
  static constexpr int RUN = Tile::run, PART = sizeof(W) > 8 ? 2 : 4, PARTS = (RUN - 1) / PART + 1;

  typename Tile::Runs x, grad;
  W before_part[PARTS];

  __device__ Piece(const Tile& tile, const T* all_x, const T* out_grad) {
    tile.load(all_x, one<T>(), x, out_grad, T{}, grad);
  }

  // Returns the span of one round's run. Call it once for each round, before differentiate().
  __device__ Span<W, P> summarise(int round, bool exclusive) {
    T(&g)[RUN] = grad[round];
    T shifted_out{};
    if (exclusive) {
      shifted_out = g[0];
#pragma unroll
      for (int i = 0; i < RUN; ++i) g[i] = i + 1 < RUN ? g[i + 1] : T{};
    }
    W own = widen(g[RUN - 1]);
    P parts[PARTS];
#pragma unroll
    for (int i = RUN - 1; i >= 0; --i) {
      const W factor = conjugate(widen(x[round][i]));
      const bool part_end = i == RUN - 1 || i % PART == PART - 1;
      parts[i / PART] = part_end ? P::of(factor) : parts[i / PART].times(factor);
      own = multiply_add(factor, own, widen(i ? g[i - 1] : shifted_out));
    }
    P product = parts[0];
#pragma unroll
    for (int part = 1; part < PARTS; ++part) {
      before_part[part] = product.value;
      product = product.then(parts[part]);
    }
    return {product, own};
  }

  __device__ void differentiate(int round, Carry<W> carry) {
    forget(x[round]);
    forget(grad[round]);
    W own = carry.after, next_factor;
#pragma unroll
    for (int part = PARTS - 1; part >= 0; --part) {
      const int first = part * PART, size = RUN - first < PART ? RUN - first : PART;
      W factors[PART], before[PART];
      before[0] = part ? carry.before * before_part[part] : carry.before;
#pragma unroll
      for (int i = 0; i < size; ++i) {
        factors[i] = conjugate(widen(x[round][first + i]));
        if (i) before[i] = before[i - 1] * factors[i - 1];
      }
#pragma unroll
      for (int i = size - 1; i >= 0; --i) {
        T& slot = grad[round][first + i];
        own = first + i == RUN - 1 ? own + widen(slot) : multiply_add(next_factor, own, widen(slot));
        next_factor = factors[i];
        narrow(before[i] * own, slot);
      }
    }
  }
};

// Handles whole lanes, which fit one tile, so each element is read once.
template <class Tile, class T = typename Tile::Element>
__global__ WHOLE_LANE_BOUNDS(T) void whole_lanes(
    const T* __restrict__ x, const T* __restrict__ out_grad, T* __restrict__ x_grad, Lanes lanes,
    int64 exclusive) {
  const Tile tile = Tile::own(lanes, 0);
  Piece<Tile> piece(tile, x, out_grad);
#pragma unroll
  for (int round = 0; round < Tile::rounds; ++round) {
    const auto rest = team_scan(piece.summarise(round, exclusive));
    piece.differentiate(round, {rest.before.product.rounded(), rest.after.sum});
  }
  tile.store(x_grad, piece.grad);
}

// Handles longer lanes, when they are few tiles long or there are enough to fill the GPU. A block
// walks up its lanes for the products, then back down for the gradient, so only x is read twice.
template <class Tile, class T = typename Tile::Element, class W = Wide<T>>
__global__ WALK_BOUNDS(T) void walk_lanes(
    const T* __restrict__ x, const T* __restrict__ out_grad, T* __restrict__ x_grad, Lanes lanes,
    int64 exclusive, W* products) {
  Carry<W> carry = Carry<W>::none();
  for (int64 index = 0; index + 1 < lanes.tiles; ++index) {
    const Tile tile = Tile::own(lanes, index);
    typename Tile::Runs factors;
    tile.load(x, one<T>(), factors);
    Product<W> product = Product<W>::identity();
#pragma unroll
    for (int i = 0; i < Tile::run; ++i) product = product.times(conjugate(widen(factors[0][i])));
    carry.before = carry.before * team_reduce(product).rounded();
    if (tile.has_lane[0] && threadIdx.y == 0) products[tile.slot[0]] = carry.before;
  }
  __syncthreads();
  for (int64 index = lanes.tiles - 1; index >= 0; --index) {
    const Tile tile = Tile::own(lanes, index);
    carry.before = index && tile.has_lane[0] ? products[tile.slot[0] - lanes.count] : one<W>();
    Piece<Tile> piece(tile, x, out_grad);
    const Span<W> mine = piece.summarise(0, exclusive);
    const auto rest = team_scan(mine);
    const Carry<W> my_carry = carry.within(rest);
    carry.after = rest.before.pass(mine.pass(my_carry.after));
    piece.differentiate(0, my_carry);
    tile.store(x_grad, piece.grad);
  }
}

// A few huge lanes are spread over the GPU, one block per tile. summarise_tiles writes each tile's
// Span, join_spans and spans_to_carries turn those into Carries, and finish_tiles applies them.
template <class Tile, class T = typename Tile::Element, class W = Wide<T>>
__global__ __launch_bounds__(sizeof(T) == 2 ? 512 : 256, sizeof(T) == 2 ? 2 : sizeof(W) > 8 ? 3 : 4)
void summarise_tiles(
    const T* __restrict__ x, const T* __restrict__ out_grad, Lanes lanes, int64 exclusive,
    Span<W>* spans) {
  const Tile tile = Tile::spread(lanes, blockIdx.x);
  const Span<W> span = team_reduce(Piece<Tile>(tile, x, out_grad).summarise(0, exclusive));
  if (tile.has_lane[0] && threadIdx.y == 0) spans[tile.slot[0]] = span;
}

template <class Tile, class T = typename Tile::Element, class W = Wide<T>>
__global__ SPREAD_BOUNDS(T) void finish_tiles(
    const T* __restrict__ x, const T* __restrict__ out_grad, T* __restrict__ x_grad, Lanes lanes,
    int64 exclusive, const Span<W>* __restrict__ carries) {
  // The last tile goes first, since what summarise_tiles read last is still in the cache.
  const Tile tile = Tile::spread(lanes, gridDim.x - 1 - blockIdx.x);
  const auto carry = tile.has_lane[0] ? Carry<W>::from(carries[tile.slot[0]]) : Carry<W>::none();
  // A plain product is enough here: one tile's rounding errors are small beside those of so long a
  // lane, and no other tile inherits them.
  Piece<Tile, PlainProduct<W>> piece(tile, x, out_grad);
  piece.differentiate(0, carry.within(team_scan(piece.summarise(0, exclusive))));
  tile.store(x_grad, piece.grad);
}

template <class T, class W = Wide<T>>
__global__ void join_spans(const Span<W>* spans, int64 rows, int64 lanes, Span<W>* groups) {
  const LevelSlot slot(rows, lanes);
  const Span<W> total = team_reduce(slot.exists ? spans[slot.own] : Span<W>::identity());
  if (slot.exists && threadIdx.y == 0) groups[slot.group] = total;
}

// Turns Spans into Carries in place. `groups` holds each group's Carry, and is null when there is
// only one group.
template <class T, class W = Wide<T>>
__global__ void spans_to_carries(Span<W>* spans, int64 rows, int64 lanes, const Span<W>* groups) {
  const LevelSlot slot(rows, lanes);
  const auto rest = team_scan(slot.exists ? spans[slot.own] : Span<W>::identity());
  if (!slot.exists) return;
  const auto carry = groups ? Carry<W>::from(groups[slot.group]) : Carry<W>::none();
  spans[slot.own] = carry.within(rest).stored();
}
