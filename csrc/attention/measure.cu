// Finds the ranges of attention's operands. Nothing is added by atomics, so reruns give the same means.
#include "attention/sides.cuh"

namespace distfp8 {
namespace {

// One block's share of a head's `Ranges`.
struct Share {
  float high[kWidest], low[kWidest], sum[kWidest], square, count;
};
static_assert(sizeof(Share) <= sizeof(Ranges));
constexpr int kShareFloats = sizeof(Share) / sizeof(float);
constexpr float kSumScale = 0x1p-32f;  // keeps the sum of finite values finite

__device__ bool is_sum(int field) { return field / kWidest == 2 || field == kShareFloats - 1; }
__device__ float joined(int field, float a, float b) { return is_sum(field) ? a + b : larger(a, b); }

template <class T, bool Turned>
__global__ void __launch_bounds__(kPassThreads, sizeof(T) == 2 && !Turned ? 4 : 2)
    measure_kernel(const __grid_constant__ Sides sides, Share* shares) {
  constexpr int kBundle = Lane<T, Turned>::kBundle, kRows = Lane<T, Turned>::kRows;
  __shared__ Share found[kRows][kBundle];
  const auto [side, bundle] = sides.locate(blockIdx.x);
  const Lane<T, Turned> lane(side, bundle);
  float high[kPack], low[kPack], sum[kPack] = {}, largest_square = 0, count = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) high[i] = low[i] = -INFINITY;
  for (unsigned pass = blockIdx.y; pass < side.passes(); pass += gridDim.y) {
    const auto loaded = lane.load(pass);
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const auto values = lane.values(loaded, r);
      float square = 0;
      if (loaded.present[r]) {
        count += 1;
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          const float value = values[i];
          square = fmaf(value, value, square), sum[i] = fmaf(value, kSumScale, sum[i]);
          high[i] = larger(high[i], value), low[i] = larger(low[i], -value);
        }
      }
      largest_square = larger(largest_square, sum_of_lanes(square));
    }
  }
  Share& own = found[threadIdx.x / kLanes / kBundle][threadIdx.x / kLanes % kBundle];
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const int channel = lane.channel() + i;
    own.high[channel] = high[i], own.low[channel] = low[i], own.sum[channel] = sum[i];
  }
  if (lane.channel() == 0) own.square = largest_square, own.count = count;
  __syncthreads();
  for (int member = 0, head = bundle * kBundle; member < kBundle && head < side.x.heads; ++member, ++head) {
    for (int field = threadIdx.x; field < kShareFloats; field += kPassThreads) {
      float value = is_sum(field) ? 0 : -INFINITY;
#pragma unroll
      for (const auto& row : found) value = joined(field, value, reinterpret_cast<const float*>(row + member)[field]);
      reinterpret_cast<float*>(shares + (side.first_head + head) * gridDim.y + blockIdx.y)[field] = value;
    }
  }
}

__global__ void __launch_bounds__(kWidest) pool_kernel(const Share* shares, int chunks, Ranges* ranges) {
  const int channel = threadIdx.x;
  float high = -INFINITY, low = -INFINITY, sum = 0, square = 0, count = 0;
#pragma unroll 8
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Share& share = shares[blockIdx.x * chunks + chunk];
    high = larger(high, share.high[channel]), low = larger(low, share.low[channel]), sum += share.sum[channel];
    square = larger(square, share.square), count += share.count;
  }
  const auto poolable = [&](float value) { return count == 0 ? -INFINITY : value == value ? value : INFINITY; };
  const float mean = sum / count * (1 / kSumScale);
  Ranges& out = ranges[blockIdx.x];
  out.high[channel] = poolable(high), out.low[channel] = poolable(low);
  out.mean[channel] = poolable(mean), out.negated_mean[channel] = poolable(-mean);
  if (channel == 0) out.square = poolable(square);
}

}  // namespace

void measure_heads(std::vector<Side> given, int chunks, Address scratch, Address ranges, Queue queue) {
  const OnQueue on(queue);
  const Sides sides(given);
  Share* shares = reinterpret_cast<Share*>(scratch);
  chunks = std::clamp<int>(sides.passes, 1, chunks);
  sides.dispatch([&](auto element, auto turned) {
    const auto kernel = measure_kernel<decltype(element), decltype(turned)::value>;
    kernel<<<dim3(sides.bundles, chunks), kPassThreads, 0, on.stream>>>(sides, shares);
  });
  pool_kernel<<<sides.heads, kWidest, 0, on.stream>>>(shares, chunks, reinterpret_cast<Ranges*>(ranges));
  check(cudaGetLastError(), "measure_heads");
}

}  // namespace distfp8
