// Rows that are sorted into groups, such as each expert's tokens. Only the device knows how many each group has.
#pragma once

#include <vector>

#include "common/types.h"

namespace distfp8 {

// Groups lie one below another, with no padding, in matrices of `rows` rows. The last of those may belong to none.
// groups/table.cuh lays out the table.
struct Groups {
  Address table;
  int count, rows;
};

// Group g has a run of rows for each of `parts`: counts[g][part], in int32. The table covers parts `first` to `last`.
void tabulate_groups(Address counts, int parts, int first, int last, Groups groups, Stream stream);

// The int64 columns of each FP32 row's k largest values, best first. NaN is best, and of equals the earliest.
void top_k(Matrix x, int k, Address out, Stream stream);

constexpr int kMostParts = 4, kMostChunks = 1024;

// A token has `per_token` routes, each an int32 or int64 of `index`. A route's group is (index - first) / span, and it
// has none if that lies outside `groups`. With `distinct`, nor has one whose token has an earlier route to that group.
struct Routes {
  Address index;
  bool wide;
  int tokens, per_token, first, span, groups;
  bool distinct;
  // Tokens come in slots of `slot_tokens`. Counted round from `first_slot`, part p ends at slot `part_ends[p]`.
  int slot_tokens, first_slot;
  std::vector<int> part_ends;
};

// The first half of a stable sort. It gives counts [groups, parts], and what `place_routes` takes: `ranks`, one for
// each route, and `starts`, with room for groups * parts * kMostChunks.
void count_routes(Routes routes, Address ranks, Address starts, Address counts, Stream stream);

// Each route's row, and each row's token and FP32 weight; -1, -1 and 0 for none. With a `pitch`, run r of the counts
// starts at row r * pitch, and has at most so many.
struct Placement {
  Address route_rows, row_tokens, weights, row_weights;
  int rows, pitch;
};

void place_routes(Routes routes, Address ranks, Address starts, Address counts, Placement placement, Stream stream);

// Rows of bytes, and any FP32 scales that each has. Those strides count floats.
struct Rows {
  Address data;
  int64_t stride;
  Address scales;
  int64_t scale_stride, scale_row_stride;
};

// to[row] = from[index[row]], or `fill` in every byte where that is -1. Without a table it takes all `groups.rows`.
void take_rows(Rows from, Address index, Groups groups, Rows to, int64_t bytes, int scales, int fill, Stream stream);

// The same rows of FP8 values, as columns: [tiles, from.columns, 128]. Without an index, each row is its own. If they
// have `scales` in strips, the columns get powers of two for blocks of `block_height`, 1 or 128.
void take_columns(Matrix from, Rows scales, Address index, Groups groups, Address columns, Address column_scales,
                  int block_height, Stream stream);

// out[token] = addend[token] + the sum of weight * from[row] over its routes that have a row, in FP32 and in order.
// Weights and the addend, which is like `out`, may be left out.
void sum_routes(Matrix from, Address route_rows, int per_token, Address weights, Address addend, Matrix out,
                Stream stream);

}  // namespace distfp8
