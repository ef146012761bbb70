// Prologues over groups of rows, whose tiles a table on the device lists.
#pragma once

#include "groups/table.cuh"
#include "quantize/quantizer.cuh"

namespace distfp8 {

static_assert(kGroupTile == kTile);

// The rows of the result lie as the input's do. Its columns are [tiles, width, 128], with scales for each tile, and
// its sums are [groups, width]. Rows have one scale, or strips.
template <class Prologue>
struct Grouped : Prologue {
  static constexpr bool kGrouped = true, kShort = false;
  GroupTable table;

  TileOrder order(bool, bool backwards) const {
    return TileOrder(int64_t(table.most_tiles) * kTile, this->inputs[0].columns, false, backwards);
  }

  __device__ TileOrder in_use(TileOrder order) const { return order.count = table.totals->tiles * order.across, order; }

  __device__ Tile placed(Tile tile) const {
    const GroupTable::Tile rows = table.tiles[tile.down];
    tile.top = rows.row, tile.rows = rows.end, tile.height = this->inputs[0].rows;
    return tile;
  }

  __device__ auto input(int n, const Tile& tile) const {
    auto reader = this->inputs[n];
    return reader.rows = tile.rows, reader;
  }

  void add_up(const CastJob& job, int64_t width, const OnStream& on) const {
    add_up_tiles(job.partial_sums, table, width, job.sums, on);
  }
};

}  // namespace distfp8
