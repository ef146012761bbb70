// The GEMM's schedules for groups: where a draw leads, by a table on the device.
#pragma once

#include "gemm/tiles.cuh"
#include "groups/table.cuh"

namespace distfp8::matmul {

static_assert(kGroupTile == kBlockRows && kGroupTile == kDepth && kPairRows == kTileRows);

// Groups divide the rows of `a` and `out`, and each has its own layer of `b`. Or they divide the depth, in tiles that
// are the operands' layers, and each has its own layer of `out`; a launch then takes the short ones or the long ones.
//
// A tile's `part` is its group. A group's rows end anywhere, so boxes of them go through ragged maps: see grouped.cu.
struct GroupedProblem : Problem {
  static constexpr bool kGrouped = true;

  struct Piece : Tile {
    int extent;  // where the group's rows end, or its steps
    int first_step;
    bool alone;  // the two blocks share an odd tile's rows, and so not their columns
  };

  GroupTable table;
  bool by_depth, long_groups;
  int64_t b_scales_stride;  // from one layer to the next

  __device__ int first_span() const { return long_groups ? table.totals->short_groups : 0; }

  __device__ int items() const {
    const int spans = long_groups ? table.groups - first_span() : table.totals->short_groups;
    return (by_depth ? spans * order.rows : table.totals->pairs) * order.columns;
  }

  __device__ Piece tile_of(int item, int block) const {
    Piece piece = {};
    if (by_depth) {
      static_cast<Tile&>(piece) = Problem::tile_of(item, block);
      const GroupTable::Span span = table.spans[first_span() + piece.part];
      piece.column = Problem::column_in_part(piece), piece.part = span.group;
      piece.extent = span.tiles, piece.first_step = span.first_tile;
    } else {
      const GroupTable::Band band = table.bands[item / order.columns];
      const int within = item - band.first_pair * order.columns, height = (band.end - band.row - 1) / kTileRows + 1;
      piece.row = band.row + within % height * kTileRows, piece.column = within / height * kTileColumns;
      piece.part = band.group, piece.extent = band.end, piece.alone = band.end - piece.row <= kBlockRows;
      (piece.alone ? piece.column : piece.row) += block * kBlockRows;
    }
    piece.wide = !piece.alone && piece.column + kHalf < n;
    return piece;
  }

  __device__ int steps_of(const Piece& piece) const { return by_depth ? piece.extent : steps; }
  __device__ int rows_of(const Piece& piece) const { return by_depth ? m : piece.extent; }
  __device__ int column_in_part(const Tile& tile) const { return tile.column; }
  __device__ int64_t first_bias(const Piece& piece) const { return int64_t(piece.part) * n; }

  __device__ const float* a_scales_of(const Piece& piece) const {
    return a_scales.data + piece.first_step * a_scales.step_stride;
  }

  __device__ const float* b_scales_of(const Piece& piece) const {
    return b_scales.data + piece.first_step * b_scales.step_stride + piece.part * b_scales_stride;
  }

  __device__ Place place_of(const Piece& piece, int row) const {
    const int rows = min(max(piece.extent - row, 0), kWarpRows);
    return by_depth ? Place{row, piece.part} : Place{kWarpRows - rows, min(row + rows, piece.extent)};
  }

  __device__ void load(Stage& stage, const Piece& piece, int step, uint32_t block, uint32_t full) const {
    const int depth = by_depth ? 0 : step * kDepth, layer = by_depth ? piece.first_step + step : piece.part;
    const int window = by_depth ? 0 : max(min(piece.row, piece.extent - kBlockRows), 0);
    tma::load(shared_address(stage.a), a, depth, piece.row - window, by_depth ? layer : window, full);
    if (piece.alone) {
      tma::load(shared_address(stage.b[0]), b, depth, piece.column, layer, full);
    } else if (piece.wide || block == 0) {
      tma::multicast(shared_address(stage.b[block]), b, depth, piece.column + block * kHalf, layer, full, 3);
    }
  }

  // For a spare warp. It brings the loader's lookups into L1, since a short tile cannot hide a trip to L2.
  __device__ void warm_table(int lane) const {
    constexpr int kLine = 128, kMostBytes = 16 << 10;
    const char* first = by_depth ? reinterpret_cast<char*>(table.spans) : reinterpret_cast<char*>(table.bands);
    const int bytes = min((by_depth ? table.groups : table.most_pairs) * int(sizeof(int4)), kMostBytes);
    for (int at = lane * kLine; at < bytes; at += 32 * kLine) asm volatile("prefetch.global.L1 [%0];" ::"l"(first + at));
  }
};

}  // namespace distfp8::matmul
