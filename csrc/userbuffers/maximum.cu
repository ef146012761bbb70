// A whole lease in one launch of one warp, for the few values of an amax: send, wait, take the maximum, and release.
#include "common/grid.cuh"
#include "common/push.cuh"
#include "userbuffers/api.h"
#include "userbuffers/lease.cuh"

namespace distfp8 {

// Thread i looks after transfer i and its peer. All threads copy and compare.
__global__ void maximum_kernel(Flags flags, const __grid_constant__ Transfers transfers, float* values, int count,
                               const float* slots, const __grid_constant__ Credits credits) {
  const bool has_peer = threadIdx.x < transfers.count;
  const Transfer& own = transfers.at[has_peer ? threadIdx.x : 0];
  await_previous_kernel();
  // A peer that has room is served even if another has none, so that it blames the right rank.
  const uint32_t cleared = __ballot_sync(~0u, has_peer && flags.await_credit(own.peer));
  __syncwarp();  // passes each acquired credit on to the threads that write to that peer
  for (int t = 0; t < transfers.count; ++t) {
    if (!(cleared >> t & 1)) continue;
    for (int i = threadIdx.x; i < count; i += kMaxRanks) reinterpret_cast<float*>(transfers.at[t].to)[i] = values[i];
  }
  __syncwarp();  // orders the warp's writes before each thread's release
  if (cleared >> threadIdx.x & 1) store_release(reinterpret_cast<uint64_t*>(own.flag), flags.stamp());
  const bool sound = __all_sync(~0u, !has_peer || flags.await_message(own.peer));
  admit_next_kernel();  // now that nothing is waited for
  __syncwarp();  // passes each acquired message on to the threads that read it
  for (int i = threadIdx.x; i < count; i += kMaxRanks) {
    float largest = values[i];
    for (int t = 0; t < transfers.count; ++t) {
      const float theirs = *static_cast<const volatile float*>(slots + transfers.at[t].peer * count + i);
      largest = theirs > largest || theirs != theirs ? theirs : largest;
    }
    values[i] = sound ? largest : __uint_as_float(~0u);
  }
  __syncwarp();  // orders the warp's reads of the slots before each thread's credit
  release_lease(flags, credits);
}

void maximum(Lease lease, std::vector<Transfer> transfers, Address values, int count, Address slots,
             std::vector<Address> credits, Stream stream) {
  const OnStream on(stream);
  FittedKernel(maximum_kernel, kMaxRanks, 0, on)
      .launch(1, Flags(lease), Transfers(transfers), reinterpret_cast<float*>(values), count,
              reinterpret_cast<const float*>(slots), Credits(credits));
}

}  // namespace distfp8
