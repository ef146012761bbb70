// From tokens to their routes' rows, and back. Nothing is added atomically: each token collects its own rows.
#include "common/grid.cuh"
#include "groups/table.cuh"
#include "quantize/cast.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kAhead = 4;  // loads that each thread has in flight

// A warp takes a row.
template <class Word>
__global__ void __launch_bounds__(kThreads)
    take_rows_kernel(const Rows from, const int* index, const GroupTable table, int rows, const Rows to, int words,
                     int scales, int fill) {
  follow_previous_kernel();
  const int lane = threadIdx.x % 32;
  const int place = blockIdx.x * kWarps + threadIdx.x / 32, row = table.totals ? table.row_of(place) : place;
  if (row < 0 || row >= rows) return;
  const int source = index[row];
  const Word* read = in_global<const Word>(from.data + source * from.stride);
  Word* written = in_global<Word>(to.data + row * to.stride);
  for (int first = lane; first < words; first += 32 * kAhead) {
    Word held[kAhead];
    memset(held, fill, sizeof(held));
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (source >= 0 && first + 32 * i < words) held[i] = read[first + 32 * i];
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + 32 * i < words) written[first + 32 * i] = held[i];
    }
  }
  for (int i = lane; i < scales; i += 32) {
    in_global<float>(to.scales)[i * to.scale_stride + row * to.scale_row_stride] =
        source < 0 ? 1.f : in_global<const float>(from.scales)[i * from.scale_stride + source * from.scale_row_stride];
  }
}

__global__ void __launch_bounds__(kTileThreads)
    take_columns_kernel(const Reader<uint8_t> from, const int* index, const GroupTable table, uint8_t* out) {
  follow_previous_kernel();
  const unsigned across = ceil_div(from.columns, kTile), down = blockIdx.x / across;
  if (down >= table.totals->tiles) return;
  const GroupTable::Tile rows = table.tiles[down];
  const Tile tile(kTile, from.columns, 0, blockIdx.x % across);
  int sources[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const int row = rows.row + tile.row(i);
    sources[i] = row >= rows.end || tile.column() >= from.columns ? -1 : index ? index[row] : row;
  }
  Pack<uint8_t> packs[kPack] = {};
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (sources[i] >= 0) packs[i] = from.whole(sources[i], tile.column());  // rows are padded to 16 bytes
  }
  uint2 bytes[kPack];
  memcpy(bytes, packs, sizeof(bytes));
  tile.store_columns(out + down * from.columns * kTile, bytes);
}

// A thread takes a pack of a token.
template <class T, bool Whole>
__global__ void __launch_bounds__(kThreads)
    sum_routes_kernel(const Reader<T> from, const int* route_rows, int per_token, const float* weights,
                      const Reader<T> addend, T* out, int64_t packs) {
  follow_previous_kernel();
  const int64_t place = int64_t(blockIdx.x) * kThreads + threadIdx.x, token = place / packs;
  const int64_t column = (place - token * packs) * kPack;
  if (token >= addend.rows) return;
  const auto load = [&](const Reader<T>& matrix, int64_t row) {
    return Whole ? matrix.whole(row, column) : matrix.clipped(row, column);
  };
  Values sums = {};
  if (addend.data) unpack(load(addend, token), sums);
  for (int first = 0; first < per_token; first += kAhead) {
    int rows[kAhead];
    float factors[kAhead];
    Pack<T> held[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int64_t route = token * per_token + first + i;
      rows[i] = first + i < per_token ? route_rows[route] : -1;
      factors[i] = weights && first + i < per_token ? weights[route] : 1.f;
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (rows[i] >= 0) held[i] = load(from, rows[i]);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      Values values;
      unpack(held[i], values);
#pragma unroll
      for (int j = 0; j < kPack; ++j) sums[j] = __fmaf_rn(values[j], rows[i] < 0 ? 0.f : factors[i], sums[j]);
    }
  }
  store_values(out + token * addend.stride + column, Whole ? kPack : count_within(column, from.columns), sums);
}

}  // namespace

void take_rows(Rows from, Address index, Groups groups, Rows to, int64_t bytes, int scales, int fill, Stream stream) {
  const OnStream on(stream);
  const GroupTable table(groups);
  const int64_t rows = groups.table ? int64_t(table.most_tiles) * kGroupTile : groups.rows;
  const auto run = [&](auto word) {
    FittedKernel(take_rows_kernel<decltype(word)>, kThreads, 0, on)
        .launch(ceil_div(rows, kWarps), from, reinterpret_cast<const int*>(index), table, groups.rows, to,
                bytes / sizeof(word), scales, fill);
  };
  if (rows) (from.data | from.stride | to.data | to.stride | bytes) % sizeof(uint4) ? run(uint8_t{}) : run(uint4{});
}

void take_columns(Matrix from, Address index, Groups groups, Address columns, Stream stream) {
  const OnStream on(stream);
  const GroupTable table(groups);
  FittedKernel(take_columns_kernel, kTileThreads, 0, on)
      .launch(table.most_tiles * ceil_div(from.columns, kTile), Reader<uint8_t>(from),
              reinterpret_cast<const int*>(index), table, reinterpret_cast<uint8_t*>(columns));
}

void sum_routes(Matrix from, Address route_rows, int per_token, Address weights, Address addend, Matrix out,
                Stream stream) {
  const OnStream on(stream);
  const int64_t packs = ceil_div(out.columns, kPack);
  if (out.rows * packs == 0) return;
  with_float_type(out.type, [&](auto element) {
    using T = decltype(element);
    const Reader<T> rows(from), added({addend, out.type, out.rows, out.columns, out.stride});
    const bool whole = rows.aligned && added.aligned && out.columns % kPack == 0;
    FittedKernel(whole ? sum_routes_kernel<T, true> : sum_routes_kernel<T, false>, kThreads, 0, on)
        .launch(ceil_div(out.rows * packs, kThreads), rows, reinterpret_cast<const int*>(route_rows), per_token,
                reinterpret_cast<const float*>(weights), added, reinterpret_cast<T*>(out.data), packs);
  });
}

}  // namespace distfp8
