// The GEMM's tile sizes, its shared memory, and the order of its work.
#pragma once

#include "common/flags.cuh"
#include "common/tma.cuh"

namespace distfp8::matmul {

// A block computes 128 x 256, or 128 x 128 where a tile is narrow. The two blocks of a cluster take adjacent rows,
// and each fetches half of b for both.
constexpr int kBlockRows = 128, kHalf = 128, kDepth = 128, kCluster = 2;
constexpr int kTileRows = kCluster * kBlockRows, kTileColumns = 2 * kHalf;
constexpr int kMathWarps = 8, kWarpRows = 16, kThreads = 32 * kMathWarps + 128;
constexpr int kStages = 4;
constexpr int kBoxes = 2;  // of output that each warp can have in flight, each 16 rows of 128 bytes
constexpr int kBoxBytes = kWarpRows * 128;

struct Stage {
  uint8_t a[kBlockRows * kDepth], b[2][kHalf * kDepth];
};

struct Shared {
  Stage stages[kStages];
  uint8_t boxes[kMathWarps][kBoxes][kBoxBytes];
  uint64_t full[kStages], empty[kStages];
  uint32_t arrived[kMaxRanks];  // 1 once the chunk is there, or will never be
  uint32_t stored[kMathWarps];  // tiles of each warp's that have reached global memory
  uint32_t failed;              // a chunk never came
};
static_assert(sizeof(Shared) <= 227 * 1024);

struct Tile {
  int row, column, part;
  bool wide;
};

// Tiles go down a band of a few rows of tiles, then across, so that those in flight share operands in L2. Bands
// start at `first_row` and wrap round. Each part of the columns is finished before the next.
// Tiles from `whole` on are cut in two, to fill a last wave.
struct Order {
  int rows, columns, parts;  // a part's size in tiles, and their number
  int band, first_row, whole;

  __host__ __device__ int size() const { return 2 * rows * columns * parts - whole; }

  __host__ __device__ Tile operator[](int item) const {
    const int tile = item < whole ? item : whole + (item - whole) / 2;
    const int part = tile / (rows * columns), index = tile - part * rows * columns;
    const int top = index / (band * columns) * band, within = index - top * columns;
    const int height = rows - top < band ? rows - top : band;
    const int half = item < whole ? 0 : (item - whole) % 2;
    return {(first_row + top + within % height) % rows * kTileRows,
            (part * columns + within / height) * kTileColumns + half * kHalf, part, item < whole};
  }
};

enum class Sums { fast, promoted, block_scaled };

struct Problem {
  CUtensorMap a, b, out;
  int m, n, steps;  // steps of kDepth along K
  Order order;
  const float *a_scale, *b_scale;
  int a_block_rows, b_block_rows;
  const void* bias;
  Type out_type;
  bool accumulate;
  Flags flags;
  bool waits, counts;
  int rows_per_chunk, local_chunk;

  // Calls `body` with each of this block's tiles.
  template <class Body>
  __device__ void for_each_tile(Body body) const {
    for (int item = blockIdx.x / kCluster; item < order.size(); item += gridDim.x / kCluster) {
      Tile tile = order[item];
      tile.row += cluster::rank() * kBlockRows, tile.wide &= tile.column + kHalf < n;
      if (tile.column < n) body(tile);
    }
  }
};

}  // namespace distfp8::matmul
