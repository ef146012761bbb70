// The sender's half of the protocol.
#include <algorithm>

#include "common/flags.cuh"
#include "userbuffers/api.h"

namespace distfp8 {

constexpr int kPushThreads = 512;  // leaves registers on its SMs for sums
constexpr int kLoadsInFlight = 8;
constexpr int64_t kBytesPerPass = kPushThreads * kLoadsInFlight * sizeof(uint4);

struct Transfers {
  Transfer at[kMaxRanks];
  int count;

  explicit Transfers(const std::vector<Transfer>& list) : count(list.size()) {
    if (count > kMaxRanks) throw std::invalid_argument(std::to_string(count) + " transfers are too many for one push");
    std::copy(list.begin(), list.end(), at);
  }
};

// This block's share of the copy. Loads go to L2, since a running GEMM may have just written the source.
template <class Word>
__device__ void copy_words(Address from, Address to, int64_t words, int member, int members) {
  const int64_t share = round_up(ceil_div(words, members), 32), end = min(words, (member + 1) * share);
  const Word* source = reinterpret_cast<const Word*>(from);
  Word* target = reinterpret_cast<Word*>(to);
  int64_t i = member * share + threadIdx.x;
  for (; i + (kLoadsInFlight - 1) * kPushThreads < end; i += kLoadsInFlight * kPushThreads) {
    Word held[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) held[j] = __ldcg(source + i + j * kPushThreads);
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) target[i + j * kPushThreads] = held[j];
  }
  for (; i < end; i += kPushThreads) target[i] = __ldcg(source + i);
}

__device__ void copy_share(Address from, Address to, int64_t bytes, int member, int members) {
  const int64_t wide = (from | to) % sizeof(uint4) ? 0 : bytes / sizeof(uint4), done = wide * sizeof(uint4);
  copy_words<uint4>(from, to, wide, member, members);
  copy_words<uint8_t>(from + done, to + done, bytes - done, member, members);
}

// Holds flags back until their bytes could have crossed a link, which takes waiting messages back to back.
struct EmulatedLink {
  float ns_per_byte;  // 0 for a real link
  uint64_t free_at = 0;

  __device__ void take(int64_t bytes, bool was_waiting) {
    if (ns_per_byte > 0) free_at = (was_waiting ? free_at : max(free_at, nanoseconds())) + uint64_t(bytes * ns_per_byte);
  }

  // Time that a slow copy has lost is not made up.
  __device__ void copied() {
    if (ns_per_byte > 0) free_at = max(free_at, nanoseconds());
  }

  __device__ void finish() const {
    while (ns_per_byte > 0 && nanoseconds() < free_at) {}
  }
};

// The blocks form `teams`, and team i takes transfers i, i + teams, and so on.
__global__ void __maxnreg__(80)
    push_kernel(Flags flags, const __grid_constant__ Transfers transfers, int parts, int64_t part_stride, int teams,
                EmulatedLink link) {
  const int member = blockIdx.x / teams, members = gridDim.x / teams;
  for (int part = 0; part < parts; ++part) {
    for (int i = blockIdx.x % teams; i < transfers.count; i += teams) {
      const Transfer& t = transfers.at[i];
      bool ready = true;
      if (threadIdx.x == 0) {
        const bool produced = t.awaited == 0 || load_acquire(&flags.lane->produced[part][t.peer]) >= t.awaited;
        ready = (part > 0 || flags.await_credit(t.peer)) && (produced || flags.await_chunk(part, t.peer, t.awaited));
        link.take(t.bytes, produced && (part > 0 || i >= teams));
      }
      if (!__syncthreads_and(ready)) return;  // also orders thread 0's acquires before the block's accesses
      copy_share(t.from + part * part_stride, t.to + part * t.bytes, t.bytes, member, members);
      __syncthreads();  // orders the block's writes before thread 0's fence
      if (threadIdx.x == 0 && t.flag) {
        // The fence releases this block's writes to the counter. The last block acquires them all through it, and
        // its flag releases them to the peer.
        __threadfence_system();
        link.copied();
        auto* finished = reinterpret_cast<unsigned long long*>(&flags.lane->pushed[part][t.peer]);
        if (atomicAdd(finished, 1) == members - 1) {
          __threadfence_system();
          *finished = 0;
          const uint64_t stamp = flags.stamp(parts - 1 - part);
          link.finish();
          store_release(reinterpret_cast<uint64_t*>(t.flag), stamp);
        }
      }
    }
  }
}

void push_by_kernel(Lease lease, std::vector<Transfer> transfers, int parts, int64_t part_stride, int blocks,
                    bool together, float bytes_per_ns, Queue queue) {
  const OnQueue on(queue);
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
  const EmulatedLink link = {bytes_per_ns > 0 ? teams / bytes_per_ns : 0};
  check(cudaLaunchKernelEx(&config, push_kernel, Flags(lease), Transfers(transfers), parts, part_stride, teams, link), "push");
}

// Copies that are queued cannot be called off. So a peer whose credit never came is told that its buffer is
// no longer sound, and the stamp that follows the copies is one that no wait accepts.
__global__ void await_credits_kernel(Flags flags, const __grid_constant__ Transfers transfers) {
  bool ready = true;
  if (threadIdx.x < transfers.count && !(ready = flags.await_credit(transfers.at[threadIdx.x].peer))) {
    const Transfer& t = transfers.at[threadIdx.x];
    uint64_t* theirs = &reinterpret_cast<Health*>(t.health)->fault;  // PCIe has no atomics between peers
    if (load_relaxed(theirs) == 0) store_release(theirs, fault_word(Fault::gave_up, t.sender));
  }
  ready = __all_sync(~0u, ready);
  if (threadIdx.x == 0) flags.lane->stamp = ready ? flags.stamp() : 0;
}

__global__ void await_chunk_kernel(Flags flags, int chunk, int64_t elements) {
  if (!flags.await_chunk(0, chunk, elements)) flags.lane->stamp = 0;
}

// The flag is a copy too, so that a kernel which holds every SM cannot stall the sequence once it has begun.
void push_by_copy_engine(Lease lease, std::vector<Transfer> transfers, Queue queue) {
  const OnQueue on(queue);
  const Flags flags(lease);
  const auto copy = [&](Address to, Address from, int64_t bytes) {
    check(cudaMemcpyAsync(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes, cudaMemcpyDeviceToDevice, on.stream), "push");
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
