// A token of Q or K that does not fit its head's shared step marks its own in its first eight bytes.
// distfp8/kernels/attention/quantized_tokens.py is the reference.
#pragma once

#include "attention/heads.cuh"

namespace distfp8 {

constexpr int kFarthest = 32;     // bits between a token's own step and the shared one
constexpr int kMarkBias = 64;     // of the exponent in a mark
constexpr float kLeastFill = 24;  // of INT8's 127, for a token that takes the shared step

__device__ inline float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

// Bit i is the last of the token's byte i.
__device__ inline uint32_t mark_of(int exponent) { return 2 * (exponent + kMarkBias) + 1; }

__device__ inline bool has_own_step(uint8_t first_byte) { return first_byte & 1; }

// The token's step, in shared steps.
__device__ inline float step_of(uint2 first_bytes) {
  const uint32_t low = __dp4a(first_bytes.x & 0x01010101u, 0x04020100u, 0u);
  const int biased = __dp4a(first_bytes.y & 0x01010101u, 0x40201008u, low);
  return has_own_step(first_bytes.x) ? power_of_two(biased - kMarkBias) : 1.f;
}

}  // namespace distfp8
