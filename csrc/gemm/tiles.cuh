// The GEMM's tile sizes, its shared memory, and the order of its work.
#pragma once

#include "common/flags.cuh"
#include "common/tma.cuh"
#include "gemm/counters.h"

namespace distfp8::matmul {

// A block computes 128 x 256, or 128 x 128 where a tile is narrow. The two blocks of a cluster take adjacent rows,
// and each fetches half of b for both.
constexpr int kBlockRows = 128, kHalf = 128, kDepth = 128, kCluster = 2;
constexpr int kTileRows = kCluster * kBlockRows, kTileColumns = 2 * kHalf;
constexpr int kMathWarps = 8, kWarpRows = 16, kGroupRows = 64, kThreads = 32 * kMathWarps + 128;
constexpr int kStages = 4, kDraws = 2 * kStages;
constexpr int kBoxBytes = kWarpRows * 128;  // a warp's output leaves in boxes of 16 rows of 128 bytes

// How the sums are kept: in the tensor cores, or in FP32 with each stage's product added as it is, under a scale for
// each row and each half of the columns, or under one for each row and each column.
enum class Sums { fast, promoted, scaled_halves, scaled_columns };

constexpr bool has_blocks(Sums mode) { return mode == Sums::scaled_halves || mode == Sums::scaled_columns; }

// Spare warps that copy scales. Under column scales each has too few registers for all the addresses.
constexpr int copiers_of(Sums mode) { return mode == Sums::scaled_columns ? 2 : has_blocks(mode); }

// After a tile's operands, its addend passes through the stages too, in two boxes of 128 bytes by each group's rows.
struct Stage {
  uint8_t a[kBlockRows * kDepth], b[2][kHalf * kDepth];
};

constexpr int kAddendBoxBytes = kBlockRows * 128, kAddendBoxesPerStage = 2;
static_assert(kAddendBoxesPerStage * kAddendBoxBytes <= sizeof(Stage));

// The second half of a tile that is cut in two may lie wholly past the last column.
struct alignas(16) Tile {
  int row, column, part, wide;
};

struct Shared {
  Stage stages[kStages];
  uint8_t boxes[kMathWarps][kBoxBytes];
  union {
    uint8_t second_boxes[kMathWarps][kBoxBytes];
    float column_scales[kStages][kTileColumns];  // there is no room for both
  };
  float row_scales[kStages][kBlockRows], half_scales[kStages][2];
  Tile tiles[kStages];  // that starts in the stage: working it out would keep the tensor cores waiting
  uint64_t full[kStages], empty[kStages], drawn[kDraws];
  int items[kDraws];            // places in the `Order`: see draws.cuh
  uint32_t arrived[kMaxRanks];  // 1 once the chunk is there, or will never be
  uint32_t stored[kMathWarps];  // tiles of each warp's that have reached global memory
  uint32_t counting;            // tiles that `count_tiles` has begun
  uint32_t failed;              // a chunk never came
  int extents[kStages];         // of a grouped product's `tiles`
};
static_assert(sizeof(Shared) <= 227 * 1024);

// For rare paths in the inner loops, which would otherwise keep registers for all that they derive from threadIdx.
__device__ inline uint32_t thread_afresh() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// The math warps' side of the ring of stages.
class Ring {
 public:
  __device__ explicit Ring(Shared& shared) : base(warp_uniform(shared_address(&shared))) {}

  __device__ uint32_t stage() const { return at_.stage(); }
  __device__ void advance() { at_.advance(); }
  __device__ void await() const { mbarrier::wait(base + offsetof(Shared, full) + 8 * stage(), at_.parity()); }

  // Both blocks' loaders write to a stage, so both are told.
  __device__ void free(uint32_t stage) const {
    mbarrier::arrive_at_pair(base + offsetof(Shared, empty) + 8 * stage);
  }

  const uint32_t base;  // of Shared

 private:
  Cursor<kStages> at_;
};

struct Corner {
  int row, column;
};

// Where in a tile a warpgroup's first or second product of kGroupRows x kHalf lies. The two lie side by side, except
// under column scales: reading those competes with the tensor cores for shared memory, so both use the same ones.
template <Sums Mode>
__device__ Corner corner_of(int group, int half, bool wide) {
  if (Mode == Sums::scaled_columns) return {(group ^ half) * kGroupRows, wide ? group * kHalf : 0};
  return {group * kGroupRows, half * kHalf};
}

// Tiles go down a band of a few rows of tiles, then across, so that those in flight share operands in L2. Bands
// start at `first_row` and wrap round. Each part of the columns is finished before the next.
// Tiles from `whole` on are cut in two, to fill a last wave.
struct Order {
  int rows, columns, parts;  // a part's size in tiles, and their number
  int band, first_row, whole;
  int pitch;  // from one tile's first column to the next one's
  int size = 2 * rows * columns * parts - whole;

  __host__ __device__ Tile operator[](int item) const {
    const int tile = item < whole ? item : whole + (item - whole) / 2;
    const int part = tile / (rows * columns), index = tile - part * rows * columns;
    const int top = index / (band * columns) * band, within = index - top * columns;
    const int height = rows - top < band ? rows - top : band;
    const int half = item < whole ? 0 : (item - whole) % 2;
    return {(first_row + top + within % height) % rows * kTileRows,
            (part * columns + within / height) * pitch + half * kHalf, part, item < whole};
  }
};

// A whole tensor's one scale has strides of 0.
struct Scales {
  const float* data;
  int64_t step_stride;
  uint32_t block_stride;
  int shift;  // from a row to its block

  __device__ uint32_t offset(int row, int rows) const { return (min(row, rows - 1) >> shift) * block_stride; }
};

// Of a box in a tensor map, but for its column.
struct Place {
  int row, layer;
};

// A product, and the schedule of a plain one. gemm/grouped.cuh has another.
struct Problem {
  static constexpr bool kGrouped = false;
  using Piece = Tile;  // all that is known of a tile

  CUtensorMap a, b, out, addend;
  int m, n, steps;  // steps of kDepth along K
  Order order;
  Counters* counters;
  int clusters;  // that draw
  Scales a_scales, b_scales;
  const void* bias;
  Type out_type;
  bool pairs_halves;  // a tile takes 128 columns from each half of the product, and is never narrow
  int addend_boxes;   // in half of a tile; 0 without an addend
  int addend_pairs;   // 1 if its boxes come from two layers in turn, and otherwise 0
  Flags flags;
  bool waits, counts, early;
  int rows_per_chunk, local_chunk;

  __device__ int half_pitch() const { return pairs_halves ? n / 2 : kHalf; }

  __device__ int addend_boxes_of(const Tile& tile) const { return tile.wide ? 2 * addend_boxes : addend_boxes; }

  __device__ int epilogue_stages(const Tile& tile) const { return addend_boxes_of(tile) / kAddendBoxesPerStage; }

  __device__ int column_in_part(const Tile& tile) const {
    return tile.column - tile.part * order.columns * kTileColumns;
  }

  __device__ int items() const { return order.size; }

  // That block's share of the cluster's tile.
  __device__ Tile tile_of(int item, int block) const {
    Tile tile = order[item];
    tile.row += block * kBlockRows, tile.wide &= tile.column + kHalf < n;
    return tile;
  }

  __device__ int steps_of(const Tile&) const { return steps; }
  __device__ int rows_of(const Tile&) const { return m; }
  __device__ int64_t first_bias(const Tile&) const { return 0; }
  __device__ const float* a_scales_of(const Tile&) const { return a_scales.data; }
  __device__ const float* b_scales_of(const Tile&) const { return b_scales.data; }

  // Of the box of `out` that starts at this row.
  __device__ Place place_of(const Tile& tile, int row) const { return {row, tile.part}; }

  __device__ void load(Stage& stage, const Tile& tile, int step, uint32_t block, uint32_t full) const {
    tma::load(shared_address(stage.a), a, step * kDepth, tile.row, full);
    if (tile.wide || block == 0) {
      tma::multicast(shared_address(stage.b[block]), b, step * kDepth, tile.column + block * half_pitch(), full, 3);
    }
  }
};

}  // namespace distfp8::matmul
