#include "common/grid.cuh"
#include "rope/angles.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 256, kHeadDim = 4;

struct alignas(kHeadDim * sizeof(__half)) Halves {
  __half values[kHeadDim];
};

__global__ void __launch_bounds__(kThreads)
    tabulate_kernel(Angles angles, unsigned tokens, unsigned inner, Halves* out) {
  follow_previous_kernel();
  const unsigned token = blockIdx.x * blockDim.y + threadIdx.y;
  if (token >= tokens) return;
  const float* row = angles_of(angles, token / inner, token % inner);
  float read[kHeadDim];
#pragma unroll
  for (int c = 0; c < kHeadDim; ++c) read[c] = row[(threadIdx.x * kHeadDim + c) * angles.channel_stride];
  Halves cosines, sines;
#pragma unroll
  for (int c = 0; c < kHeadDim; ++c) {
    const float2 rotation = cosine_and_sine(read[c]);
    cosines.values[c] = __half(rotation.x), sines.values[c] = __half(rotation.y);
  }
  out += int64_t(token) * 2 * blockDim.x + threadIdx.x;
  out[0] = cosines, out[blockDim.x] = sines;
}

}  // namespace

void tabulate_rope(Angles angles, int64_t outer, int64_t inner, Address out, Stream stream) {
  const int64_t tokens = outer * inner;
  if (tokens == 0 || angles.width == 0) return;
  if (angles.width % kHeadDim || angles.width > kHeadDim * kThreads || tokens > INT32_MAX) {
    throw std::invalid_argument("cannot tabulate " + std::to_string(tokens) + " tokens of " +
                                std::to_string(angles.width) + " angles");
  }
  const OnStream on(stream);
  const dim3 block(angles.width / kHeadDim, kThreads / (angles.width / kHeadDim));
  FittedKernel(tabulate_kernel, block, 0, on)
      .launch(ceil_div(tokens, block.y), angles, tokens, inner, reinterpret_cast<Halves*>(out));
}

}  // namespace distfp8
