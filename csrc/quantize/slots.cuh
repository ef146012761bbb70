// Packs that wait for their thread in shared memory. Unlike registers, slots can be indexed by a rolled loop, and
// loads in flight cost no occupancy. A thread reads only what it loaded itself, so no barrier is needed.
#pragma once

#include "common/pack.cuh"
#include "common/ptx.cuh"

namespace distfp8 {

template <class T, int Count>
class Slots {
  static constexpr int kPieces = sizeof(T) == 4 ? 2 : 1, kPieceBytes = sizeof(Pack<T>) / kPieces;

 public:
  static constexpr int kBytesPerThread = Count * kPieces * sizeof(uint4);

  // Each thread has its own `place`. The pieces of 32 places are adjacent, which spreads them over the banks.
  __device__ explicit Slots(unsigned place)
      : first_(dynamic_shared() + place / 32 * (32 * Count * kPieces) + place % 32) {}

  __device__ uint4* piece(int slot, int which = 0) const { return first_ + (slot * kPieces + which) * 32; }

  // `from` is aligned. Two pieces share each sector, so they go through L1, which asks for it once.
  __device__ void fetch(int slot, const T* from) const {
#pragma unroll
    for (int k = 0; k < kPieces; ++k) start_copy<kPieceBytes, sizeof(T) != 2>(piece(slot, k), from + k * kPack / 2);
  }

  // At any alignment, with zeros outside the matrix.
  __device__ void fetch_clipped(int slot, const Reader<T>& from, int64_t row, int64_t column) const {
    if (from.covers(row + 1, column + kPack)) return fetch(slot, from.data + row * from.stride + column);
    put(slot, from.clipped(row, column));
  }

  __device__ void put(int slot, const Pack<T>& pack) const {
#pragma unroll
    for (int k = 0; k < kPieces; ++k) {
      uint4 words = {};
      memcpy(&words, pack.words + 4 * k, kPieceBytes);
      *piece(slot, k) = words;
    }
  }

  __device__ Pack<T> get(int slot) const {
    Pack<T> pack;
#pragma unroll
    for (int k = 0; k < kPieces; ++k) {
      const uint4 words = *piece(slot, k);
      memcpy(pack.words + 4 * k, &words, kPieceBytes);
    }
    return pack;
  }

 private:
  uint4* first_;
};

}  // namespace distfp8
