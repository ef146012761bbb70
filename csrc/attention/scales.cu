// From ranges to scales; distfp8/kernels/attention/quantized_scales.py is the reference, and gives the reasons.
// A block takes one query head of one sequence, and a thread one channel.
#include "attention/own_steps.cuh"
#include "common/grid.cuh"
#include "quantize/cast.cuh"

namespace distfp8 {
namespace {

constexpr float kTiny = 0x1p-126f, kOutlying = 2.5f, kHeadroom = 1.75f, kLeastShare = 1.f / 64;
constexpr float kFinest = 4.f / (1ll << kFarthest);

__device__ float found(float pooled) { return pooled == -INFINITY ? 0.f : pooled; }

// Unlike fmaxf, these keep a NaN.
__device__ float at_least(float value, float floor) { return value < floor ? floor : value; }
__device__ float at_most(float value, float ceiling) { return value > ceiling ? ceiling : value; }

// Of this thread's channel.
__device__ float reach(const Ranges& ranges, float centre = 0) {
  const float high = found(ranges.high[threadIdx.x]) - centre, low = found(ranges.low[threadIdx.x]) + centre;
  return max_keeping_nan(fabsf(high), fabsf(low));
}

// The same in the heads of a group.
__device__ float reach(const Table& ranges, int sequence, int head, int group) {
  float most = 0;
  for (int i = 0; i < group; ++i) most = max_keeping_nan(most, reach({ranges, sequence, head / group * group + i}));
  return most;
}

__device__ float longest(float square, float step) {
  return at_most(at_least(sqrtf(square) / step, 448), 448 * sqrtf(kWidest));
}

__device__ float whole_bits(float x) { return __uint_as_float(__float_as_uint(x) & kInfinityBits); }

// Of this thread's channel.
__device__ float common_centre(const Ranges& ranges) {
  return fminf(found(ranges.centre[threadIdx.x]), 0) - fminf(found(ranges.negated_centre[threadIdx.x]), 0);
}

__device__ float narrowest_centre(const Ranges& ranges) {
  const float common = common_centre(ranges);
  const float middle = 0.5f * found(ranges.high[threadIdx.x]) - 0.5f * found(ranges.low[threadIdx.x]);
  const float move = largest_in_block(fabsf(middle - common)), size = largest_in_block(fabsf(common));
  const float amax = largest_in_block(reach(ranges, middle));
  return move <= size && amax <= kOutlying * found(*ranges.typical) ? middle : common;
}

__device__ bool has_outliers(const Ranges& ranges, float amax) {
  return *ranges.typical > 0 && amax > kOutlying * *ranges.typical;
}

__device__ float shared_step(const Ranges& ranges, bool outliers, float amax, float largest) {
  return at_least(at_least(outliers ? kHeadroom * *ranges.typical : amax, largest * kFinest) / 127, kTiny);
}

// Of the widest channel's reach.
__device__ float share_of(float reach, float widest) {
  const float share = reach / widest;
  return share == share ? fmaxf(share, kLeastShare) : 1;
}

__global__ void __launch_bounds__(kWidest)
    forward_scales_kernel(Table ranges, Table scales, int group, float softmax_scale, float dropout) {
  follow_previous_kernel();
  const int sequence = blockIdx.x / scales.heads, head = blockIdx.x % scales.heads, channel = threadIdx.x;
  const int key_head = scales.heads + head / group;
  const Ranges q(ranges, sequence, head), k(ranges, sequence, key_head);
  const Ranges v(ranges, sequence, key_head + scales.heads / group);
  // Loads cannot rise above a barrier, so these come before the first.
  const float value_centre = common_centre(v), square = found(*v.square);
  const float own_reach = reach(q), group_reach = reach(ranges, sequence, head, group);
  const float value_reaches[] = {reach(v, value_centre), reach(v)};
  bool in_group = false;  // an outlier
  for (int i = 0; i < group; ++i) {
    const Ranges other(ranges, sequence, head / group * group + i);
    in_group |= has_outliers(other, reach(other));
  }
  const float key_centre = narrowest_centre(k), key_reach = reach(k, key_centre);
  const float widest_key = largest_in_block(key_reach);
  const bool query_outliers = __syncthreads_or(has_outliers(q, own_reach)), key_outliers = has_outliers(k, widest_key);
  const float even = sqrtf(share_of(key_reach, widest_key) / share_of(group_reach, largest_in_block(group_reach)));
  const float balance = __syncthreads_or(in_group || key_outliers) ? 1 : even;
  const float own = largest_in_block(own_reach * balance);
  const float group_amax = at_least(largest_in_block(group_reach * balance), 448 * kTiny);
  const float key_amax = at_least(largest_in_block(key_reach / balance), 448 * kTiny);
  const float centred = largest_in_block(value_reaches[0]), uncentred = largest_in_block(value_reaches[1]);
  HeadScales& f = HeadScales::of(scales, sequence, head);
  f.key_centre(scales)[channel] = key_centre, f.value_centre()[channel] = value_centre;
  f.balance(scales)[channel] = balance;
  if (channel > 0) return;
  const float q_step = shared_step(q, query_outliers, own, group_amax);
  const float k_step = shared_step(k, key_outliers, key_amax, key_amax);
  const float v_step = at_least(at_least(centred, uncentred / 256) / 448, kTiny);
  const float wanted = q_step * k_step * (softmax_scale * kLog2E);
  const float fixed_score = fmaxf(ceilf(fminf(wanted, 4) * kSlopeOfABit), 1) / kSlopeOfABit;
  const float moved = at_least(q_step * at_most(at_least(fixed_score / wanted, kFinest), 2), kTiny);
  f.query_step = moved, f.key_step = k_step, f.value_step = v_step;
  f.output_step = isfinite(wanted) ? v_step / (1 - dropout) : NAN;
  f.longest_value = longest(square, v_step);
  f.score = at_most(fixed_score, 2 * wanted), f.fixed_score = fixed_score;
  f.query_gain = whole_bits(moved / group_amax * 448), f.key_gain = whole_bits(k_step / key_amax * 448);
  f.group_step = group_amax / 224;
  f.gradient_step = f.weight_gradient = f.expectation = f.results[0] = f.results[1] = f.results[2] = 0;
}

__global__ void __launch_bounds__(kWidest)
    backward_scales_kernel(Table ranges, Table known, Table scales, int group, float softmax_scale, float dropout) {
  follow_previous_kernel();
  const int sequence = blockIdx.x / scales.heads, head = blockIdx.x % scales.heads;
  for (int i = threadIdx.x; i < scales.row; i += blockDim.x)
    row_in(scales, sequence, head)[i] = row_in(known, sequence, head)[i];
  const float amax = largest_in_block(reach(ranges, sequence, head, group));  // its barrier puts that copy first
  if (threadIdx.x > 0) return;
  float square = 0;
  for (int i = 0; i < group; ++i) square = fmaxf(square, *Ranges(ranges, sequence, head / group * group + i).square);
  const HeadScales& before = HeadScales::of(known, sequence, head);
  const float step = at_least(amax / 448, kTiny), kept = 1 / (1 - dropout), lowering = exp2f(-kBackwardBits);
  const float room = 2 * 57344 / kept / (longest(square, step) * before.longest_value);
  const float raised = whole_bits(room);
  const float own = raised * (before.query_step / before.query_gain / before.group_step);
  const float unit = step * before.value_step * softmax_scale;
  HeadScales& f = HeadScales::of(scales, sequence, head);
  f.gradient_step = step, f.weight_gradient = own * lowering * kept, f.expectation = own * lowering / before.value_step;
  f.results[0] = unit / own * (before.key_step / before.key_gain), f.results[1] = unit / raised * before.group_step;
  f.results[2] = step * (lowering * kept);
}

}  // namespace

void derive_scales(Table ranges, Table known, Table scales, int key_heads, float softmax_scale, float dropout,
                   Stream stream) {
  const OnStream on(stream);
  const int blocks = scales.sequences * scales.heads, group = scales.heads / key_heads;
  if (blocks == 0) return;
  if (known.data) {
    FittedKernel(backward_scales_kernel, Ranges::channels(ranges), 0, on)
        .launch(blocks, ranges, known, scales, group, softmax_scale, dropout);
  } else {
    FittedKernel(forward_scales_kernel, Ranges::channels(ranges), 0, on)
        .launch(blocks, ranges, scales, group, softmax_scale, dropout);
  }
}

}  // namespace distfp8
