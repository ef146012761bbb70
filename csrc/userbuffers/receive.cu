// The receiver's half of the protocol. Each kernel is one warp, so that waiting never keeps a sender off the GPU.
// For the same reason, one that waits for a peer admits no kernel early.
#include <cuda.h>

#include "common/flags.cuh"
#include "common/grid.cuh"
#include "userbuffers/api.h"
#include "userbuffers/lease.cuh"

namespace distfp8 {

// Bytes of all ones are NaN in every floating-point format. The buffer is allocated in whole words.
__global__ void await_messages_kernel(Flags flags, uint32_t sources, Part part, uint4* buffer, int64_t words) {
  const int rank = threadIdx.x;
  await_previous_kernel();
  bool sound = !(sources >> rank & 1) || flags.await_message(rank, part.count - 1 - part.index);
  if (part.awaited && rank == part.own) sound &= flags.await_chunk(part.index, rank, part.awaited);
  if (__all_sync(~0u, sound)) return;
  for (int64_t i = threadIdx.x; i < words; i += kMaxRanks) buffer[i] = {~0u, ~0u, ~0u, ~0u};
}

void await_messages(Lease lease, uint32_t sources, Part part, Address buffer, int64_t bytes, Stream stream) {
  const OnStream on(stream);
  FittedKernel(await_messages_kernel, kMaxRanks, 0, on)
      .launch(1, Flags(lease), sources, part, reinterpret_cast<uint4*>(buffer), ceil_div(bytes, sizeof(uint4)));
}

// Needs no deadline: a GEMM that counts waits for nothing.
void await_counting(Lease lease, int chunk, Stream stream) {
  static const auto wait = driver_function<decltype(cuStreamWaitValue64)>("cuStreamWaitValue64");
  const OnStream on(stream);
  const Address count = lease.lane + offsetof(Lane, produced) + chunk * sizeof(uint64_t);
  if (wait(on.stream, count, 1, CU_STREAM_WAIT_VALUE_GEQ) != CUDA_SUCCESS)
    throw std::runtime_error("cuStreamWaitValue64 failed");
}

// The stream orders every reader of the buffer before this kernel.
__global__ void release_kernel(Flags flags, const __grid_constant__ Credits credits) {
  follow_previous_kernel();
  release_lease(flags, credits);
}

void release(Lease lease, std::vector<Address> credits, Stream stream) {
  const OnStream on(stream);
  FittedKernel(release_kernel, kMaxRanks, 0, on).launch(1, Flags(lease), Credits(credits));
}

}  // namespace distfp8
