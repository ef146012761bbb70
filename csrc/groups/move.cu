// From tokens to their routes' rows, and back. Nothing is added atomically: each token collects its own rows.
#include "common/grid.cuh"
#include "groups/table.cuh"
#include "quantize/cast.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kAhead = 4;  // loads that each thread has in flight
constexpr int kSummedPacks = 4;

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

struct ColumnsJob {
  Reader<uint8_t> from;
  Rows scales;
  const int* index;
  GroupTable table;
  uint8_t* out;
  float* out_scales;
  bool squares;
};

// From a scale for each of a tile's rows to one for each of its columns, or for all. The whole tile is in registers,
// which makes this twice as fast as the quantizer's general way.
template <Type Format>
__device__ void rescale(const ColumnsJob& job, const Tile& tile, unsigned down, const int (&sources)[kPack],
                        const Pack<uint8_t> (&packs)[kPack], uint2 (&bytes)[kPack]) {
  __shared__ uint32_t table[kPack][kLanes];
  const float* given = in_global<const float>(job.scales.scales) + tile.left / kTile * job.scales.scale_stride;
  Values inverses, largest = {}, scales;
#pragma unroll
  for (int i = 0; i < kPack; ++i) inverses[i] = sources[i] < 0 ? 0.f : given[sources[i] * job.scales.scale_row_stride];
  if (tile.y < kPack) table[tile.y][tile.x] = 0;
  __syncthreads();
  const auto values_of = [&](int i, Values& values) {
    Pack<uint8_t> pack = packs[i];
    for (uint32_t& word : pack.words) word = held(word);  // or all values would stay in registers
    widen(pack, Format, values);
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, inverses[i]);
  };
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    Values values;
    values_of(i, values);
#pragma unroll
    for (int j = 0; j < kPack; ++j) largest[j] = max_keeping_nan(largest[j], fabsf(values[j]));
  }
  pool_columns(tile, largest, job.squares, table);
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    const ScalePair pair = scale_from_amax(__uint_as_float(table[j][tile.x]), Format, 0, true);
    const int64_t column = tile.column() + j;
    scales[j] = pair.scale;
    if (!job.squares && tile.y == j && column < tile.columns) job.out_scales[down * tile.columns + column] = pair.inverse;
    if (job.squares && threadIdx.x == 0 && j == 0) job.out_scales[blockIdx.x] = pair.inverse;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    Values values;
    values_of(i, values);
    bytes[i] = to_bytes(values, scales, Format);
  }
}

// `Format` matters only to blocks.
template <bool Blocks, Type Format>
__global__ void __launch_bounds__(kTileThreads, 4) take_columns_kernel(const __grid_constant__ ColumnsJob job) {
  follow_previous_kernel();
  const unsigned across = ceil_div(job.from.columns, kTile), down = blockIdx.x / across;
  if (down >= job.table.totals->tiles) return;
  const GroupTable::Tile rows = job.table.tiles[down];
  const Tile tile(kTile, job.from.columns, 0, blockIdx.x % across);
  int sources[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const int row = rows.row + tile.row(i);
    sources[i] = row >= rows.end || tile.column() >= tile.columns ? -1 : job.index ? job.index[row] : row;
  }
  Pack<uint8_t> packs[kPack] = {};
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (sources[i] >= 0) packs[i] = job.from.whole(sources[i], tile.column());  // rows are padded with zeros
  }
  uint2 bytes[kPack];
  if constexpr (Blocks) rescale<Format>(job, tile, down, sources, packs, bytes);
  else memcpy(bytes, packs, sizeof(bytes));
  tile.store_columns(job.out + down * tile.columns * kTile, bytes);
}

// A warp takes so many packs of a token for each lane, from two of its rows at a time.
template <class T, bool Whole>
__global__ void __launch_bounds__(kThreads)
    sum_routes_kernel(const Reader<T> from, const int* route_rows, int per_token, const float* weights,
                      const Reader<T> addend, T* out, unsigned pieces) {
  constexpr int kPacks = Whole ? kSummedPacks : 1;
  follow_previous_kernel();
  const unsigned piece = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int64_t token = piece / pieces, first = (piece % pieces * 32 * kPacks + lane) * kPack;
  if (token >= addend.rows) return;
  const auto load = [&](const Reader<T>& matrix, int64_t row, bool wanted, Pack<T>(&packs)[kPacks]) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int64_t column = first + i * 32 * kPack;
      packs[i] = {};
      if (wanted && column < from.columns) packs[i] = Whole ? matrix.whole(row, column) : matrix.clipped(row, column);
    }
  };
  Values sums[kPacks] = {};
  const auto add = [&](const Pack<T>(&packs)[kPacks], float factor) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      Values values;
      unpack(packs[i], values);
#pragma unroll
      for (int j = 0; j < kPack; ++j) sums[i][j] = __fmaf_rn(values[j], factor, sums[i][j]);
    }
  };
  Pack<T> packs[2][kPacks];
  if (addend.data) load(addend, token, true, packs[0]), add(packs[0], 1.f);
  for (int done = 0; done < per_token; done += 32) {
    const int64_t route = token * per_token + done + lane;
    const int row = done + lane < per_token ? route_rows[route] : -1;
    const float weight = weights && row >= 0 ? weights[route] : 1.f;
    for (uint32_t left = __ballot_sync(~0u, row >= 0); left;) {
      float factors[2];
#pragma unroll
      for (int n = 0; n < 2; ++n, left &= left - 1) {
        const int source = __ffs(left) - 1;
        factors[n] = left ? __shfl_sync(~0u, weight, source) : 0.f;
        load(from, __shfl_sync(~0u, row, source), left, packs[n]);
      }
      add(packs[0], factors[0]), add(packs[1], factors[1]);
    }
  }
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int64_t column = first + i * 32 * kPack;
    if (column < from.columns)
      store_values(out + token * addend.stride + column, Whole ? kPack : count_within(column, from.columns), sums[i]);
  }
}

// The same for rows of one value, with a thread for each token.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_values_kernel(const Reader<T> from, const int* route_rows, int per_token, const float* weights,
                      const Reader<T> addend, T* out, unsigned) {
  follow_previous_kernel();
  const int64_t token = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (token >= addend.rows) return;
  float sum = addend.data ? float(addend.data[token * addend.stride]) : 0.f;
  for (int64_t route = token * per_token; route < (token + 1) * per_token; ++route) {
    if (const int row = route_rows[route]; row >= 0)
      sum = __fmaf_rn(float(from.data[row * from.stride]), weights ? weights[route] : 1.f, sum);
  }
  out[token * addend.stride] = T(sum);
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

void take_columns(Matrix from, Rows scales, Address index, Groups groups, Address columns, Address column_scales,
                  int block_height, Stream stream) {
  const OnStream on(stream);
  constexpr Type e4m3 = Type::float8_e4m3fn, e5m2 = Type::float8_e5m2;
  const ColumnsJob job = {Reader<uint8_t>(from), scales, reinterpret_cast<const int*>(index), GroupTable(groups),
                          reinterpret_cast<uint8_t*>(columns), reinterpret_cast<float*>(column_scales),
                          block_height == kTile};
  const auto kernel = block_height == 0   ? take_columns_kernel<false, e4m3>
                      : from.type == e4m3 ? take_columns_kernel<true, e4m3>
                                          : take_columns_kernel<true, e5m2>;
  FittedKernel(kernel, kTileThreads, 0, on).launch(job.table.most_tiles * ceil_div(from.columns, kTile), job);
}

void sum_routes(Matrix from, Address route_rows, int per_token, Address weights, Address addend, Matrix out,
                Stream stream) {
  const OnStream on(stream);
  if (out.rows * out.columns == 0) return;
  with_float_type(out.type, [&](auto element) {
    using T = decltype(element);
    const Reader<T> rows(from), added({addend, out.type, out.rows, out.columns, out.stride});
    const bool whole = rows.aligned && added.aligned && out.columns % kPack == 0, values = out.columns == 1;
    const int64_t pieces = ceil_div(out.columns, 32 * kPack * (whole ? kSummedPacks : 1));
    const auto kernel = values ? sum_values_kernel<T> : whole ? sum_routes_kernel<T, true> : sum_routes_kernel<T, false>;
    FittedKernel(kernel, kThreads, 0, on)
        .launch(ceil_div(out.rows * pieces, values ? kThreads : kWarps), rows, reinterpret_cast<const int*>(route_rows),
                per_token, reinterpret_cast<const float*>(weights), added, reinterpret_cast<T*>(out.data), pieces);
  });
}

}  // namespace distfp8
