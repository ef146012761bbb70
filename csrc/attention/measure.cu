// Finds the ranges of attention's operands.
#include "attention/pass_operands.cuh"

namespace distfp8 {
namespace {

// What is found for each channel of a head. Keys have only the first two.
enum Field { kHigh, kLow, kSquare, kAllFields, kKeyFields = kSquare };

// One block's share of the `Ranges` of its bundle, with the fields of each head in turn. For queries it has a row for
// each head, which starts with the amax of each warp.
struct alignas(16) Share {
  float rows[8][kWidest];
};
static_assert(sizeof(Share) <= 2 * sizeof(Ranges) && kPassThreads == kWidest);
constexpr int kWarps = kPassThreads / 32;

// Joins this thread's channel of one head of `count` shares.
template <int Fields>
__device__ void join(const Share* shares, int count, int head, float* totals) {
  constexpr int kAtOnce = 96 / Fields;  // shares whose loads are in flight together
#pragma unroll
  for (int f = 0; f < Fields; ++f) totals[f] = -INFINITY;
  for (; count > 0; count -= kAtOnce, shares += kAtOnce) {
    float read[kAtOnce][Fields];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
      for (int f = 0; f < Fields; ++f) read[i][f] = shares[min(i, count - 1)].rows[head * Fields + f][threadIdx.x];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
      for (int f = 0; f < Fields; ++f) totals[f] = max_keeping_nan(totals[f], read[i][f]);
    }
  }
}

template <class T, bool Rotated>
__device__ void measure_queries(const PassOperand& operand, Share& out) {
  Lane<T, Rotated, Role::query> lane(operand, false);
  constexpr int kHeads = decltype(lane)::kHeads;
  static_assert(kHeads <= std::extent_v<decltype(Share::rows)>);
  float largest[kHeads] = {};
  lane.each_pack([&](const auto& pass, int head, int token, const Values& values) {
    const float raised = largest_of(values, largest[head]);
    if (pass.has(token)) largest[head] = raised;
  });
#pragma unroll
  for (int head = 0; head < kHeads; ++head) out.rows[head][threadIdx.x / 32] = largest_in_warp(largest[head]);
}

template <class T, bool Rotated, Role Kind>
__device__ void measure_channels(const PassOperand& operand, Share& out) {
  Lane<T, Rotated, Kind> lane(operand, false);
  constexpr bool kSquares = Kind != Role::key;
  constexpr int kHeads = decltype(lane)::kHeads, kFields = kSquares ? kAllFields : kKeyFields;
  static_assert(kHeads * kFields <= std::extent_v<decltype(Share::rows)>);
  float high[kHeads][kPack], low[kHeads][kPack], largest_square = -INFINITY;
#pragma unroll
  for (int i = 0; i < kHeads * kPack; ++i) high[i / kPack][i % kPack] = low[i / kPack][i % kPack] = -INFINITY;
  lane.each_pack([&](const auto& pass, int head, int token, const Values& values) {
    float square = 0;
    if (pass.has(token)) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (kSquares) square = fmaf(values[i], values[i], square);
        high[head][i] = max_keeping_nan(high[head][i], values[i]);
        low[head][i] = max_keeping_nan(low[head][i], -values[i]);
      }
    }
    if (kSquares) square = sum_of_lanes<kLanes>(square);
    if (kSquares && pass.has(token)) largest_square = max_keeping_nan(largest_square, square);
  });
  static_assert(kPassRows * sizeof(Share) <= kPassBytes<T, Rotated>);
  Share* found = reinterpret_cast<Share*>(dynamic_shared());
  __syncthreads();  // the slots have been read
#pragma unroll
  for (int row = 0; row < kHeads * kFields; ++row) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float fields[] = {high[row / kFields][i], low[row / kFields][i], largest_square};
      found[threadIdx.x / kLanes].rows[row][own_channel() + i] = fields[row % kFields];
    }
  }
  __syncthreads();
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    float totals[kFields];
    join<kFields>(found, kPassRows, head, totals);
#pragma unroll
    for (int f = 0; f < kFields; ++f) out.rows[head * kFields + f][threadIdx.x] = totals[f];
  }
}

template <class T, bool Rotated>
__global__ void __launch_bounds__(kPassThreads, kPassBlocks)
    measure_heads_kernel(const __grid_constant__ PassOperands operands, Share* shares) {
  follow_previous_kernel();
  const PassOperand& operand = operands.own();
  Share& out = shares[blockIdx.x * gridDim.y + blockIdx.y];
  if (Role(operand.role) == Role::query) measure_queries<T, Rotated>(operand, out);
  else if (Role(operand.role) == Role::key) measure_channels<T, Rotated, Role::key>(operand, out);
  else measure_channels<T, false, Role::value>(operand, out);
}

__global__ void __launch_bounds__(kWidest, kPassBlocks)
    pool_kernel(const __grid_constant__ PassOperands operands, const Share* shares, int chunks, Ranges* ranges) {
  const Role role = Role(operands.own().role);
  const Bundle bundle(operands.own(), heads_abreast(role, operands.rotated));
  const int channel = threadIdx.x, blocks = bundle.size * chunks;
  shares += (blockIdx.x - bundle.member) * chunks;
  follow_previous_kernel();
  float totals[kAllFields] = {-INFINITY, -INFINITY, -INFINITY};
  if (role == Role::query) {
    float largest = 0;
    for (int i = threadIdx.x; i < blocks; i += kWidest) {
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) largest = max_keeping_nan(largest, shares[i].rows[bundle.member][warp]);
    }
    totals[kHigh] = largest_in_block(largest);
  } else if (role == Role::key) {
    join<kKeyFields>(shares, blocks, bundle.member, totals);
  } else {
    join<kAllFields>(shares, blocks, bundle.member, totals);
  }
  const auto poolable = [](float value) { return value == value ? value : INFINITY; };
  Ranges& out = ranges[blockIdx.x];
  out.high[channel] = poolable(totals[kHigh]), out.low[channel] = poolable(totals[kLow]);
  out.centre[channel] = out.negated_centre[channel] = -INFINITY;
  if (channel == 0) out.square = poolable(totals[kSquare]), out.typical = -INFINITY;
}

}  // namespace

void measure_heads(std::vector<AttentionOperand> given, int chunks, Address scratch, Address ranges, Stream stream) {
  const OnStream on(stream);
  const PassOperands operands(given);
  Share* shares = reinterpret_cast<Share*>(scratch);
  chunks = std::clamp<int>(operands.passes, 1, chunks);
  operands.dispatch([&](auto element, auto rotated) {
    using T = decltype(element);
    constexpr bool kRotated = decltype(rotated)::value;
    FittedKernel(measure_heads_kernel<T, kRotated>, kPassThreads, kPassBytes<T, kRotated>, on)
        .launch(dim3(operands.heads, chunks), operands, shares);
  });
  FittedKernel(pool_kernel, kWidest, 0, on)
      .launch(operands.heads, operands, shares, chunks, reinterpret_cast<Ranges*>(ranges));
  if (Role(given[0].role) != Role::gradient) sample_heads(operands, reinterpret_cast<Ranges*>(ranges), on);
}

}  // namespace distfp8
