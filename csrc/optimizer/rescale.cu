#include "common/grid.cuh"
#include "optimizer/api.h"
#include "optimizer/run.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads) rescale_kernel(Address data, Type type, int64_t count, const float* by) {
  follow_previous_kernel();
  const float factor = *by;
  if (factor == 1) return;
  const int64_t step = int64_t(gridDim.x) * kThreads * kPack;
  for (int64_t first = (blockIdx.x * kThreads + threadIdx.x) * kPack; first < count; first += step) {
    Run run(data, type, first, count_within(first, count));
    Values values;
    run.load(), run.widen(values);
#pragma unroll
    for (float& value : values) value *= factor;
    run.store(values);
  }
}

}  // namespace

void rescale(Address values, Type type, int64_t count, Address factor, Stream stream) {
  const OnStream on(stream);
  const FittedKernel kernel(rescale_kernel, kThreads, 0, on);
  const int64_t blocks = std::clamp<int64_t>(ceil_div(count, kThreads * kPack), 1, kernel.resident(0));
  kernel.launch(blocks, values, type, count, reinterpret_cast<const float*>(factor));
}

}  // namespace distfp8
