// How the backward's dq leaves, in FP32 pieces of 64 queries by 64 channels. A warpgroup writes each to a box in shared
// memory, and a spare warp sends it on.
//
// The first tile of keys that a tile of queries meets stores its piece, and the others add theirs once that has landed.
// So nobody clears dq. For the same bits in every run, each waits for the one before it. Blocks draw their work in
// that order, so the earliest that is unfinished never waits.
#pragma once

#include "attention/half/work.cuh"
#include "common/matrices.cuh"

namespace distfp8::half_attention {

template <class S>
class Outbox {
 public:
  // A step has a piece for each warpgroup: they share out the queries, or else the channels.
  static constexpr bool kByQueries = S::kColumns > kSlab;
  static constexpr int kPieceSums = kSlab / 2;

  // The warpgroup calls this.
  __device__ void put(int piece, const float* dq, float factor) {
    const int lane = threadIdx.x % 32;
    // Two adjacent rows would meet in the same banks, so the odd ones take their columns in another order.
    const bool odd = lane & 4;
    const uint32_t rows = shared_address(boxes_[piece]) + threadIdx.x / 32 % 4 * kWarpRows * 128;
    const uint32_t first = rows + (place_in_box<4>(0, lane) ^ odd * 64);
    named_barrier::sync<kThreads>(kEmpty + piece);
#pragma unroll
    for (int i = 0; i < kPieceSums; i += 2) {
      const uint32_t at = (first ^ i / 4 % 4 * 32) + i / 16 * sizeof(boxes_[0][0]) + row_of(i) * 1024;
      asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(at), "f"(factor * (odd ? dq[i ^ 8] : dq[i])),
                   "f"(factor * (odd ? dq[(i ^ 8) + 1] : dq[i + 1])) : "memory");
    }
    tma::fence_shared(), named_barrier::arrive<kThreads>(kFull + piece);
  }

  // After its last.
  __device__ static void close(int piece) {
    named_barrier::sync<kThreads>(kEmpty + piece), named_barrier::arrive<kThreads>(kFull + piece);
  }

  // A spare warp calls this. It holds the box no longer than it must, and waits for its turn beforehand if it can.
  __device__ void send_all(const Problem& p, const Notes<S>& notes, int piece) const {
    const bool sends = threadIdx.x % 32 == 0;
    bool awaited = false;
    named_barrier::arrive<kThreads>(kEmpty + piece);
    for (uint32_t step = 0;; ++step) {
      named_barrier::sync<kThreads>(kFull + piece);
      const Target target = notes.targets[step % kTargets];
      if (target.head < 0) return;
      const bool stores = !p.adds && target.turn == 0;
      if (sends && !awaited) await_turn(p, target, piece);
      if (sends) send(p, target, piece, stores);
      __syncwarp(), named_barrier::arrive<kThreads>(kEmpty + piece);
      if (sends && (stores || p.repeatable)) {
        tma::wait_until_written(), tma::fence_global();
        asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(landed(p, target, piece)) : "memory");
      }
      // The warpgroup has seen the next step's notes before it puts this one's piece.
      awaited = target.followed;
      if (sends && awaited) await_turn(p, notes.targets[(step + 1) % kTargets], piece);
      __syncwarp();
    }
  }

 private:
  static constexpr int kThreads = 128 + 32, kEmpty = 4, kFull = kEmpty + 2;

  __device__ static int* landed(const Problem& p, const Target& target, int piece) {
    return static_cast<QueryTile<S::kColumns>*>(p.query_tiles)[target.tile].landed + piece;
  }

  __device__ static void await_turn(const Problem& p, const Target& target, int piece) {
    const int earlier = p.repeatable ? target.turn : !p.adds && target.turn > 0;
    if (earlier == 0) return;
    for (int found = 0; found < earlier;)
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(found) : "l"(landed(p, target, piece)) : "memory");
    tma::fence_global();
  }

  __device__ void send(const Problem& p, const Target& target, int piece, bool stores) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at[] = {!kByQueries * piece * kSlab + half * kSlab / 2, target.row + kByQueries * piece * kSlab,
                        target.head, target.entry, target.end};
      const uint32_t from = shared_address(boxes_[piece][half]);
      stores ? tma::store(p.dq_boxes, at, from) : tma::add(p.dq_boxes, at, from);
    }
    tma::wait_until_read<0>();
  }

  uint8_t boxes_[2][2][kSlab * 128];
};

}  // namespace distfp8::half_attention
