// What a plan needs of a stream besides the product's kernels: events and copies.
#include <cstring>

#include "common/grid.cuh"
#include "userbuffers/api.h"

namespace distfp8 {

Event::Event(int device) {
  const OnStream on({device, 0});
  check(cudaEventCreateWithFlags(reinterpret_cast<cudaEvent_t*>(&handle), cudaEventDisableTiming), "cudaEventCreate");
}

// The runtime may have shut down before the interpreter lets go of a plan.
Event::~Event() {
  if (cudaEventDestroy(static_cast<cudaEvent_t>(handle)) != cudaSuccess) cudaGetLastError();
}

void record_event(std::shared_ptr<Event> event, Stream stream) {
  const OnStream on(stream);
  check(cudaEventRecord(static_cast<cudaEvent_t>(event->handle), on.stream), "cudaEventRecord");
}

void wait_event(std::shared_ptr<Event> event, Stream stream) {
  const OnStream on(stream);
  check(cudaStreamWaitEvent(on.stream, static_cast<cudaEvent_t>(event->handle), 0), "cudaStreamWaitEvent");
}

constexpr int kCopyThreads = 256, kWordsPerThread = 4;

// Unlike the runtime's copy, it can start while the kernel before it drains, and so can the next.
__global__ void __launch_bounds__(kCopyThreads) copy_kernel(uint4* to, const uint4* from, int64_t words) {
  const int64_t first = int64_t(blockIdx.x) * kCopyThreads * kWordsPerThread + threadIdx.x;
  uint4 held[kWordsPerThread];
  follow_previous_kernel();
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (first + i * kCopyThreads < words) held[i] = __ldcg(from + first + i * kCopyThreads);
  }
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (first + i * kCopyThreads < words) to[first + i * kCopyThreads] = held[i];
  }
}

void copy_bytes(Address to, Address from, int64_t bytes, Stream stream) {
  const auto target = reinterpret_cast<void*>(to), source = reinterpret_cast<void*>(from);
  if (stream.device < 0) return void(std::memmove(target, source, bytes));
  const OnStream on(stream);
  if ((to | from | bytes) % sizeof(uint4))
    return check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, on.stream), "cudaMemcpyAsync");
  const int64_t words = bytes / sizeof(uint4);
  FittedKernel(copy_kernel, kCopyThreads, 0, on)
      .launch(ceil_div(words, kCopyThreads * kWordsPerThread), static_cast<uint4*>(target),
              static_cast<const uint4*>(source), words);
}

}  // namespace distfp8
