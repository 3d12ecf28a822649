// Maps numbers to unsigned keys in the order of NumPy's sort: the two zeros are equal, and every
// NaN comes last. Keys are made from bits, since a float comparison would flush subnormals to zero.
#pragma once
#include "numeric.cuh"

using uint64 = unsigned long long;

template <class Bits> __device__ Bits float_key(Bits bits, Bits infinity_bits) {
  const Bits sign = Bits(1) << (8 * sizeof(Bits) - 1), magnitude = bits & ~sign;
  if (magnitude > infinity_bits) return ~Bits(0);
  return bits & sign ? sign - magnitude : sign + magnitude;
}

__device__ inline unsigned key_of(float32 x) { return float_key(__float_as_uint(x), 0x7f800000u); }
__device__ inline uint64 key_of(float64 x) {
  return float_key(uint64(__double_as_longlong(x)), 0x7ffull << 52);
}
__device__ inline uint64 key_of(int64 x) { return uint64(x) ^ (1ull << 63); }

template <class T> using Key = decltype(key_of(T{}));
