// Correlates rows. A thread has one piece of one sum. __init__.py and plan.py explain the structs.
#include "grid.cuh"

struct Correlation { int64 rows, x_length, y_length, offset, length; };
struct Part { int64 first, last, piece_length, start, stop; };

// Integers are added and multiplied as unsigned, since they must wrap.
template <class T> struct Arithmetic { using Type = T; };
template <> struct Arithmetic<int64> { using Type = unsigned long long; };

// `sums` has the shape (pieces, rows, length).
template <class T>
__global__ void add_terms(const T* x, const T* y, T* sums, Correlation shape, Part part) {
  using Number = typename Arithmetic<T>::Type;
  const int64 at = part.first + thread_in_grid();
  if (at >= part.last) return;
  const int64 shift = at % shape.length + shape.offset, row = at / shape.length % shape.rows;
  const int64 piece = at / shape.length / shape.rows * part.piece_length;
  int64 begin = piece + part.start, end = piece + part.stop;
  if (begin < -shift) begin = -shift;
  if (end > shape.y_length) end = shape.y_length;
  if (end > shape.x_length - shift) end = shape.x_length - shift;
  Number sum = part.start ? Number(sums[at]) : Number{};
  for (int64 j = begin; j < end; j++) {
    sum = sum + Number(x[row * shape.x_length + j + shift]) * Number(y[row * shape.y_length + j]);
  }
  sums[at] = T(sum);
}

template <class T> __global__ void add_pieces(const T* sums, T* out, int64 size, int64 pieces) {
  using Number = typename Arithmetic<T>::Type;
  const int64 at = thread_in_grid();
  if (at >= size) return;
  Number sum{};
  for (int64 piece = 0; piece < pieces; piece++) sum = sum + Number(sums[piece * size + at]);
  out[at] = T(sum);
}
