// Access to [batch, tokens, heads, channels], and the numbers that the byte kernels share.
#pragma once

#include "attention/api.h"
#include "common/pack.cuh"

namespace distfp8 {

__device__ inline int64_t offset(const Heads& x, int64_t entry, int64_t token, int64_t head) {
  return entry * x.batch_stride + token * x.token_stride + head * x.head_stride;
}

// Reads the first head, and is aligned only if every head is.
template <class T>
Reader<T> head_reader(const Heads& x) {
  return Reader<T>({x.data, x.type, 2, x.channels, x.batch_stride | x.token_stride | x.head_stride});
}

// For each query head, as in distfp8/ops/attention/quantized.py.
struct Factors {
  float score, weight_gradient, expectation, results[3];
};

// An integer score s, with these bits added, reads as the float kShift + s. That is cheaper than a conversion.
constexpr uint32_t kShiftBits = 0x4b400000;
constexpr float kShift = 12582912.f;
constexpr uint32_t kHidden = 0xff800000 - kShiftBits;  // reads as -Inf, and is below every score
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kForwardBits = 8, kBackwardBits = 15;  // by which weights are raised before they are rounded

}  // namespace distfp8
