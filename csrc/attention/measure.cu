// Finds the ranges of attention's operands.
#include "attention/pass_operands.cuh"

namespace distfp8 {
namespace {

// NaN counts as +Inf. Negative floats fall as their bits rise.
__device__ void raise(float* largest, float value) {
  const int bits = __float_as_int(value == value ? value : INFINITY);
  if (bits >= 0) atomicMax(reinterpret_cast<int*>(largest), bits);
  else atomicMin(reinterpret_cast<unsigned*>(largest), unsigned(bits));
}

// The kernel before starts the ranges. It admits this one once the operands are complete, so only writes wait for it.
template <class R, Role Kind>
__device__ Ranges ranges_of(const Table& ranges, const PassOperands& operands, const Stretch& stretch,
                            const Lane<R, Kind>& lane, int head) {
  return {ranges, stretch.sequence, int(operands.own().first_head) + lane.bundle.first + head};
}

template <class R>
__device__ void measure_queries(const PassOperands& operands, const Stretch& stretch, const Table& ranges) {
  Lane<R, Role::query> lane(operands, stretch);
  constexpr int kHeads = decltype(lane)::kHeads;
  float largest[kHeads] = {};
  lane.each_pack([&](const auto& pass, int head, int token, const Values& values) {
    const float raised = largest_of(values, largest[head]);
    if (pass.has(token)) largest[head] = raised;
  });
  follow_previous_kernel();
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    const float found = largest_in_warp(largest[head]);
    if (threadIdx.x % 32 == 0 && head < lane.bundle.size)
      raise(ranges_of(ranges, operands, stretch, lane, head).high, found);
  }
}

template <class R, Role Kind>
__device__ void measure_channels(const PassOperands& operands, const Stretch& stretch, const Table& ranges) {
  Lane<R, Kind> lane(operands, stretch);
  constexpr bool kSquares = Kind != Role::key;
  constexpr int kHeads = decltype(lane)::kHeads;
  float extremes[kHeads][2][kPack], largest_square = 0;  // the highs, and the negated lows
#pragma unroll
  for (int i = 0; i < kHeads * 2 * kPack; ++i) extremes[i / kPack / 2][i / kPack % 2][i % kPack] = -INFINITY;
  lane.each_pack([&](const auto& pass, int head, int token, const Values& values) {
    float square = 0;
    if (pass.has(token)) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (kSquares) square = fmaf(values[i], values[i], square);
        extremes[head][0][i] = max_keeping_nan(extremes[head][0][i], values[i]);
        extremes[head][1][i] = max_keeping_nan(extremes[head][1][i], -values[i]);
      }
    }
    if (kSquares) largest_square = max_keeping_nan(largest_square, sum_of_lanes<R::kLanes>(square));
  });
  using Found = float[R::kRows][kHeads][2 * R::kChannels];
  static_assert(sizeof(Found) <= decltype(lane)::kBlockBytes);
  Found& found = *reinterpret_cast<Found*>(dynamic_shared());
  __syncthreads();  // the slots have been read
#pragma unroll
  for (int i = 0; i < kHeads * 2 * kPack; ++i) {
    const int head = i / kPack / 2, side = i / kPack % 2;
    found[threadIdx.x / R::kLanes][head][side * R::kChannels + R::channel() + i % kPack] =
        extremes[head][side][i % kPack];
  }
  __syncthreads();
  follow_previous_kernel();
  for (int head = 0; head < lane.bundle.size; ++head) {
    float* const highs_and_lows = ranges_of(ranges, operands, stretch, lane, head).high;
#pragma unroll
    for (int i = threadIdx.x; i < 2 * R::kChannels; i += kPassThreads) {
      float total = -INFINITY;
#pragma unroll
      for (const auto& row : found) total = max_keeping_nan(total, row[head][i]);
      raise(highs_and_lows + i, total);
    }
  }
  if (kSquares && R::channel() == 0) raise(ranges_of(ranges, operands, stretch, lane, 0).square, largest_square);
}

template <class R>
__global__ void __launch_bounds__(kPassThreads, kPassBlocks)
    measure_heads_kernel(const __grid_constant__ PassOperands operands, const Table ranges) {
  const Stretch stretch(operands, false);
  const Role role = Role(operands.own().role);
  if (stretch.absent || stretch.first >= stretch.end) follow_previous_kernel();
  else if (role == Role::query) measure_queries<R>(operands, stretch, ranges);
  else if (role == Role::key) measure_channels<R, Role::key>(operands, stretch, ranges);
  else measure_channels<typename R::Unrotated, Role::value>(operands, stretch, ranges);
}

}  // namespace

void measure_heads(std::vector<AttentionOperand> given, Table ranges, Stream stream) {
  const OnStream on(stream);
  const PassOperands operands(given, on);
  if (ranges.sequences == 0) return;
  sample_heads(operands, ranges, on);
  if (operands.blocks() == 0) return;
  operands.dispatch([&](auto reading) {
    using R = decltype(reading);
    FittedKernel(measure_heads_kernel<R>, kPassThreads, kPassBytes<R>, on).launch(operands.blocks(), operands, ranges);
  });
}

}  // namespace distfp8
