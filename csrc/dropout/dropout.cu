#include "common/pack.cuh"
#include "dropout/api.h"

namespace distfp8 {

constexpr int kDropoutThreads = 256;

// The value at `index` of the SplitMix64 sequence that starts from `key`.
__device__ inline uint64_t random_bits(uint64_t key, uint64_t index) {
  uint64_t z = key + index * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

template <class T>
__global__ void __launch_bounds__(kDropoutThreads)
    dropout_kernel(Reader<T> x, T* out, const uint64_t* seed, uint64_t stream, uint32_t threshold, float gain) {
  const int64_t first = (int64_t(blockIdx.x) * kDropoutThreads + threadIdx.x) * kPack;
  const Pack<T> in = x.clipped(0, first);
  float values[kPack];
  const uint64_t key = random_bits(*seed, stream);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const uint32_t draw = random_bits(key, first / 4 + i / 4) >> (i % 4 * 16) & 0xffff;
    values[i] = in[i] * (draw >= threshold ? gain : 0.f);
  }
  store_clipped(out, first, x.columns, values);
}

void dropout(Matrix x, Address out, Address seed, int64_t stream, uint32_t threshold, float gain, Queue queue) {
  if (x.columns == 0) return;
  const OnQueue on(queue);
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    dropout_kernel<<<ceil_div(x.columns, kDropoutThreads * kPack), kDropoutThreads, 0, on.stream>>>(
        Reader<T>(x), reinterpret_cast<T*>(out), reinterpret_cast<const uint64_t*>(seed), stream, threshold, gain);
  });
  check(cudaGetLastError(), "dropout");
}

}  // namespace distfp8
