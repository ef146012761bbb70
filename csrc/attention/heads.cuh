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
__host__ __device__ Reader<T> head_reader(const Heads& x) {
  return Reader<T>({x.data, x.type, 2, x.head_dim, x.batch_stride | x.token_stride | x.head_stride});
}

// The shares of two softmaxes in their union, from their log-sum-exps.
struct Merge {
  float kept, added, lse;

  __device__ Merge(float before, float theirs) {
    // Two empty rows would give NaN, and any weights will do for their zeros.
    const float lead = before == theirs ? 0.f : theirs - before, minor = expf(-fabsf(lead));
    kept = (lead > 0 ? minor : 1.f) / (1 + minor), added = (lead > 0 ? 1.f : minor) / (1 + minor);
    lse = fmaxf(before, theirs) + log1pf(minor);
  }
};

constexpr int kWidest = 256;

__device__ inline float* row_in(const Table& table, int sequence, int head) {
  return reinterpret_cast<float*>(table.data) + sequence * table.stride + head * table.row;
}

// These two are as in distfp8/kernels/attention/quantized_scales.py. Each array has 128 or 256 channels.
struct Ranges {
  float *square, *typical, *high, *low, *centre, *negated_centre;

  __host__ __device__ static int channels(const Table& table) { return (table.row - 2) / 4; }

  __device__ Ranges(const Table& table, int sequence, int head) {
    const int each = channels(table);
    square = row_in(table, sequence, head), typical = square + 1;
    high = typical + 1, low = high + each, centre = low + each, negated_centre = centre + each;
  }
};

struct alignas(16) HeadScales {
  float query_step, key_step, value_step, output_step, longest_value, score, fixed_score;
  float query_gain, key_gain, group_step;
  float gradient_step, weight_gradient, expectation, results[3];

  __device__ static HeadScales& of(const Table& table, int sequence, int head) {
    return *reinterpret_cast<HeadScales*>(row_in(table, sequence, head));
  }

  __device__ float* value_centre() { return reinterpret_cast<float*>(this + 1); }
  __device__ float* key_centre(const Table& table) { return value_centre() + channels(table); }
  __device__ float* balance(const Table& table) { return value_centre() + 2 * channels(table); }
  __device__ static unsigned channels(const Table& table) { return (table.row - sizeof(HeadScales) / 4) / 3u; }
};

// A float's bits rise almost as its logarithm does. So an integer score, times a slope and read as a float, is a
// weight: exact at whole bits of the logit, and on the chord in between, which on average is so many bits too high.
constexpr float kChordExcess = 0.0572f;
constexpr float kSlopeOfABit = 1 << 23;  // in FP32
constexpr int kLargestScore = 1 << 22;
constexpr uint32_t kHidden = 0x80800000;  // stays negative under any offset that a score is given
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kForwardBits = 15.7f;  // that E4M3's bytes span
constexpr float kBackwardBits = 15;    // by which weights are raised before they are rounded

// A query's summaries. The first, an int32, takes its scores to the exponents of raised weights, and the last does so
// for its logits, counted in `kExponentSpan`s from `kLeastExponent`.
enum Summary { kScoreOffset, kExpectation, kLogitOffset, kSummaries };
constexpr float kLeastExponent = 15, kExponentSpan = 128;  // from far below E5M2's range, to a weight of 2

}  // namespace distfp8
