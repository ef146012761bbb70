// From ranges to scales; distfp8/kernels/attention/quantized.py is the reference, and gives the reasons.
// A block takes one query head, and a thread one channel.
#include "attention/heads.cuh"
#include "common/grid.cuh"
#include "quantize/scale.cuh"

namespace distfp8 {
namespace {

constexpr float kTiny = 0x1p-126f;

__device__ float found(float pooled) { return pooled == -INFINITY ? 0.f : pooled; }

// Unlike fmaxf, these keep a NaN.
__device__ float at_least(float value, float floor) { return value < floor ? floor : value; }
__device__ float at_most(float value, float ceiling) { return value > ceiling ? ceiling : value; }

// Of this thread's channel, in the heads of a group.
__device__ uint32_t reach(const Ranges* ranges, int heads, float centre = 0) {
  uint32_t bits = 0;
  for (int i = 0; i < heads; ++i) {
    const float high = found(ranges[i].high[threadIdx.x]) - centre, low = found(ranges[i].low[threadIdx.x]) + centre;
    bits = max(bits, max(magnitude_bits(high), magnitude_bits(low)));
  }
  return bits;
}

// Thread 0 gets the result.
__device__ float amax_of(uint32_t bits) {
  __syncthreads();  // the call before has been read
  return __uint_as_float(block_maximum<kWidest>(bits));
}

__device__ float longest(float square, float step) {
  return at_most(at_least(sqrtf(square) / step, 448), 448 * sqrtf(kWidest));
}

__global__ void __launch_bounds__(kWidest)
    forward_scales_kernel(const Ranges* ranges, HeadScales* table, int group, float softmax_scale, float dropout) {
  follow_previous_kernel();
  const int head = blockIdx.x, channel = threadIdx.x;
  const Ranges *k = ranges + gridDim.x + head / group, *v = k + gridDim.x / group;
  const float key_centre = 0.5f * found(k->high[channel]) - 0.5f * found(k->low[channel]);
  const float mean = 0.5f * found(v->mean[channel]) - 0.5f * found(v->negated_mean[channel]);
  const bool worthwhile = isfinite(mean) && fabsf(mean) > __uint_as_float(reach(v, 1)) / 32;
  const float value_centre = worthwhile && dropout == 0 ? mean : 0.f;
  // Loads cannot rise above a barrier, so all come before the first.
  const uint32_t reaches[] = {reach(ranges + head, 1), reach(k, 1, key_centre), reach(v, 1, value_centre), reach(v, 1),
                              reach(ranges + head / group * group, group)};
  const float square = found(v->square);
  const float own = amax_of(reaches[0]), key_amax = amax_of(reaches[1]), centred = amax_of(reaches[2]);
  const float uncentred = amax_of(reaches[3]), neighbours = amax_of(reaches[4]);
  HeadScales& f = table[head];
  f.key_centre[channel] = key_centre, f.value_centre[channel] = value_centre;
  if (channel > 0) return;
  const float q_step = at_least(at_least(own, neighbours / 8) / 127, kTiny), k_step = at_least(key_amax / 127, kTiny);
  const float v_step = at_least(at_least(centred, uncentred / 256) / 448, kTiny);
  const float score = q_step * k_step * (softmax_scale * kLog2E);
  f.query_step = q_step, f.key_step = k_step, f.value_step = v_step;
  f.output_step = isfinite(score) ? v_step / (1 - dropout) : NAN;
  f.longest_value = longest(square, v_step);
  f.score = fmaxf(rintf(fminf(score, 4) * kSlopeOfABit), 1) / kSlopeOfABit;
  f.gradient_step = f.weight_gradient = f.expectation = f.results[0] = f.results[1] = f.results[2] = 0;
}

__global__ void __launch_bounds__(kWidest) backward_scales_kernel(const Ranges* ranges, const HeadScales* known,
                                                                   HeadScales* table, int group, float softmax_scale,
                                                                   float dropout) {
  follow_previous_kernel();
  const int head = blockIdx.x, first = head / group * group;
  const float amax = amax_of(reach(ranges + first, group));
  for (int i = threadIdx.x; i < offsetof(HeadScales, gradient_step) / sizeof(float); i += kWidest)
    reinterpret_cast<float*>(table + head)[i] = reinterpret_cast<const float*>(known + head)[i];
  if (threadIdx.x > 0) return;
  float square = 0, coarsest = 0;
  for (int i = first; i < first + group; ++i)
    square = fmaxf(square, ranges[i].square), coarsest = fmaxf(coarsest, known[i].query_step);
  const HeadScales& before = known[head];
  const float step = at_least(amax / 448, kTiny), kept = 1 / (1 - dropout), lowering = exp2f(-kBackwardBits);
  const float room = 2 * 57344 / kept / (longest(square, step) * before.longest_value);
  const float raised = __uint_as_float(__float_as_uint(room) & kInfinityBits);
  const float own = raised * (before.query_step / coarsest), unit = step * before.value_step * softmax_scale;
  HeadScales& f = table[head];
  f.gradient_step = step, f.weight_gradient = own * lowering * kept, f.expectation = own * lowering / before.value_step;
  f.results[0] = unit / own * before.key_step, f.results[1] = unit / raised * coarsest;
  f.results[2] = step * (lowering * kept);
}

}  // namespace

void derive_scales(Address ranges, Address known, Address table, int heads, int key_heads, float softmax_scale,
                    float dropout, Stream stream) {
  const OnStream on(stream);
  const auto from = reinterpret_cast<const Ranges*>(ranges);
  const auto to = reinterpret_cast<HeadScales*>(table);
  if (known) {
    FittedKernel(backward_scales_kernel, kWidest, 0, on)
        .launch(heads, from, reinterpret_cast<const HeadScales*>(known), to, heads / key_heads, softmax_scale, dropout);
  } else {
    FittedKernel(forward_scales_kernel, kWidest, 0, on)
        .launch(heads, from, to, heads / key_heads, softmax_scale, dropout);
  }
}

}  // namespace distfp8
