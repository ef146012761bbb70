// The sender's half of the protocol, as some blocks of any kernel run it: of one that only pushes, or of a GEMM.
#pragma once

#include <algorithm>
#include <vector>

#include "common/flags.cuh"
#include "common/tma.cuh"

namespace distfp8 {

struct Transfers {
  Transfer at[kMaxRanks];
  int count;

  explicit Transfers(const std::vector<Transfer>& list) : count(list.size()) {
    if (count > kMaxRanks) throw std::invalid_argument(std::to_string(count) + " transfers are too many for one push");
    std::copy(list.begin(), list.end(), at);
  }
};

// One warp waits ahead of the copies and another signals behind them, so the copying never pauses for a fence.
// The blocks form `teams`, and team i takes transfers i, i + teams, and so on. No block waits for another.
class Push {
 public:
  static constexpr int kCopyWarps = 8, kThreads = 32 * (kCopyWarps + 2);
  static constexpr int kBufferBytes = 24 << 10;  // of each warp that copies by TMA

  // What a block's warps tell each other. A piece is one part of one transfer.
  struct Progress {
    uint32_t cleared;                     // pieces that may be copied
    uint32_t refused;                     // the first piece that never may, and so ends the push
    uint32_t copied[kCopyWarps];          // pieces that each warp has done its share of
    uint64_t loaded[kCopyWarps];          // a barrier for each buffer
    uint64_t since[kMaxParts * kMaxRanks];  // when each piece was cleared, for an emulated link
  };

  // Its blocks come in multiples of `unit`.
  Push(const Lease& lease, const std::vector<Transfer>& transfers, const Sending& how, int teams, int unit)
      : flags_(lease), parts_(how.parts), teams_(teams), part_stride_(how.part_stride),
        ns_per_byte_(how.bytes_per_ns > 0 ? 1 / how.bytes_per_ns : 0), transfers_(transfers) {
    int64_t longest = 0;
    for (const Transfer& t : transfers) longest = std::max(longest, t.bytes);
    members_ = round_up(std::clamp<int64_t>(ceil_div(longest, kBytesPerPass), 1, std::max(1, how.blocks / teams)), unit);
  }

  __host__ __device__ int blocks() const { return teams_ * members_; }

  // For all threads of one of `blocks()`. Plain stores fill NVLink only from most of a GPU's SMs, so a few blocks
  // should be given `buffers` for TMA: the shared address of kBufferBytes for each copying warp, or else 0.
  __device__ void run(int block, Progress& progress, uint32_t buffers) const {
    if (threadIdx.x < kCopyWarps) progress.copied[threadIdx.x] = 0;
    if (threadIdx.x == 0) progress.cleared = 0, progress.refused = ~0u;
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < kCopyWarps) mbarrier::init(shared_address(&progress.loaded[threadIdx.x]), 1);
    tma::fence_shared();  // TMA completes on those barriers
#endif
    __syncthreads();
    if (threadIdx.x < 32 * kCopyWarps) copy(block, progress, buffers);
    if (threadIdx.x == 32 * kCopyWarps) watch(block, progress);
    if (threadIdx.x == 32 * (kCopyWarps + 1)) signal(block, progress);
    __syncwarp();
  }

 private:
  static constexpr int kLoadsInFlight = 8;
  static constexpr int64_t kBytesPerPass = 32 * kCopyWarps * kLoadsInFlight * sizeof(uint4);

  // A warp's share of a copy. Loads go to L2, since a running GEMM may have just written the source.
  template <class Word>
  __device__ static void copy_words(Address from, Address to, int64_t words, int warp, int warps) {
    constexpr int kBatch = 32 * kLoadsInFlight;
    for (int64_t first = int64_t(warp) * kBatch + threadIdx.x % 32; first < words; first += int64_t(warps) * kBatch) {
      const Word* source = reinterpret_cast<const Word*>(from) + first;
      Word* target = reinterpret_cast<Word*>(to) + first;
      const int left = min(words - first, int64_t(kBatch));
      Word held[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (32 * i < left) held[i] = __ldcg(source + 32 * i);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (32 * i < left) target[32 * i] = held[i];
      }
    }
  }

  // The same by one thread, through its buffer. The warps drift apart, so some load while others store.
  __device__ static void copy_by_tma(Address from, Address to, int64_t bytes, int warp, int warps, uint32_t buffer,
                                     uint32_t loaded, uint32_t& parity) {
#if __CUDA_ARCH__ >= 900
    const int64_t share = round_up(ceil_div(bytes, warps), 128), end = min(bytes, (warp + 1) * share);
    tma::fence_global();  // orders the acquires before TMA's accesses
    for (int64_t at = warp * share; at < end; at += kBufferBytes, parity ^= 1) {
      const int length = min(end - at, int64_t(kBufferBytes));
      tma::wait_until_read<0>();
      mbarrier::arrive_expecting(loaded, length);
      tma::load(buffer, reinterpret_cast<const void*>(from + at), length, loaded);
      mbarrier::wait(loaded, parity);
      tma::store(reinterpret_cast<void*>(to + at), buffer, length);
    }
    tma::wait_until_written();
    tma::fence_global();  // and its writes before the release
#endif
  }

  // Until `body` gives false.
  template <class Body>
  __device__ void for_each_piece(int block, Body body) const {
    uint32_t piece = 0;
    for (int part = 0; part < parts_; ++part) {
      for (int i = block % teams_; i < transfers_.count; i += teams_) {
        if (!body(piece++, part, transfers_.at[i])) return;
      }
    }
  }

  __device__ static bool is_cleared(const Progress& progress, uint32_t piece) {
    await_published(&progress.cleared, piece + 1);
    return piece < *static_cast<const volatile uint32_t*>(&progress.refused);
  }

  __device__ void watch(int block, Progress& progress) const {
    for_each_piece(block, [&](uint32_t piece, int part, const Transfer& t) {
      const bool ready =
          (part > 0 || flags_.await_credit(t.peer)) && (t.awaited == 0 || flags_.await_chunk(part, t.peer, t.awaited));
      if (!ready) progress.refused = piece;
      if (ns_per_byte_ > 0) progress.since[piece] = nanoseconds();
      publish(&progress.cleared, piece + 1);  // passes the acquires on to the copying warps
      return ready;
    });
  }

  __device__ void copy(int block, Progress& progress, uint32_t buffers) const {
    const int own = threadIdx.x / 32, warp = block / teams_ * kCopyWarps + own, warps = members_ * kCopyWarps;
    uint32_t parity = 0;
    for_each_piece(block, [&](uint32_t piece, int part, const Transfer& t) {
      if (!is_cleared(progress, piece)) return false;
      const Address from = t.from + part * part_stride_, to = t.to + part * t.bytes;
      const int64_t wide = (from | to) % sizeof(uint4) ? 0 : t.bytes / sizeof(uint4), done = wide * sizeof(uint4);
      if (!buffers) {
        copy_words<uint4>(from, to, wide, warp, warps);
      } else if (threadIdx.x % 32 == 0) {
        copy_by_tma(from, to, done, warp, warps, buffers + own * kBufferBytes, shared_address(&progress.loaded[own]),
                    parity);
      }
      copy_words<uint8_t>(from + done, to + done, t.bytes - done, warp, warps);
      __syncwarp();  // orders the warp's writes before its first thread's release
      if (threadIdx.x % 32 == 0) publish(&progress.copied[own], piece + 1);
      return true;
    });
  }

  // All of a rank's pushes share it, so each piece books the next stretch of its time.
  __device__ void cross_emulated_link(uint64_t since, int64_t bytes) const {
    const auto booked = reinterpret_cast<unsigned long long*>(&flags_.health->link_free);
    const uint64_t lasts = bytes * ns_per_byte_;
    atomicMax(booked, since);
    for (const uint64_t due = atomicAdd(booked, lasts) + lasts; nanoseconds() < due;) {}
  }

  // The counter passes every block's writes to the last block, whose fence releases them all to the peer.
  __device__ void signal(int block, Progress& progress) const {
    int64_t unflagged = 0;
    for_each_piece(block, [&](uint32_t piece, int part, const Transfer& t) {
      if (!is_cleared(progress, piece)) return false;
      unflagged += t.bytes;
      if (!t.flag) return true;
      const int64_t bytes = unflagged;
      unflagged = 0;
      const uint64_t stamp = flags_.stamp(parts_ - 1 - part);
      for (const uint32_t& copied : progress.copied) await_published(&copied, piece + 1);
      uint64_t* finished = &flags_.lane->pushed[part][t.peer];
      if (members_ > 1 && count_in(finished) < members_ - 1) return true;
      *finished = 0;
      asm volatile("fence.acq_rel.sys;" ::: "memory");
      if (ns_per_byte_ > 0) cross_emulated_link(progress.since[piece], bytes);
      store_relaxed(reinterpret_cast<uint64_t*>(t.flag), stamp);
      return true;
    });
  }

  Flags flags_;
  int parts_, teams_, members_;
  int64_t part_stride_;
  float ns_per_byte_;
  Transfers transfers_;
};

}  // namespace distfp8
