// A spare warp stands between the block and a lease's flags, so that neither the loader nor the math warps ever
// stall on a round trip to global memory. It talks to them through words in shared memory.
#pragma once

#include "gemm/draws.cuh"

namespace distfp8::matmul {

// Takes the chunks in the order in which they are sent.
__device__ inline void watch_flags(const Problem& p, Shared& shared) {
  const int chunks = p.m / p.rows_per_chunk;
  for (int i = 1; i < chunks; ++i) {
    const int chunk = (p.local_chunk + i) % chunks;
    if (!p.flags.await_message(chunk)) shared.failed = 1;  // reaches the math warps by way of the stage's barrier
    publish(&shared.arrived[chunk], 1);
  }
}

// For the loader: waits for those of the block's chunks that `seen` does not hold yet.
__device__ inline void await_rows(const Problem& p, Shared& shared, int row, uint32_t& seen) {
  if (row >= p.m) return;
  for (int chunk = row / p.rows_per_chunk; chunk <= (min(row + kBlockRows, p.m) - 1) / p.rows_per_chunk; ++chunk) {
    if (seen >> chunk & 1) continue;
    seen |= 1u << chunk;
    await_published(&shared.arrived[chunk], 1);
    tma::fence_global();  // orders the acquire before TMA's reads
  }
}

// For the loader, before a tile. With that, a draw that is kDraws later finds the ring's place read.
__device__ inline void await_counting(Shared& shared, uint32_t before) {
  if (before > 2) await_published(&shared.counting, before - 2);
}

__device__ inline void count_tiles(const Problem& p, Shared& shared) {
  for_each_tile(p, shared, [&](const Tile& tile, uint32_t before) {
    publish(&shared.counting, before + 1);
    for (const uint32_t& stored : shared.stored) await_published(&stored, before + 1);
    const int end = min(tile.row + kBlockRows, p.m), columns = min(p.n - tile.column, tile.wide ? kTileColumns : kHalf);
    for (int row = tile.row; row < end && columns > 0;) {
      const int chunk = row / p.rows_per_chunk, stop = min(end, (chunk + 1) * p.rows_per_chunk);
      p.flags.add_produced(tile.part, chunk, (stop - row) * columns);
      row = stop;
    }
  });
}

}  // namespace distfp8::matmul
