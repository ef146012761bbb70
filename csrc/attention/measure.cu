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
template <class R, bool Squares>
__device__ void measure_channels(const PassOperands& operands, const Stretch& stretch, const Table& ranges) {
  Lane<R> lane(operands, stretch);
  constexpr int kHeads = decltype(lane)::kHeads;
  float extremes[kHeads][2][kPack], largest_square = 0;  // the highs, and the negated lows
#pragma unroll
  for (int i = 0; i < kHeads * 2 * kPack; ++i) extremes[i / kPack / 2][i / kPack % 2][i % kPack] = -INFINITY;
  lane.each_pack([&](const auto& pass, int head, int token, const Values& values) {
    float square = 0;
    if (pass.has(token)) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (Squares) square = fmaf(values[i], values[i], square);
        extremes[head][0][i] = max_keeping_nan(extremes[head][0][i], values[i]);
        extremes[head][1][i] = max_keeping_nan(extremes[head][1][i], -values[i]);
      }
    }
    if (Squares) largest_square = max_keeping_nan(largest_square, sum_of_lanes<R::kLanes>(square));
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
  const int first_head = operands.own().first_head + lane.bundle.first;
  for (int head = 0; head < lane.bundle.size; ++head) {
    float* const highs_and_lows = Ranges(ranges, stretch.sequence, first_head + head).high;
#pragma unroll
    for (int i = threadIdx.x; i < 2 * R::kChannels; i += kPassThreads) {
      float total = -INFINITY;
#pragma unroll
      for (const auto& row : found) total = max_keeping_nan(total, row[head][i]);
      raise(highs_and_lows + i, total);
    }
  }
  if (Squares && R::channel() == 0) raise(Ranges(ranges, stretch.sequence, first_head).square, largest_square);
}

template <class R>
__global__ void __launch_bounds__(kPassThreads, kPassBlocks)
    measure_heads_kernel(const __grid_constant__ PassOperands operands, const Table ranges) {
  const Stretch stretch(operands, false);
  const Role role = Role(operands.own().role);
  if (stretch.absent || stretch.first >= stretch.end) follow_previous_kernel();
  else if (role == Role::query || role == Role::key) measure_channels<R, false>(operands, stretch, ranges);
  else measure_channels<typename R::Unrotated, true>(operands, stretch, ranges);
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
    FittedKernel(measure_heads_kernel<R>, kPassThreads, Lane<R>::kBlockBytes, on)
        .launch(operands.blocks(), operands, ranges);
  });
}

}  // namespace distfp8
