#include <cub/block/block_scan.cuh>

#include "common/grid.cuh"
#include "groups/table.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 256;

struct Add {
  __device__ int4 operator()(int4 a, int4 b) const { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
};

// Counts are clipped to the matrix, so that none can lead a kernel outside it.
__global__ void __launch_bounds__(kThreads)
    tabulate_kernel(const int* counts, int parts, int first, int last, int rows, const GroupTable table) {
  using RowScan = cub::BlockScan<int64_t, kThreads>;
  using TileScan = cub::BlockScan<int4, kThreads>;
  __shared__ RowScan::TempStorage of_rows;
  __shared__ TileScan::TempStorage of_tiles;
  follow_previous_kernel();
  int64_t rows_before = 0;
  int4 before = {};  // tiles, pairs, short groups and long ones
  for (int group = threadIdx.x; group - int(threadIdx.x) < table.groups; group += kThreads) {
    const bool real = group < table.groups;
    int64_t all = 0, skipped = 0, covered = 0, start, more_rows;
    for (int part = 0; real && part < parts; ++part) {
      const int count = max(counts[group * parts + part], 0);
      all += count, skipped += part < first ? count : 0, covered += first <= part && part <= last ? count : 0;
    }
    RowScan(of_rows).ExclusiveSum(all, start, more_rows);
    start += rows_before + skipped, rows_before += more_rows;
    const int row = min(start, int64_t(rows)), end = min(start + covered, int64_t(rows));
    const int tiles = max(int(ceil_div(end - row, kGroupTile)), 1), pairs = ceil_div(end - row, kPairRows);
    const bool is_short = tiles <= kShortTiles;
    int4 at, more;
    TileScan(of_tiles).ExclusiveScan(real ? int4{tiles, pairs, is_short, !is_short} : int4{}, at, before, Add(), more);
    before = Add()(before, more);
    __syncthreads();  // the scans' storage has been read
    if (!real) continue;
    table.spans[is_short ? at.z : table.groups - 1 - at.w] = {group, at.x, tiles};
    for (int i = 0; i < tiles; ++i) {
      const int top = row + i * kGroupTile;
      table.tiles[at.x + i] = {top, top + min(end - top, kGroupTile)};
    }
    for (int i = 0; i < pairs; ++i) {
      const int pair = i / kBandPairs * kBandPairs, top = row + pair * kPairRows;
      table.bands[at.y + i] = {group, at.y + pair, top, top + min(end - top, kBandPairs * kPairRows)};
    }
  }
  if (threadIdx.x == 0) *table.totals = {before.x, before.y, before.z};
}

__global__ void __launch_bounds__(kThreads)
    add_up_tiles_kernel(const float* sums, const GroupTable table, int64_t width, float* out) {
  follow_previous_kernel();
  const GroupTable::Span span = table.spans[blockIdx.x];
  const int64_t column = int64_t(blockIdx.y) * kThreads + threadIdx.x;
  if (column >= width) return;
  float sum = 0;
#pragma unroll 8
  for (int i = 0; i < span.tiles; ++i) sum += sums[(span.first_tile + i) * width + column];
  out[span.group * width + column] = sum;
}

}  // namespace

void tabulate_groups(Address counts, int parts, int first, int last, Groups groups, Stream stream) {
  const OnStream on(stream);
  FittedKernel(tabulate_kernel, kThreads, 0, on)
      .launch(1, reinterpret_cast<const int*>(counts), parts, first, last, groups.rows, GroupTable(groups));
}

void add_up_tiles(Address partial_sums, const GroupTable& table, int64_t width, Address out, const OnStream& on) {
  FittedKernel(add_up_tiles_kernel, kThreads, 0, on)
      .launch(dim3(table.groups, ceil_div(width, kThreads)), reinterpret_cast<const float*>(partial_sums), table, width,
              reinterpret_cast<float*>(out));
}

}  // namespace distfp8
