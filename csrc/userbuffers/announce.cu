// The start of a message that travels by NVSHMEM's puts.
#include "common/flags.cuh"
#include "userbuffers/api.h"

namespace distfp8 {

// Puts that are queued cannot be called off, so after a failed wait the stamp is one that no signal makes valid.
__global__ void announce_kernel(Flags flags, int peer, int64_t awaited) {
  const bool ready = flags.await_credit(peer) && (awaited == 0 || flags.await_chunk(0, peer, awaited));
  flags.lane->stamp = ready ? flags.stamp(1) : 0;
}

void announce(Lease lease, int peer, int64_t awaited, Stream stream) {
  const OnStream on(stream);
  announce_kernel<<<1, 1, 0, on.stream>>>(Flags(lease), peer, awaited);
  check(cudaGetLastError(), "announce");
}

}  // namespace distfp8
