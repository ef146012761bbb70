#pragma once

#include "common/launch.cuh"

namespace distfp8::matmul {

// Each launch finds them at 0, and leaves them so.
struct Counters {
  uint32_t items, arrivals;
};

// A stream's launches take two sets in turn, since each may begin to draw while the one before it drains. What a
// stream captures has its own, as the graph may be replayed beside it.
struct CounterPair {
  Counters* sets = nullptr;
  int turn = 0;
};

// Loads the current device's counters. That may wait for the GPU, which a launch must not.
Counters* all_counters(int device);
CounterPair& counters_of(const OnStream& on);

}  // namespace distfp8::matmul
