// The sender's half of the protocol.
#include <algorithm>

#include "common/flags.cuh"
#include "userbuffers/api.h"
#include "userbuffers/lease.cuh"

namespace distfp8 {

constexpr int kCopyWarps = 16;
constexpr int kPushThreads = 32 * (kCopyWarps + 2);
constexpr int kLoadsInFlight = 8;
constexpr int64_t kBytesPerPass = 32 * kCopyWarps * kLoadsInFlight * sizeof(uint4);

// A warp's share of a copy. Loads go to L2, since a running GEMM may have just written the source.
template <class Word>
__device__ void copy_words(Address from, Address to, int64_t words, int warp, int warps) {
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

// What a block's warps tell each other. A piece is one part of one transfer.
struct Progress {
  uint32_t cleared;             // pieces that may be copied
  uint32_t refused;             // the first piece that never may, and so ends the push
  uint32_t copied[kCopyWarps];  // pieces that each warp has done its share of
  uint64_t due[kMaxParts * kMaxRanks];  // when each would have crossed an emulated link
};

// One warp waits ahead of the copies and another signals behind them, so the copying never pauses for a fence.
// The blocks form `teams`, and team i takes transfers i, i + teams, and so on.
struct Push {
  Flags flags;
  Transfers transfers;
  int parts;
  int64_t part_stride;
  int teams;
  float ns_per_byte;

  __device__ int member() const { return blockIdx.x / teams; }
  __device__ int members() const { return gridDim.x / teams; }

  // Until `body` gives false.
  template <class Body>
  __device__ void for_each_piece(Body body) const {
    uint32_t piece = 0;
    for (int part = 0; part < parts; ++part) {
      for (int i = blockIdx.x % teams; i < transfers.count; i += teams) {
        if (!body(piece++, part, transfers.at[i])) return;
      }
    }
  }

  __device__ static bool is_cleared(const Progress& progress, uint32_t piece) {
    await_published(&progress.cleared, piece + 1);
    return piece < *static_cast<const volatile uint32_t*>(&progress.refused);
  }

  __device__ void watch(Progress& progress) const {
    uint64_t link_free = 0;
    for_each_piece([&](uint32_t piece, int part, const Transfer& t) {
      const bool ready =
          (part > 0 || flags.await_credit(t.peer)) && (t.awaited == 0 || flags.await_chunk(part, t.peer, t.awaited));
      if (!ready) progress.refused = piece;
      if (ns_per_byte > 0)
        progress.due[piece] = link_free = max(link_free, nanoseconds()) + uint64_t(t.bytes * ns_per_byte);
      publish(&progress.cleared, piece + 1);  // passes the acquires on to the copying warps
      return ready;
    });
  }

  __device__ void copy(Progress& progress, int warp) const {
    for_each_piece([&](uint32_t piece, int part, const Transfer& t) {
      if (!is_cleared(progress, piece)) return false;
      const Address from = t.from + part * part_stride, to = t.to + part * t.bytes;
      const int64_t wide = (from | to) % sizeof(uint4) ? 0 : t.bytes / sizeof(uint4), done = wide * sizeof(uint4);
      copy_words<uint4>(from, to, wide, member() * kCopyWarps + warp, members() * kCopyWarps);
      copy_words<uint8_t>(from + done, to + done, t.bytes - done, member() * kCopyWarps + warp, members() * kCopyWarps);
      __syncwarp();  // orders the warp's writes before its first thread's release
      if (threadIdx.x % 32 == 0) publish(&progress.copied[warp], piece + 1);
      return true;
    });
  }

  // The counter passes every block's writes to the last block, whose fence releases them all to the peer.
  __device__ void signal(Progress& progress) const {
    for_each_piece([&](uint32_t piece, int part, const Transfer& t) {
      if (!is_cleared(progress, piece)) return false;
      if (!t.flag) return true;
      const uint64_t stamp = flags.stamp(parts - 1 - part);
      for (const uint32_t& copied : progress.copied) await_published(&copied, piece + 1);
      uint64_t* finished = &flags.lane->pushed[part][t.peer];
      if (members() > 1 && count_in(finished) < members() - 1) return true;
      *finished = 0;
      asm volatile("fence.acq_rel.sys;" ::: "memory");
      while (ns_per_byte > 0 && nanoseconds() < progress.due[piece]) {}
      store_relaxed(reinterpret_cast<uint64_t*>(t.flag), stamp);
      return true;
    });
  }
};

__global__ void __maxnreg__(64) push_kernel(const __grid_constant__ Push push) {
  __shared__ Progress progress;
  if (threadIdx.x < kCopyWarps) progress.copied[threadIdx.x] = 0;
  if (threadIdx.x == 0) progress.cleared = 0, progress.refused = ~0u;
  __syncthreads();
  if (threadIdx.x < 32 * kCopyWarps) push.copy(progress, threadIdx.x / 32);
  if (threadIdx.x == 32 * kCopyWarps) push.watch(progress);
  if (threadIdx.x == 32 * (kCopyWarps + 1)) push.signal(progress);
}

void push_by_kernel(Lease lease, std::vector<Transfer> transfers, int parts, int64_t part_stride, int blocks,
                    bool together, float bytes_per_ns, Stream stream) {
  const OnStream on(stream);
  const int teams = together ? transfers.size() : 1;
  int64_t longest = 0;
  for (const Transfer& t : transfers) longest = std::max(longest, t.bytes);
  const int members = std::clamp<int64_t>(ceil_div(longest, kBytesPerPass), 1, std::max(1, blocks / teams));
  cudaLaunchConfig_t config = {unsigned(teams * members), kPushThreads, 0, on.stream};
  // The GEMM beside us needs its SMs in pairs. Blocks scattered over many pairs would keep part of it out.
  cudaLaunchAttribute pairs = {cudaLaunchAttributeClusterDimension};
  pairs.val.clusterDim = {2, 1, 1};
  if (!together && on.attribute(cudaDevAttrClusterLaunch)) {
    config.gridDim = round_up(members, 2), config.attrs = &pairs, config.numAttrs = 1;
  }
  const Push push = {
      Flags(lease), Transfers(transfers), parts, part_stride, teams, bytes_per_ns > 0 ? teams / bytes_per_ns : 0};
  check(cudaLaunchKernelEx(&config, push_kernel, push), "push");
}

// Copies that are queued cannot be called off. So a peer whose credit never came is told that its buffer is
// no longer sound, and the stamp that follows the copies is one that no wait accepts.
__global__ void await_credits_kernel(Flags flags, const __grid_constant__ Transfers transfers) {
  bool ready = true;
  if (threadIdx.x < transfers.count && !(ready = flags.await_credit(transfers.at[threadIdx.x].peer))) {
    const Transfer& t = transfers.at[threadIdx.x];
    uint64_t* theirs = &reinterpret_cast<Health*>(t.health)->fault;  // PCIe has no atomics between peers
    const uint64_t ours = load_relaxed(&flags.health->fault);  // a third rank's silence is what holds the peer up too
    const bool shared = Fault(ours >> 8) == Fault::never_sent && int(ours & 0xff) != t.peer;
    if (load_relaxed(theirs) == 0) store_release(theirs, shared ? ours : fault_word(Fault::gave_up, t.sender));
  }
  ready = __all_sync(~0u, ready);
  if (threadIdx.x == 0) flags.lane->stamp = ready ? flags.stamp() : 0;
}

__global__ void await_chunk_kernel(Flags flags, int chunk, int64_t elements) {
  if (!flags.await_chunk(0, chunk, elements)) flags.lane->stamp = 0;
}

// The flag is a copy too, so that a kernel which holds every SM cannot stall the sequence once it has begun.
void push_by_copy_engine(Lease lease, std::vector<Transfer> transfers, Stream stream) {
  const OnStream on(stream);
  const Flags flags(lease);
  const auto copy = [&](Address to, Address from, int64_t bytes) {
    check(cudaMemcpyAsync(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes, cudaMemcpyDeviceToDevice,
                          on.stream),
          "push");
  };
  await_credits_kernel<<<1, kMaxRanks, 0, on.stream>>>(flags, Transfers(transfers));
  for (const Transfer& t : transfers) {
    if (t.awaited) await_chunk_kernel<<<1, 1, 0, on.stream>>>(flags, t.peer, t.awaited);
    if (t.bytes) copy(t.to, t.from, t.bytes);
    if (t.flag) copy(t.flag, lease.lane + offsetof(Lane, stamp), sizeof(uint64_t));
  }
  check(cudaGetLastError(), "push");
}

}  // namespace distfp8
