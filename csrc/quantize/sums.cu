#include "common/grid.cuh"
#include "common/ptx.cuh"
#include "quantize/sums.cuh"

namespace distfp8 {

constexpr int kAddingWarps = 32;

// A block takes 32 columns.
template <class T>
__global__ void __launch_bounds__(32 * kAddingWarps)
    add_up_rows_kernel(const float* rows, int64_t count, int64_t width, T* out, T* second_out) {
  __shared__ float of_warp[kAddingWarps][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64_t column = int64_t(blockIdx.x) * 32 + lane;
  follow_previous_kernel();
  float sum = 0;
  if (column < width) {
#pragma unroll 8
    for (int64_t row = warp; row < count; row += kAddingWarps) sum += rows[(blockIdx.y * count + row) * width + column];
  }
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp != 0 || column >= width) return;
#pragma unroll
  for (int other = 1; other < kAddingWarps; ++other) sum += of_warp[other][lane];
  (blockIdx.y ? second_out : out)[column] = T(sum);
}

void add_up_rows(Address partial_sums, int64_t count, int64_t width, Address out, Address second_out, Type type,
                 const OnStream& on) {
  if (width == 0) return;
  with_float_type(type, [&](auto element) {
    using T = decltype(element);
    FittedKernel(add_up_rows_kernel<T>, 32 * kAddingWarps, 0, on)
        .launch(dim3(ceil_div(width, 32), second_out ? 2 : 1), reinterpret_cast<const float*>(partial_sums), count,
                width, reinterpret_cast<T*>(out), reinterpret_cast<T*>(second_out));
  });
}

// The next kernel must not load before it waits: it is admitted first, to hide its launch as well.
__global__ void clear_total_kernel(float* total) {
  admit_next_kernel();
  await_previous_kernel();
  *total = 0;
}

void clear_total(Address total, const OnStream& on) {
  FittedKernel(clear_total_kernel, 32, 0, on).launch(1, reinterpret_cast<float*>(total));
}

}  // namespace distfp8
