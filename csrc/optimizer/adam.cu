// Adam's update in one pass, for many tensors at a launch. A block takes a chunk of one of them.
#include <cmath>

#include "common/grid.cuh"
#include "optimizer/api.h"
#include "optimizer/run.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 256, kChunk = 8 * kThreads * kPack;
constexpr int kMostTensors = 60;  // that fit a launch's arguments
constexpr uint32_t kLow = 0xffff, kHalf = 0x8000;  // of the bits of an FP32 number that BF16 drops
// As in the reference.
constexpr uint32_t kWeightPerStep = 40503, kFirstPerStep = 27145, kSecondPerStep = 47975, kPerElement = 42321;

struct Batch {
  AdamTensors tensors[kMostTensors];
  unsigned first_blocks[kMostTensors];
  int count;
  AdamTypes types;
  float lr, eps, decay, coupled_decay;
  float betas[2], complements[2], logarithms[2];  // the last are -inf without bias correction
  Address rate, divisor;
};

// Good to 2 ulp, as the division is. Their exact forms would take a third of the instructions.
__device__ float quick_root(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// To BF16's values. A NaN's bits could carry over into a zero's.
__device__ float truncated(float value, uint32_t nudge) {
  return value == value ? __uint_as_float((__float_as_uint(value) + nudge) & ~kLow) : value;
}

// BF16 rounds stochastically, by a draw for the first element and the next ones that follow from it.
__device__ void store_unbiased(const Run& run, Values& values, uint32_t draw) {
  if (run.type() == Type::bfloat16) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = truncated(values[i], (draw + i * kPerElement) & kLow);
  }
  run.store(values);
}

// A weight that something else has changed overrules its master.
__device__ void refine(Values& weights, const Run& master, Type type) {
  Values exact;
  master.widen(exact);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (master.type() == Type::float32) {
      const float rounded = type == Type::float16 ? float(__half(exact[i])) : float(__nv_bfloat16(exact[i]));
      if (rounded == weights[i]) weights[i] = exact[i];
    } else if (weights[i] != 0 && isfinite(weights[i])) {
      weights[i] = __int_as_float(__float_as_int(weights[i]) + int16_t(master.half_word(i)));
    }
  }
}

__device__ void store_with_remainder(const Run& weight, const Run& master, Values& values) {
  uint32_t remainders[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i)
    remainders[i] = __float_as_uint(values[i]), values[i] = truncated(values[i], kHalf);
  weight.store(values), master.store_half_words(remainders);
}

template <bool Masters>
__global__ void __launch_bounds__(kThreads, Masters ? 2 : 3) adam_kernel(const __grid_constant__ Batch batch) {
  int number = 0;
  for (int end = batch.count; end - number > 1;) {
    const int middle = (number + end) / 2;
    (batch.first_blocks[middle] <= blockIdx.x ? number : end) = middle;
  }
  const AdamTensors& t = batch.tensors[number];
  const AdamTypes& types = batch.types;
  const int64_t start = int64_t(blockIdx.x - batch.first_blocks[number]) * kChunk, end = min(start + kChunk, t.count);
  follow_previous_kernel();
  const float step = *in_global<const float>(t.step), lr = batch.rate ? *in_global<const float>(batch.rate) : batch.lr;
  const float gain = batch.divisor ? 1 / *in_global<const float>(batch.divisor) : 1, kept = 1 - lr * batch.decay;
  const float stride = lr / -expm1f(step * batch.logarithms[0]), spread = rsqrtf(-expm1f(step * batch.logarithms[1]));
#pragma unroll 1
  for (int64_t first = start + threadIdx.x * kPack; first < end; first += kThreads * kPack) {
    const int count = count_within(first, end);
    Run weight(t.weight, types.weight, first, count), gradient(t.gradient, types.gradient, first, count);
    Run exp_avg(t.exp_avg, types.exp_avg, first, count), exp_avg_sq(t.exp_avg_sq, types.exp_avg_sq, first, count);
    Run master(t.master, types.remainder ? Type::float16 : Type::float32, first, count);
    weight.load(), gradient.load(), exp_avg.load(), exp_avg_sq.load();
    if (Masters) master.load();
    Values w, g, m, v;
    weight.widen(w), gradient.widen(g), exp_avg.widen(m), exp_avg_sq.widen(v);
    if (Masters) refine(w, master, types.weight);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float slope = batch.coupled_decay ? fmaf(w[i], batch.coupled_decay, g[i] * gain) : g[i] * gain;
      m[i] = fmaf(m[i], batch.betas[0], batch.complements[0] * slope);
      v[i] = fmaf(v[i], batch.betas[1], batch.complements[1] * slope * slope);
      w[i] = fmaf(-stride, __fdividef(m[i], fmaf(quick_root(v[i]), spread, batch.eps)), w[i] * kept);
    }
    const uint32_t place = uint32_t(first) * kPerElement, steps = step;
    store_unbiased(exp_avg, m, place + steps * kFirstPerStep);
    store_unbiased(exp_avg_sq, v, place + steps * kSecondPerStep);
    if (!Masters) store_unbiased(weight, w, place + steps * kWeightPerStep);
    else if (types.remainder) store_with_remainder(weight, master, w);
    else weight.store(w), master.store(w);
  }
}

}  // namespace

void adam(std::vector<AdamTensors> tensors, AdamTypes types, AdamSettings settings, Stream stream) {
  const OnStream on(stream);
  Batch batch = {};
  batch.types = types, batch.lr = settings.lr, batch.eps = settings.eps;
  (settings.decoupled ? batch.decay : batch.coupled_decay) = settings.weight_decay;
  batch.rate = settings.rate, batch.divisor = settings.divisor;
  for (int i = 0; i < 2; ++i) {
    const double beta = i ? settings.beta2 : settings.beta1;
    batch.betas[i] = beta, batch.complements[i] = 1 - beta;
    batch.logarithms[i] = settings.bias_correction ? std::log(beta) : -INFINITY;
  }
  const FittedKernel kernel(tensors.at(0).master ? adam_kernel<true> : adam_kernel<false>, kThreads, 0, on);
  for (size_t next = 0; next < tensors.size();) {
    unsigned blocks = 0;
    for (batch.count = 0; batch.count < kMostTensors && next < tensors.size(); ++batch.count, ++next) {
      batch.tensors[batch.count] = tensors[next], batch.first_blocks[batch.count] = blocks;
      blocks += ceil_div(tensors[next].count, kChunk);
    }
    kernel.launch(blocks, batch);
  }
}

}  // namespace distfp8
