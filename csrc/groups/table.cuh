// What kernels look up about groups. distfp8/kernels/groups.py allocates it.
//
// A group's rows are cut in tiles of 128, from its first. An empty group has one tile of no rows. A transpose holds
// each tile whole, padded with zeros, so the sum over a group's rows is one over its tiles.
#pragma once

#include "common/launch.cuh"
#include "groups/api.h"

namespace distfp8 {

constexpr int kGroupTile = 128, kPairRows = 2 * kGroupTile;
constexpr int kBandPairs = 8;  // that a GEMM goes down before it goes across
constexpr int kShortTiles = 16;

struct GroupTable {
  struct alignas(16) Totals {
    int tiles, pairs, short_groups;
  };

  // Those of at most kShortTiles come first.
  struct alignas(16) Span {
    int group, first_tile, tiles;
  };

  struct alignas(16) Tile {
    int row, end;
  };

  // One for each pair of tiles that has rows: the band that it lies in.
  struct alignas(16) Band {
    int group, first_pair, row, end;
  };

  Totals* totals;
  Span* spans;
  Tile* tiles;
  Band* bands;
  int groups, most_tiles, most_pairs;

  GroupTable() = default;
  explicit GroupTable(const Groups& given)
      : groups(given.count), most_tiles(given.rows / kGroupTile + groups), most_pairs(given.rows / kPairRows + groups) {
    totals = reinterpret_cast<Totals*>(given.table), spans = reinterpret_cast<Span*>(totals + 1);
    tiles = reinterpret_cast<Tile*>(spans + groups), bands = reinterpret_cast<Band*>(tiles + most_tiles);
  }

  // The row at this place among the tiles' rows, or -1 if that is padding.
  __device__ int row_of(unsigned place) const {
    if (place / kGroupTile >= totals->tiles) return -1;
    const Tile tile = tiles[place / kGroupTile];
    return place % kGroupTile < tile.end - tile.row ? tile.row + place % kGroupTile : -1;
  }
};

// Adds up each group's rows of FP32 [tiles, width], in order, into [groups, width].
void add_up_tiles(Address partial_sums, const GroupTable& table, int64_t width, Address out, const OnStream& on);

}  // namespace distfp8
