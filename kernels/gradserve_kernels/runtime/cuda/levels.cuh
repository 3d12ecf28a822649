// Partial results of a lane's parts are joined in levels, each a launch. launch.py plans them.
//
// runtime/lanes.py defines the terms lane and team.
#pragma once
#include "numeric.cuh"

// A team joins a group of consecutive rows of an array of (rows, lanes). `own` is a thread's index
// in that array, and `group` is its team's index in the next level's array of (groups, lanes).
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
