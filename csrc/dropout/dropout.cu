#include "common/grid.cuh"
#include "common/pack.cuh"
#include "dropout/api.h"

namespace distfp8 {

constexpr int kDropoutThreads = 256, kDropoutPacks = 2;
constexpr int kDropoutStep = kDropoutThreads * kPack, kDropoutBlock = kDropoutStep * kDropoutPacks;

// The value at `index` of the SplitMix64 sequence that starts from `key`.
__device__ inline uint64_t random_bits(uint64_t key, uint64_t index) {
  uint64_t z = key + index * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// Without a residual, that reader has no data.
template <class T>
__global__ void __launch_bounds__(kDropoutThreads) dropout_kernel(Reader<T> x, Reader<T> residual, T* out,
                                                                  const uint64_t* seed, uint64_t subsequence,
                                                                  uint32_t threshold, float gain) {
  const int64_t start = int64_t(blockIdx.x) * kDropoutBlock + threadIdx.x * kPack;
  const int64_t end = int64_t(blockIdx.x + 1) * kDropoutBlock;
  follow_previous_kernel();
  const uint64_t drawn = *seed;
  Pack<T> in[kDropoutPacks], added[kDropoutPacks] = {};
  if (x.covers(1, end) && residual.covers(1, end)) {
#pragma unroll
    for (int r = 0; r < kDropoutPacks; ++r) {
      in[r] = x.whole(0, start + r * kDropoutStep);
      if (residual.data) added[r] = residual.whole(0, start + r * kDropoutStep);
    }
  } else {
#pragma unroll
    for (int r = 0; r < kDropoutPacks; ++r) {
      in[r] = x.clipped(0, start + r * kDropoutStep);
      if (residual.data) added[r] = residual.clipped(0, start + r * kDropoutStep);
    }
  }
  const uint64_t key = random_bits(drawn, subsequence);
#pragma unroll
  for (int r = 0; r < kDropoutPacks; ++r) {
    const uint64_t first = start + r * kDropoutStep;
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const uint32_t draw = random_bits(key, first / 4 + i / 4) >> (i % 4 * 16) & 0xffff;
      values[i] = __fmul_rn(in[r][i], draw >= threshold ? gain : 0.f);
      if (residual.data) values[i] += added[r][i];
    }
    store_clipped(out, first, x.columns, values);
  }
}

void dropout(Matrix x, Address residual, Address out, Address seed, int64_t subsequence, uint32_t threshold, float gain,
             Stream stream) {
  if (x.columns == 0) return;
  const OnStream on(stream);
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    FittedKernel(dropout_kernel<T>, kDropoutThreads, 0, on)
        .launch(ceil_div(x.columns, kDropoutBlock), Reader<T>(x), Reader<T>({residual, x.type, 1, x.columns, 0}),
                reinterpret_cast<T*>(out), reinterpret_cast<const uint64_t*>(seed), subsequence, threshold, gain);
  });
}

}  // namespace distfp8
