// Clusters draw their work from a counter, so one that another kernel keeps off the GPU holds none of it.
#pragma once

#include "gemm/tiles.cuh"

namespace distfp8::matmul {

// The first block's loader draws for both, through a ring in their shared memory. No reader is kDraws behind it:
// the stages see to that for all but `count_tiles`.
__device__ inline void announce(Shared& shared, uint32_t draw, int item) {
  for (uint32_t block = 0; block < kCluster; ++block) {
    cluster::send(block, shared_address(&shared.items[draw % kDraws]), item,
                  shared_address(&shared.drawn[draw % kDraws]));
  }
}

__device__ inline int await_item(Shared& shared, uint32_t draw) {
  mbarrier::wait(shared_address(&shared.drawn[draw % kDraws]), draw / kDraws % 2);
  return *static_cast<volatile int*>(&shared.items[draw % kDraws]);
}

// Each cluster that multiplies ends on one draw past the last item, and the last of those leaves the counter at 0.
template <class Job>
__device__ int draw_item(const Job& p, int items) {
  return atomicInc(&p.counters->items, items + p.clusters - 1);
}

// The order's size is only a bound where the device counts the items.
template <class Job>
__device__ int or_the_end(const Job& p, int item, int items) {
  return Job::kGrouped && item >= items ? p.order.size : item;
}

// Below 0 for the clusters that push, which are chosen as they arrive. Whatever is waited for is then running before
// whatever waits: the pushers of a gather come first, and those of a scatter after one cluster that multiplies.
__device__ inline int first_item(const Problem& p, int pushers) {
  if (pushers == 0) return draw_item(p, p.items());
  const uint32_t pusher = atomicInc(&p.counters->arrivals, gridDim.x / kCluster - 1) - p.counts;
  return pusher < pushers ? ~int(pusher) : draw_item(p, p.items());
}

// For one thread: calls `body` with each of this block's tiles, and the number of those before it.
template <class Job, class Body>
__device__ void for_each_tile(const Job& p, Shared& shared, Body body) {
  for (uint32_t draw = 0;; ++draw) {
    const int item = await_item(shared, draw);
    if (item >= p.order.size) return;
    body(p.tile_of(item, cluster::rank()), draw);
  }
}

}  // namespace distfp8::matmul
