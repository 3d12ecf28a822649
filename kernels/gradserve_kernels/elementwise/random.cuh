// Philox4x32-10, and the numbers that are made of its bits. elementwise_random.py describes them.
#pragma once
#include "../../elementwise/elementary.cuh"

// Two numbers from 0 up to 1, with 53 random bits each.
struct Fractions { double first, second; };

__device__ inline uint64 whole_number(double a) { return fmin(fmax(a, 0.0), 0x1p53); }

__device__ inline double fraction_of(unsigned low, unsigned high) {
  return double(uint64(high) << 21 | low >> 11) * 0x1p-53;
}

struct RandomWords { unsigned a, b, c, d; };

__device__ inline RandomWords philox_words(double key_low, double key_high, double place,
                                           unsigned stream) {
  const uint64 counter = whole_number(place);
  unsigned low = whole_number(key_low), high = whole_number(key_high);
  unsigned a = counter, b = counter >> 32, c = stream, d = 0;
#pragma unroll
  for (int turn = 0; turn < 10; ++turn) {
    const uint64 first = uint64(a) * 0xD2511F53u, second = uint64(c) * 0xCD9E8D57u;
    a = unsigned(second >> 32) ^ b ^ low, b = second;
    c = unsigned(first >> 32) ^ d ^ high, d = first;
    low += 0x9E3779B9u, high += 0xBB67AE85u;
  }
  return {a, b, c, d};
}

__device__ inline Fractions philox(double key_low, double key_high, double place, unsigned stream) {
  const RandomWords bits = philox_words(key_low, key_high, place, stream);
  return {fraction_of(bits.a, bits.b), fraction_of(bits.c, bits.d)};
}

__device__ __noinline__ inline double random_uniform(double low, double high, double place) {
  return philox(low, high, place, 0).first;
}

__device__ __noinline__ inline double random_normal(double low, double high, double place) {
  const Fractions drawn = philox(low, high, place, 1);
  return sqrt(-2 * log(1 - drawn.first)) * sinpi(drawn.second - 0.5);
}
