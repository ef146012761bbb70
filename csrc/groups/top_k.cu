// A warp takes a row, and in each turn finds the best value that comes after the last one.
#include "common/grid.cuh"
#include "groups/api.h"

namespace distfp8 {
namespace {

constexpr int kThreads = 256;

// These order as the values do, with NaN first, and then as the columns do.
__device__ uint64_t key_of(float value, uint32_t column) {
  const uint32_t bits = __float_as_uint(value + 0.f);  // -0 becomes 0
  const uint32_t rank = isnan(value) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return uint64_t(rank) << 32 | (INT32_MAX - column);
}

__global__ void __launch_bounds__(kThreads) top_k_kernel(const Matrix x, int k, int64_t* out) {
  follow_previous_kernel();
  const int64_t row = int64_t(blockIdx.x) * (kThreads / 32) + threadIdx.x / 32;
  if (row >= x.rows) return;
  const float* values = in_global<const float>(x.data) + row * x.stride;
  uint64_t last = UINT64_MAX;
  for (int turn = 0; turn < k; ++turn) {
    uint64_t best = 0;
    for (int column = threadIdx.x % 32; column < x.columns; column += 32) {
      if (const uint64_t key = key_of(values[column], column); key < last) best = max(best, key);
    }
    const uint32_t high = __reduce_max_sync(~0u, uint32_t(best >> 32));
    const uint32_t low = __reduce_max_sync(~0u, best >> 32 == high ? uint32_t(best) : 0);
    last = uint64_t(high) << 32 | low;
    if (threadIdx.x % 32 == 0) out[row * k + turn] = INT32_MAX - low;
  }
}

}  // namespace

void top_k(Matrix x, int k, Address out, Stream stream) {
  const OnStream on(stream);
  if (x.rows == 0) return;
  FittedKernel(top_k_kernel, kThreads, 0, on)
      .launch(ceil_div(x.rows, kThreads / 32), x, k, reinterpret_cast<int64_t*>(out));
}

}  // namespace distfp8
