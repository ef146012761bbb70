// See neighbour.py.
#include <cstdint>

constexpr int kThreads = 640, kRegisters = 96, kSharedBytes = 120 << 10, kCluster = 4;

struct Words {
  int64_t released;  // the latest ticket that may end
  int64_t expired;   // blocks that gave up instead
};

__device__ int64_t nanoseconds() {
  int64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// `ballast` is always null. Values that would have to last through the wait make the kernel take its registers.
__global__ void __maxnreg__(kRegisters) __cluster_dims__(kCluster)
    occupy(volatile Words* words, int64_t ticket, int64_t patience, volatile float* ballast) {
  float held[kRegisters] = {};
  if (ballast) {
#pragma unroll
    for (float& value : held) value = *ballast;
  }
  if (threadIdx.x == 0) {
    const int64_t deadline = nanoseconds() + patience;
    while (words->released < ticket && !words->expired && nanoseconds() < deadline) __nanosleep(500);
    if (words->released < ticket) words->expired = 1;
  }
  __syncthreads();
  if (ballast) {
#pragma unroll
    for (const float value : held) *ballast = value;
  }
}

extern "C" int start(int sms, Words* words, int64_t ticket, int64_t patience, cudaStream_t stream) {
  cudaFuncSetAttribute(occupy, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  occupy<<<sms, kThreads, kSharedBytes, stream>>>(words, ticket, patience, nullptr);
  return cudaGetLastError();
}
