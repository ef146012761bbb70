// Finds the ranges of attention's operands. Nothing is added by atomics, so reruns give the same means.
#include "attention/sides.cuh"

namespace distfp8 {
namespace {

// One block's share of a head's `Ranges`. For queries, `high` starts with the amax of each head of the bundle.
struct Share {
  float high[kWidest], low[kWidest], sum[kWidest], square, count;
};
static_assert(sizeof(Share) <= sizeof(Ranges));
constexpr int kShareFloats = sizeof(Share) / sizeof(float);
constexpr float kSumScale = 0x1p-32f;  // keeps the sum of finite values finite

__device__ bool is_sum(int field) { return field / kWidest == 2 || field == kShareFloats - 1; }
__device__ float joined(int field, float a, float b) { return is_sum(field) ? a + b : max_keeping_nan(a, b); }

template <class T, bool Turned>
__device__ void measure_queries(const PassSide& side, Share& out) {
  float largest[kInFlight] = {};
  Lane<T, Turned, true>(side, false).each_pack([&](const auto& pass, int r, const Values& values) {
    const float raised = largest_of(values, largest[r]);
    if (pass.has(r)) largest[r] = raised;
  });
#pragma unroll
  for (int r = 0; r < kInFlight; ++r) {
    const float amax = largest_in_block(largest[r]);
    if (threadIdx.x == 0) out.high[r] = amax;
  }
}

// Without `Moments` the count stays 0, so that neither a mean nor a square is reported.
template <class T, bool Turned, bool Moments>
__device__ void measure_channels(const PassSide& side, Share& out) {
  float high[kPack], low[kPack], sum[kPack] = {}, largest_square = 0, count = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) high[i] = low[i] = -INFINITY;
  Lane<T, Turned, false>(side, false).each_pack([&](const auto& pass, int r, const Values& values) {
    float square = 0;
    if (pass.has(r)) {
      if (Moments) count += 1;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (Moments) square = fmaf(values[i], values[i], square), sum[i] = fmaf(values[i], kSumScale, sum[i]);
        high[i] = max_keeping_nan(high[i], values[i]), low[i] = max_keeping_nan(low[i], -values[i]);
      }
    }
    if (Moments) largest_square = max_keeping_nan(largest_square, sum_of_lanes(square));
  });
  static_assert(kPassRows * sizeof(Share) <= kPassBytes<T>);
  Share* found = reinterpret_cast<Share*>(dynamic_shared());
  __syncthreads();  // the slots have been read
  Share& own = found[threadIdx.x / kLanes];
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const int channel = own_channel() + i;
    own.high[channel] = high[i], own.low[channel] = low[i], own.sum[channel] = sum[i];
  }
  if (own_channel() == 0) own.square = largest_square, own.count = count;
  __syncthreads();
  for (int field = threadIdx.x; field < kShareFloats; field += kPassThreads) {
    float value = is_sum(field) ? 0 : -INFINITY;
#pragma unroll
    for (int row = 0; row < kPassRows; ++row)
      value = joined(field, value, reinterpret_cast<const float*>(found + row)[field]);
    reinterpret_cast<float*>(&out)[field] = value;
  }
}

template <class T, bool Turned>
__global__ void __launch_bounds__(kPassThreads, sizeof(T) == 2 ? 4 : 2)
    measure_heads_kernel(const __grid_constant__ Sides sides, Share* shares) {
  follow_previous_kernel();
  const PassSide& side = sides.own();
  Share& out = shares[blockIdx.x * gridDim.y + blockIdx.y];
  if (Role(side.role) == Role::query) measure_queries<T, Turned>(side, out);
  else if (Role(side.role) == Role::key) measure_channels<T, Turned, false>(side, out);
  else measure_channels<T, false, true>(side, out);
}

__global__ void __launch_bounds__(kWidest, 1)
    pool_kernel(const __grid_constant__ Sides sides, const Share* shares, int chunks, Ranges* ranges) {
  constexpr int kAtOnce = 16;  // shares whose loads are in flight together
  follow_previous_kernel();
  const int channel = threadIdx.x;
  float high = -INFINITY, low = -INFINITY, sum = 0, square = 0, count = 0;
  if (Role(sides.own().role) == Role::query) {
    const Bundle bundle(sides.own(), kInFlight);
    shares += (blockIdx.x - bundle.member) * chunks;
    float largest = 0;
    for (int i = threadIdx.x; i < bundle.size * chunks; i += kWidest)
      largest = max_keeping_nan(largest, shares[i].high[bundle.member]);
    high = largest_in_block(largest);
  } else {
    shares += blockIdx.x * chunks;
    for (int first = 0; first < chunks; first += kAtOnce) {
#pragma unroll
      for (int chunk = first; chunk < first + kAtOnce; ++chunk) {
        const Share& share = shares[min(chunk, chunks - 1)];
        const float its_sum = share.sum[channel], its_count = share.count;
        high = max_keeping_nan(high, share.high[channel]), low = max_keeping_nan(low, share.low[channel]);
        square = max_keeping_nan(square, share.square);
        sum += chunk < chunks ? its_sum : 0.f, count += chunk < chunks ? its_count : 0.f;
      }
    }
  }
  const auto poolable = [](float value) { return value == value ? value : INFINITY; };
  const auto moment = [&](float value) { return count == 0 ? -INFINITY : poolable(value); };
  const float mean = sum / count * (1 / kSumScale);
  Ranges& out = ranges[blockIdx.x];
  out.high[channel] = poolable(high), out.low[channel] = poolable(low);
  out.mean[channel] = moment(mean), out.negated_mean[channel] = moment(-mean);
  if (channel == 0) out.square = moment(square);
}

}  // namespace

void measure_heads(std::vector<Side> given, int chunks, Address scratch, Address ranges, Queue queue) {
  const OnQueue on(queue);
  const Sides sides(given);
  Share* shares = reinterpret_cast<Share*>(scratch);
  chunks = std::clamp<int>(sides.passes, 1, chunks);
  sides.dispatch([&](auto element, auto turned) {
    using T = decltype(element);
    FittedKernel(measure_heads_kernel<T, decltype(turned)::value>, kPassThreads, kPassBytes<T>, on)
        .launch(dim3(sides.heads, chunks), sides, shares);
  });
  FittedKernel(pool_kernel, kWidest, 0, on)
      .launch(sides.heads, sides, shares, chunks, reinterpret_cast<Ranges*>(ranges));
}

}  // namespace distfp8
