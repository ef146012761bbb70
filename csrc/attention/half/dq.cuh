// How the backward's dq leaves, in FP32 pieces of 64 queries by 64 channels. A warpgroup writes each to a box in shared
// memory, and a spare warp sends it on.
//
// The first tile of keys that a tile of queries meets stores its piece, and the others add theirs once that has landed.
// So nobody clears dq. For the same bits in every run, each waits for the one before it. Blocks draw their work in
// that order, so the earliest that is unfinished never waits.
#pragma once

#include "attention/half/work.cuh"
#include "common/matrices.cuh"

namespace distfp8::sixteen {

template <class S>
class Outbox {
 public:
  static constexpr int kChannelSlabs = S::kKeyChannels / kSlab, kPieces = S::kColumns / kSlab * kChannelSlabs;
  static constexpr int kBoxes = kPieces == 3 ? 3 : 2, kPieceSums = kSlab / 2;

  // The warpgroup calls this.
  __device__ void put(int piece, const float* dq) {
    const int box = piece % kBoxes, lane = threadIdx.x % 32;
    // Two adjacent rows would meet in the same banks, so the odd ones take their columns in another order.
    const bool odd = lane & 4;
    const uint32_t rows = shared_address(boxes_[box]) + threadIdx.x / 32 % 4 * kWarpRows * 128;
    const uint32_t first = rows + (place_in_box<4>(0, lane) ^ odd * 64);
    named_barrier::sync<kThreads>(kEmpty + box);
#pragma unroll
    for (int i = 0; i < kPieceSums; i += 2) {
      const uint32_t at = (first ^ i / 4 % 4 * 32) + i / 16 * sizeof(boxes_[0][0]) + row_of(i) * 1024;
      asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(at), "f"(odd ? dq[i ^ 8] : dq[i]),
                   "f"(odd ? dq[(i ^ 8) + 1] : dq[i + 1]) : "memory");
    }
    tma::fence_shared(), named_barrier::arrive<kThreads>(kFull + box);
  }

  // After its last piece.
  __device__ static void close(int box) {
    named_barrier::sync<kThreads>(kEmpty + box), named_barrier::arrive<kThreads>(kFull + box);
  }

  // A spare warp calls this.
  __device__ void send_all(const Problem& p, const Notes<S>& notes, int box) const {
    for (uint32_t step = 0;; ++step) {
      for (int piece = box; piece < kPieces; piece += kBoxes) {
        named_barrier::arrive<kThreads>(kEmpty + box), named_barrier::sync<kThreads>(kFull + box);
        const Target& target = notes.targets[step % kTargets];
        if (target.head < 0) return;
        if (threadIdx.x % 32 == 0) send(p, target, piece);
        __syncwarp();
      }
    }
  }

 private:
  static constexpr int kThreads = 128 + 32, kEmpty = 4, kFull = kEmpty + kBoxes;

  __device__ void send(const Problem& p, const Target& target, int piece) const {
    int* const landed = static_cast<QueryTile<S::kColumns>*>(p.query_tiles)[target.tile].turns + piece;
    const bool stores = !p.adds && target.turn == 0;
    if (const int awaited = p.repeatable ? target.turn : !p.adds && !stores) {
      for (int found = 0; found < awaited;)
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(found) : "l"(landed) : "memory");
      tma::fence_global();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at[] = {piece % kChannelSlabs * kSlab + half * kSlab / 2, target.row + piece / kChannelSlabs * kSlab,
                        target.head, target.entry, target.end};
      const uint32_t from = shared_address(boxes_[piece % kBoxes][half]);
      stores ? tma::store(p.dq_boxes, at, from) : tma::add(p.dq_boxes, at, from);
    }
    if (!stores && !p.repeatable) return tma::wait_until_read<0>();
    tma::wait_until_written(), tma::fence_global();
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(landed) : "memory");
  }

  uint8_t boxes_[kBoxes][2][kSlab * 128];
};

}  // namespace distfp8::sixteen
