// A block's 128 x 128 tile, of which each thread holds 8 x 8, and its two FP8 stores.
#pragma once

#include <algorithm>

#include "common/pack.cuh"

namespace distfp8 {

constexpr int kTile = 128;
constexpr int kLanes = kTile / kPack;
constexpr int kTileThreads = kLanes * kLanes;
constexpr int kRowAlignment = 16;  // bytes; what the FP8 GEMM asks of the contracted dimension

// An empty grid cannot be launched.
inline unsigned tile_count(int64_t rows, int64_t columns) {
  return std::max<int64_t>(1, ceil_div(rows, kTile) * ceil_div(columns, kTile));
}

// In: byte j of word i. Out: byte i of word j.
__device__ inline void transpose_4x4(uint32_t a, uint32_t b, uint32_t c, uint32_t d, uint32_t (&out)[4]) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  out[0] = __byte_perm(ab_low, cd_low, 0x5410);
  out[1] = __byte_perm(ab_low, cd_low, 0x7632);
  out[2] = __byte_perm(ab_high, cd_high, 0x5410);
  out[3] = __byte_perm(ab_high, cd_high, 0x7632);
}

__device__ inline void transpose_8x8(const uint2 (&in)[kPack], uint2 (&out)[kPack]) {
  uint32_t upper[2][4], lower[2][4];
  transpose_4x4(in[0].x, in[1].x, in[2].x, in[3].x, upper[0]);
  transpose_4x4(in[0].y, in[1].y, in[2].y, in[3].y, upper[1]);
  transpose_4x4(in[4].x, in[5].x, in[6].x, in[7].x, lower[0]);
  transpose_4x4(in[4].y, in[5].y, in[6].y, in[7].y, lower[1]);
#pragma unroll
  for (int j = 0; j < kPack; ++j) out[j] = {upper[j / 4][j % 4], lower[j / 4][j % 4]};
}

struct Tile {
  int64_t rows, columns;  // of the whole matrix, or the first is where the tile's group ends
  int64_t top, left;
  int x, y;  // this thread's place among the 16 x 16
  int64_t height = rows, down = top / kTile;  // of the whole matrix in any case, and the tiles above this one

  __device__ Tile(int64_t rows, int64_t columns, unsigned index)
      : Tile(rows, columns, index / tiles_across(columns), index % tiles_across(columns)) {}

  __device__ Tile(int64_t rows, int64_t columns, unsigned down, unsigned across)
      : rows(rows), columns(columns), top(int64_t(down) * kTile), left(int64_t(across) * kTile),
        x(threadIdx.x % kLanes), y(threadIdx.x / kLanes) {}

  __device__ static unsigned tiles_across(int64_t columns) { return max(1u, unsigned(ceil_div(columns, kTile))); }

  __device__ int64_t row(int i) const { return top + y * kPack + i; }
  __device__ int64_t column() const { return left + x * kPack; }

  // All eight loads are in flight before the first is used.
  template <class Source, class Loaded>
  __device__ void load(const Source& source, Loaded (&packs)[kPack]) const {
    if (source.covers(top + kTile, left + kTile)) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) packs[i] = source.whole(row(i), column());
    } else {
#pragma unroll
      for (int i = 0; i < kPack; ++i) packs[i] = source.clipped(row(i), column());
    }
  }

  __device__ void store_rows(uint8_t* out, const uint2 (&bytes)[kPack]) const {
    const int64_t stride = round_up(columns, kRowAlignment);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (row(i) < rows && column() < stride) *reinterpret_cast<uint2*>(out + row(i) * stride + column()) = bytes[i];
    }
  }

  // Passes through shared memory so that 16 threads write 128 adjacent bytes. The XOR spreads both the writes and
  // the reads of a half-warp over all banks.
  __device__ void store_columns(uint8_t* out, const uint2 (&bytes)[kPack]) const {
    __shared__ uint2 staged[kTile][kLanes];
    uint2 turned[kPack];
    transpose_8x8(bytes, turned);
#pragma unroll
    for (int j = 0; j < kPack; ++j) staged[x * kPack + j][y ^ x] = turned[j];
    __syncthreads();
    const int64_t stride = round_up(rows, kRowAlignment), offset = top + x * kPack;
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const int64_t line = left + y * kPack + j;
      if (line < columns && offset < stride) {
        *reinterpret_cast<uint2*>(out + line * stride + offset) = staged[y * kPack + j][x ^ y];
      }
    }
  }
};

}  // namespace distfp8
