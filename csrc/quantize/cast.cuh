// From FP32 values to FP8 bytes, under each rule of scaling.
#pragma once

#include <cuda_fp8.h>

#include "common/ptx.cuh"
#include "quantize/api.h"
#include "quantize/scale.cuh"
#include "quantize/sums.cuh"
#include "quantize/tile.cuh"

namespace distfp8 {

using Values = float[kPack];

__host__ __device__ inline bool in_blocks(ScaleRule rule) {
  return rule == ScaleRule::strips || rule == ScaleRule::squares;
}

template <class T>
__device__ void unpack(const Pack<T>& pack, Values& values) {
#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    // One instruction each, where the conversion of a word's upper half takes two.
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      values[j] = __uint_as_float(j % 2 ? pack.words[j / 2] & 0xffff0000 : pack.words[j / 2] << 16);
    } else {
      values[j] = pack[j];
    }
  }
}

__device__ inline float largest_of(const Values& values, float largest = 0) {
#pragma unroll
  for (int j = 0; j < kPack; ++j) largest = max_keeping_nan(largest, fabsf(values[j]));
  return largest;
}

// Magnitudes order as their bits do, with NaN last.
__device__ inline float largest_in_warp(float magnitude) {
  return __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(magnitude)));
}

// Sixteen lanes hold a strip of 128 values. All 32 call this.
__device__ inline float largest_in_strip(float magnitude) {
  const bool upper = threadIdx.x & 16;
  const float low = largest_in_warp(upper ? 0.f : magnitude), high = largest_in_warp(upper ? magnitude : 0.f);
  return upper ? high : low;
}

// All threads call this, and all get the result.
__device__ inline float largest_in_block(float magnitude) {
  __shared__ float of_warp[32];
  const unsigned lane = threadIdx.x % 32;
  magnitude = largest_in_warp(magnitude);
  __syncthreads();  // the last call's reads come before these writes
  if (lane == 0) of_warp[threadIdx.x / 32] = magnitude;
  __syncthreads();
  return largest_in_warp(lane < blockDim.x / 32 ? of_warp[lane] : 0.f);
}

// All threads call this. A measuring pass leaves one share of the amax per block, which needs no zeroed memory.
__device__ inline void report_amax(const CastJob& job, float largest) {
  const bool leaves_share = job.target.rule == ScaleRule::measure && job.target.value;
  if (!leaves_share && !job.record) return;
  const uint32_t bits = min(__float_as_uint(largest_in_block(largest)), kInfinityBits);
  if (threadIdx.x != 0) return;
  if (leaves_share) in_global<uint32_t>(job.target.value)[blockIdx.x] = bits;
  if (job.record) atomicMax(in_global<uint32_t>(job.record), bits);
}

struct ScalePair {
  float scale, inverse;
};

__device__ inline ScalePair scale_from_amax(float amax, Type type, float epsilon, bool power_of_two) {
  const float limit = type == Type::float8_e4m3fn ? 448.f : 57344.f;
  amax = max_keeping_nan(amax, epsilon);
  if (!power_of_two) {
    const float scale = current_scale(amax, limit, false);
    return {scale, __frcp_rn(scale)};
  }
  // Subtracting the bits borrows from the exponent just where the quotient's significand would fall below 1.
  constexpr int kOne = 127 << 23, kFarthest = 126 << 23;
  const int difference = usable(amax) ? __float_as_int(limit) - __float_as_int(amax) : 0;
  const int exponent = max(min(difference, kFarthest), -kFarthest) & ~0x7fffff;
  return {__int_as_float(kOne + exponent), __int_as_float(kOne - exponent)};
}

__device__ inline ScalePair scale_from_amax(float amax, const CastTarget& target) {
  return scale_from_amax(amax, target.type, target.epsilon, target.power_of_two);
}

// Block 0 writes a whole matrix's scale_inv. Its scale is the inverse of that inverse, so that a later cast which
// knows only the inverse gives the same bits.
__device__ inline float scale_from_inverse(float inverse, const CastTarget& target) {
  if (blockIdx.x == 0 && threadIdx.x == 0) *in_global<float>(target.scale_inv) = inverse;
  return __frcp_rn(inverse);
}

// Under the rules `stored` and `inverse`.
__device__ inline float given_scale(const CastTarget& target) {
  const float other = __frcp_rn(*in_global<const float>(target.value));
  return target.rule == ScaleRule::inverse ? other : scale_from_inverse(other, target);
}

// The one scale of a whole matrix. All threads call this.
__device__ inline float whole_scale(const CastTarget& target) {
  if (target.rule == ScaleRule::stored || target.rule == ScaleRule::inverse) return given_scale(target);
  const float* given = in_global<const float>(target.value);
  float largest = 0;
  if (target.rule == ScaleRule::amax) {
    largest = *given;
  } else {
#pragma unroll 1
    for (unsigned i = threadIdx.x, last = target.shares - 1; i <= last; i += 5 * blockDim.x) {
#pragma unroll
      for (int k = 0; k < 5; ++k) largest = fmaxf(largest, given[min(i + k * blockDim.x, last)]);  // all in flight
    }
    largest = largest_in_block(largest);
  }
  return scale_from_inverse(scale_from_amax(largest, target).inverse, target);
}

// The conversion to FP8 saturates, Inf included. NaN survives it.
__device__ inline void turn_inf_to_nan(Values& values) {
#pragma unroll
  for (int j = 0; j < kPack; ++j) values[j] = __fmaf_rn(values[j], 0.f, values[j]);
}

template <__nv_fp8_interpretation_t Format>
__device__ uint2 to_format(const Values& values) {
  __nv_fp8x2_storage_t pairs[kPack / 2];
#pragma unroll
  for (int j = 0; j < kPack / 2; ++j)
    pairs[j] = __nv_cvt_float2_to_fp8x2({values[2 * j], values[2 * j + 1]}, __NV_SATFINITE, Format);
  uint2 bytes;
  memcpy(&bytes, pairs, sizeof(bytes));
  return bytes;
}

// With one scale, or one for each value.
template <int Scales>
__device__ uint2 to_bytes(const Values& values, const float (&scales)[Scales], Type type) {
  Values products;
#pragma unroll
  for (int j = 0; j < kPack; ++j) products[j] = __fmul_rn(values[j], scales[j % Scales]);
  return type == Type::float8_e4m3fn ? to_format<__NV_E4M3>(products) : to_format<__NV_E5M2>(products);
}

template <__nv_fp8_interpretation_t Format>
__device__ void from_format(const Pack<uint8_t>& pack, Values& values) {
#pragma unroll
  for (int j = 0; j < kPack; j += 2) {
    const __nv_fp8x2_storage_t bits = pack.words[j / 4] >> j % 4 * 8;
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(bits, Format));
    values[j] = pair.x, values[j + 1] = pair.y;
  }
}

__device__ inline void widen(const Pack<uint8_t>& pack, Type type, Values& values) {
  type == Type::float8_e4m3fn ? from_format<__NV_E4M3>(pack, values) : from_format<__NV_E5M2>(pack, values);
}

// Raises a table's amax of column 8 x + j, at [j][x], to this thread's; or for a square, to that of all its warp has.
// A warp's halves have the same columns. One takes the even ones and the other the odd.
__device__ inline void pool_columns(const Tile& tile, Values& largest, bool square, uint32_t (&table)[kPack][kLanes]) {
  if (square) {
    const float most = largest_in_warp(largest_of(largest));
#pragma unroll
    for (int j = 0; j < kPack; ++j) largest[j] = most;
  }
  const int odd = tile.y % 2;
#pragma unroll
  for (int j = 0; j < kPack; j += 2) {
    const float other = __shfl_xor_sync(~0u, odd ? largest[j] : largest[j + 1], kLanes);
    const float most = max_keeping_nan(odd ? largest[j + 1] : largest[j], other);
    atomicMax(&table[j + odd][tile.x], __float_as_uint(most));
  }
}

__device__ inline void zero_from(int first, Values& values) {
#pragma unroll
  for (int j = 0; j < kPack; ++j) values[j] = j < first ? values[j] : 0.f;
}

// How many of the 8 places from `first` on lie before `end`.
__device__ inline int count_within(int64_t first, int64_t end) {
  return end - first >= kPack ? kPack : max(int(end - first), 0);
}

// The bytes of an FP8 row of so many values.
__device__ inline int64_t padded(int64_t length) { return (length + kRowAlignment - 1) & -kRowAlignment; }

// Rounds and writes the first `count` values.
template <class T>
__device__ void store_values(T* to, int count, const Values& values) {
  if (count == kPack && reinterpret_cast<Address>(to) % sizeof(uint4) == 0) {
    const auto word = [&](int k) {
      if constexpr (sizeof(T) == 4) return __float_as_uint(values[k]);
      else return pack_pair<T>(values[2 * k], values[2 * k + 1]);
    };
#pragma unroll
    for (int k = 0; k < int(sizeof(T)) * 2; k += 4)
      store_16_bytes(to + k, word(k), word(k + 1), word(k + 2), word(k + 3));
    return;
  }
#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    if (j < count) to[j] = T(values[j]);
  }
}

// The job of the pass that finds an amax or a norm's statistics.
inline CastJob begin_measuring(const CastJob& job, const OnStream& on) {
  CastJob first = job;
  first.target.rule = ScaleRule::measure;
  first.target.value = job.target.rule == ScaleRule::own_amax ? job.target.value : 0;
  first.record = job.target.rule == ScaleRule::measure ? job.record : 0;
  if (first.record) clear_total(first.record, on);
  return first;
}

// Whatever wrote a matrix has left its end in L2, and whatever reads the result starts at the beginning. So a first
// pass runs backwards, and a pass that follows one, for its amax, forwards.
inline bool runs_backwards(ScaleRule rule) { return rule != ScaleRule::amax && rule != ScaleRule::own_amax; }

}  // namespace distfp8
