// From magnitudes to scales.
#pragma once

#include "common/launch.cuh"

namespace distfp8 {

constexpr uint32_t kInfinityBits = 0x7f800000;

// Magnitudes order as their bits do, and NaN sorts above Inf, so an integer maximum drops neither.
__device__ inline uint32_t magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }

// Every thread of the block calls this; thread 0 gets the result.
template <int Threads>
__device__ uint32_t block_maximum(uint32_t bits) {
  __shared__ uint32_t of_warp[Threads / 32];
  bits = __reduce_max_sync(~0u, bits);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = bits;
  __syncthreads();
  if (threadIdx.x < 32) bits = __reduce_max_sync(~0u, threadIdx.x < Threads / 32 ? of_warp[threadIdx.x] : 0);
  return bits;
}

__device__ inline bool usable(float amax) { return amax > 0 && __float_as_uint(amax) < kInfinityBits; }

// Bounded so that both the scale and its inverse are normal numbers.
__device__ inline float scale_for(float amax, float limit) {
  return fmaxf(fminf(__fdiv_rn(limit, amax), 0x1p126f), 0x1p-126f);
}

__device__ inline float current_scale(float amax, float limit, bool power_of_two) {
  const float scale = usable(amax) ? scale_for(amax, limit) : 1.f;
  return power_of_two ? __uint_as_float(__float_as_uint(scale) & kInfinityBits) : scale;
}

// The conversion to FP8 saturates, Inf included. Adding x * 0 first turns Inf into NaN, which survives.
__device__ inline float scaled(float x, float scale) { return __fmaf_rn(x, 0.f, __fmul_rn(x, scale)); }

}  // namespace distfp8
