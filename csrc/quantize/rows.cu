// E4M3 with a scale for each row. A warp takes a row.
#include <cuda_fp8.h>

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "quantize/api.h"
#include "quantize/scale.cuh"

namespace distfp8 {

constexpr int kRowsPerBlock = 8;

__device__ inline int64_t own_row() { return int64_t(blockIdx.x) * kRowsPerBlock + threadIdx.x / 32; }

// The second pass finds the row in cache.
template <class T>
__global__ void __launch_bounds__(32 * kRowsPerBlock)
    quantize_rows_kernel(Reader<T> x, __nv_fp8_e4m3* out, float* scale_inv) {
  follow_previous_kernel();
  const int64_t row = own_row(), start = threadIdx.x % 32 * kPack;
  if (row >= x.rows) return;
  uint32_t largest = 0;
  for (int64_t column = start; column < x.columns; column += 32 * kPack) {
    const Pack<T> pack = x.clipped(row, column);
#pragma unroll
    for (int i = 0; i < kPack; ++i) largest = max(largest, magnitude_bits(pack[i]));
  }
  const float scale = current_scale(__uint_as_float(__reduce_max_sync(~0u, largest)), 448.f, true);
  if (start == 0) scale_inv[row] = __frcp_rn(scale);
  for (int64_t column = start; column < x.columns; column += 32 * kPack) {
    const Pack<T> pack = x.clipped(row, column);
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = scaled(pack[i], scale);
    store_clipped(out + row * x.columns, column, x.columns, values);
  }
}

template <class T>
__global__ void __launch_bounds__(32 * kRowsPerBlock)
    dequantize_rows_kernel(Reader<__nv_fp8_e4m3> x, const float* scale_inv, float largest, T* out) {
  follow_previous_kernel();
  const int64_t row = own_row();
  if (row >= x.rows) return;
  for (int64_t column = threadIdx.x % 32 * kPack; column < x.columns; column += 32 * kPack) {
    const Pack<__nv_fp8_e4m3> pack = x.clipped(row, column);
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float value = pack[i] * scale_inv[row];
      values[i] = fabsf(value) > largest ? copysignf(largest, value) : value;
    }
    store_clipped(out + row * x.columns, column, x.columns, values);
  }
}

void quantize_rows(Matrix x, Address out, Address scale_inv, Stream stream) {
  const OnStream on(stream);
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    FittedKernel(quantize_rows_kernel<T>, 32 * kRowsPerBlock, 0, on)
        .launch(ceil_div(x.rows, kRowsPerBlock), Reader<T>(x), reinterpret_cast<__nv_fp8_e4m3*>(out),
                reinterpret_cast<float*>(scale_inv));
  });
}

void dequantize_rows(Matrix x, Address scale_inv, float largest, Address out, Type type, Stream stream) {
  const OnStream on(stream);
  with_float_type(type, [&](auto element) {
    using T = decltype(element);
    FittedKernel(dequantize_rows_kernel<T>, 32 * kRowsPerBlock, 0, on)
        .launch(ceil_div(x.rows, kRowsPerBlock), Reader<__nv_fp8_e4m3>(x), reinterpret_cast<const float*>(scale_inv),
                largest, reinterpret_cast<T*>(out));
  });
}

}  // namespace distfp8
