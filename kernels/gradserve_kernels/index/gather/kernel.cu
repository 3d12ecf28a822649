// Picks `k` rows from each slab of x. Slab s takes its indices from row s % batch of `indices`.
#include "grid.cuh"

struct Picks {
  int64 rows;
  Divisor inner, k, batch;
};

template <class T>
__global__ void gather(int64 first, int64 end, const T* __restrict__ x,
                       const int64* __restrict__ indices, T* __restrict__ out, Picks picks) {
  const int64 at = first + thread_in_grid();
  if (at >= end) return;
  const int64 pick = picks.inner.divide(at), column = at - pick * picks.inner.value;
  const int64 slab = picks.k.divide(pick), outer = picks.batch.divide(slab);
  const int64 row = indices[pick - outer * picks.batch.value * picks.k.value];
  out[at] = x[(slab * picks.rows + row) * picks.inner.value + column];
}
