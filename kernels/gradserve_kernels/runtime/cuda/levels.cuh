// Partial results of a lane's parts are joined in levels, each a launch. launch.py plans them.
#pragma once
#include "numeric.cuh"

// A thread's place in an array of (rows, lanes), in which a team takes a group of consecutive rows,
// and its team's place in the next level's array of (groups, lanes).
struct LevelSlot {
  int64 own, group;
  bool exists;

  __device__ LevelSlot(int64 rows, int64 lanes) {
    const unsigned strips = (lanes + blockDim.x - 1) / blockDim.x;
    const int64 index = blockIdx.x / strips;
    const int64 lane = blockIdx.x % strips * int64(blockDim.x) + threadIdx.x;
    const int64 row = index * blockDim.y + threadIdx.y;
    own = row * lanes + lane;
    group = index * lanes + lane;
    exists = lane < lanes && row < rows;
  }
};
