// What a stream does before and after it waits for NCCL, so that the host can put a deadline on that wait.
#include "common/flags.cuh"
#include "userbuffers/api.h"

namespace distfp8 {

// In pinned memory, which the host reads and writes without a CUDA call. userbuffers/transports/watch.py mirrors it.
struct Watch {
  unsigned long long begun, ended;  // waits, on any stream
  uint64_t given_up;                // set by the host well before it aborts NCCL
};

Address new_watch(int device) {
  const OnStream on({device, 0});
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // a group's first transfer may be in a capture
  check(cudaThreadExchangeStreamCaptureMode(&mode), "new_watch");
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, sizeof(Watch), cudaHostAllocPortable | cudaHostAllocMapped);
  check(cudaThreadExchangeStreamCaptureMode(&mode), "new_watch");
  check(status, "cudaHostAlloc");
  *static_cast<Watch*>(memory) = {};
  return reinterpret_cast<Address>(memory);
}

__global__ void begin_wait_kernel(Watch* watch) { atomicAdd(&watch->begun, 1); }

// Bytes of all ones are NaN in every floating-point format.
__global__ void end_wait_kernel(Watch* watch, uint8_t* output, int64_t bytes, bool last) {
  if (last && threadIdx.x == 0) atomicAdd(&watch->ended, 1);
  if (!load_relaxed(&watch->given_up)) return;
  for (int64_t i = threadIdx.x; i < bytes; i += blockDim.x) output[i] = 0xff;
}

void begin_wait(Address watch, Stream stream) {
  const OnStream on(stream);
  begin_wait_kernel<<<1, 1, 0, on.stream>>>(reinterpret_cast<Watch*>(watch));
  check(cudaGetLastError(), "begin_wait");
}

void end_wait(Address watch, std::vector<std::pair<Address, int64_t>> outputs, Stream stream) {
  const OnStream on(stream);
  if (outputs.empty()) outputs.emplace_back(0, 0);
  for (const auto& output : outputs) {
    end_wait_kernel<<<1, 32, 0, on.stream>>>(reinterpret_cast<Watch*>(watch), reinterpret_cast<uint8_t*>(output.first),
                                             output.second, &output == &outputs.back());
  }
  check(cudaGetLastError(), "end_wait");
}

}  // namespace distfp8
