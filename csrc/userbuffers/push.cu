// Pushes that are no part of a GEMM.
#include "common/grid.cuh"
#include "common/push.cuh"
#include "userbuffers/api.h"

namespace distfp8 {

constexpr int kAllBufferBytes = Push::kCopyWarps * Push::kBufferBytes;

__global__ void __launch_bounds__(Push::kThreads) push_kernel(const __grid_constant__ Push push, bool by_tma) {
  __shared__ Push::Progress progress;
  extern __shared__ __align__(128) uint8_t buffers[];
  push.run(blockIdx.x, progress, by_tma ? shared_address(buffers) : 0);
}

void push_by_kernel(Lease lease, std::vector<Transfer> transfers, Sending how, bool together, Stream stream) {
  const OnStream on(stream);
  const bool in_pairs = !together && on.attribute(cudaDevAttrClusterLaunch);
  const bool by_tma = in_pairs && fit_of(reinterpret_cast<const void*>(push_kernel), Push::kThreads, 0, on).can_await &&
                      on.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) > kAllBufferBytes + sizeof(Push::Progress);
  const Push push(lease, transfers, how, together ? transfers.size() : 1, in_pairs ? 2 : 1);
  // The GEMM beside us needs its SMs in pairs. Blocks scattered over many pairs would keep part of it out.
  cudaLaunchAttribute pairs = {cudaLaunchAttributeClusterDimension};
  pairs.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config = {
      unsigned(push.blocks()), Push::kThreads, size_t(by_tma * kAllBufferBytes), on.stream, &pairs, in_pairs};
  check(cudaLaunchKernelEx(&config, push_kernel, push, by_tma), "push");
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
