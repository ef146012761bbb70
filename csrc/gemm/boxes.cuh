// What the epilogues share: a warp's 16 rows of sums, and the boxes of 128 bytes a row in which they come and go.
#pragma once

#include "common/matrices.cuh"
#include "common/pack.cuh"
#include "gemm/tiles.cuh"

namespace distfp8::matmul {

constexpr int kSums = kTileColumns / 2;  // for each thread

// A thread's share of a box of 16-bit values is four packs. Of a pack's values, number j lies in the thread's row
// j / 2 % 2, and in column 8 (j / 4) + 2 (lane % 4) + j % 2 of the pack's 16.
using Words = uint32_t[kBoxWords];

// The i-th 32 bytes of its rows.
template <class T>
__device__ Pack<T> read_box(uint32_t box, int i, int lane) {
  const uint32_t at = box + place_in_box<sizeof(T)>(i, lane);
  Pack<T> pack;
  uint32_t* w = pack.words;
  if constexpr (sizeof(T) == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(at) : "memory");
  } else {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%4]; ld.shared.v2.b32 {%2, %3}, [%4 + 1024];"
                 : "=&r"(w[0]), "=&r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(at) : "memory");
  }
  return pack;
}

// Rounds a box's worth of sums.
template <class Out>
__device__ void to_words(const float* sums, float scale, Words& words) {
#pragma unroll
  for (int i = 0; i < kBoxWords; ++i) {
    if constexpr (sizeof(Out) == 2) words[i] = pack_pair<Out>(sums[2 * i] * scale, sums[2 * i + 1] * scale);
    else words[i] = __float_as_uint(sums[i] * scale);
  }
}

// Each moves one place forward. Registers cannot be indexed, so a loop takes them from the front.
template <int Count, int Width>
__device__ void move_up(Words (&stream)[Count][Width]) {
#pragma unroll
  for (int i = 0; i < (Count - 1) * Width; ++i) {
#pragma unroll
    for (int j = 0; j < kBoxWords; ++j) stream[i / Width][i % Width][j] = stream[i / Width + 1][i % Width][j];
  }
}

// sums = sums * scale + bias, and scale = 1. `column_of` places a column among the warp's in the product.
template <class Out, class ColumnOf>
__device__ void add_bias(const Problem& p, int64_t first, float (&sums)[kSums], float& scale, int lane,
                         ColumnOf column_of) {
  if (!p.bias) return;
#pragma unroll
  for (int i = 0; i < kSums / 2; ++i) {
    const int column = column_of(i / 2 * 8) + lane % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
    const float bias = column < p.n ? float(static_cast<const Out*>(p.bias)[first + column]) : 0.f;
    sums[at] = fmaf(sums[at], scale, bias), sums[at + 2] = fmaf(sums[at + 2], scale, bias);
  }
  scale = 1;
}

// A warp's two boxes. Each warp stores by itself, so none waits for another.
class Boxes {
 public:
  __device__ Boxes(Shared& shared, int warp, int lane) : base(shared_address(&shared) + warp * kBoxBytes), lane(lane) {}

  __device__ uint32_t operator[](int i) const {
    return base + (i ? offsetof(Shared, second_boxes) : offsetof(Shared, boxes));
  }

  // Until all but the warp's newest few stores have left shared memory.
  template <int Newest>
  __device__ void await() const {
    if (lane == 0) tma::wait_until_read<Newest>();
    __syncwarp();
  }

  // Orders each lane's writes before TMA's reads, and its reads of a stage before a refill.
  __device__ void seal() const {
    tma::fence_shared();
    __syncwarp();
  }

  __device__ void send(int i, const CUtensorMap& map, int column, int row, int layer) const {
    if (lane == 0) tma::store(map, column, row, layer, (*this)[i]);
  }

  // Two boxes of 16-bit values, `apart` columns apart.
  __device__ void send_pair(const Words (&pair)[2], const CUtensorMap& map, int column, int apart, int row,
                            int layer) const {
    await<0>();
    write_box<2>((*this)[0], pair[0], lane), write_box<2>((*this)[1], pair[1], lane);
    seal();
    send(0, map, column, row, layer), send(1, map, column + apart, row, layer);
  }

  const uint32_t base;  // Shared's address, moved on to this warp's rows of any box
  const int lane;
};

}  // namespace distfp8::matmul
