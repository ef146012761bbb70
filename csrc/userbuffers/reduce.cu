// Sums over ranks, in FP32 and in rank order, from plain rows or from FP8 messages.
#include <cuda_fp8.h>

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "userbuffers/api.h"

namespace distfp8 {

constexpr int kReduceThreads = 128;
constexpr int kWireBlock = 32 * kPack;  // values under one scale: a warp's
constexpr int kRowsInFlight = 4;

__device__ inline int64_t first_element() { return (int64_t(blockIdx.x) * kReduceThreads + threadIdx.x) * kPack; }

inline dim3 grid_for(int64_t elements, int64_t rows) { return dim3(ceil_div(elements, kReduceThreads * kPack), rows); }

template <class T>
__global__ void __launch_bounds__(kReduceThreads)
    sum_rows_kernel(Reader<T> slots, Reader<T> own, int own_row, const T* bias, const T* addend, Matrix out) {
  const int64_t first = first_element();
  const bool whole = slots.covers(slots.rows, first + kPack) && own.aligned;
  float sums[kPack] = {};
  follow_previous_kernel();
  for (int row = 0; row < slots.rows; row += kRowsInFlight) {
    Pack<T> packs[kRowsInFlight] = {};
    if (whole) {
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        const T* from = row + r == own_row ? own.data : slots.data + (row + r) * slots.stride;
        if (row + r < slots.rows) packs[r] = *reinterpret_cast<const Pack<T>*>(from + first);
      }
    } else {
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r)
        packs[r] = row + r == own_row ? own.clipped(0, first) : slots.clipped(row + r, first);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight * kPack; ++i) sums[i % kPack] += packs[i / kPack][i % kPack];
  }
  const int64_t row = bias || out.stride != out.columns ? first / out.columns : 0;
  if (bias) {
    int64_t column = first - row * out.columns;
#pragma unroll
    for (float& sum : sums) sum += float(bias[column]), column = column + 1 == out.columns ? 0 : column + 1;
  }
  const int64_t gaps = row * (out.stride - out.columns);
  if (addend) {
    const Pack<T> pack = Reader<T>({Address(addend + gaps), out.type, 1, slots.columns, 0}).clipped(0, first);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums[i] += pack[i];
  }
  store_clipped(reinterpret_cast<T*>(out.data) + gaps, first, slots.columns, sums);
}

void sum_rows(Matrix slots, Address own, int own_row, Address bias, Address addend, Matrix out, Stream stream) {
  const OnStream on(stream);
  with_float_type(slots.type, [&](auto element) {
    using T = decltype(element);
    FittedKernel(sum_rows_kernel<T>, kReduceThreads, 0, on)
        .launch(grid_for(slots.columns, 1), Reader<T>(slots), Reader<T>({own, slots.type, 1, slots.columns, 0}),
                own ? own_row : -1, reinterpret_cast<const T*>(bias), reinterpret_cast<const T*>(addend), out);
  });
}

// A block that holds Inf or NaN gets a scale that is not finite, and so decodes as NaN.
template <class T>
__global__ void __launch_bounds__(kReduceThreads)
    encode_rows_kernel(Reader<T> rows, uint8_t* messages, int64_t message_bytes) {
  const int64_t first = first_element(), padded = round_up(rows.columns, kWireBlock);
  if (first >= padded) return;
  const Pack<T> pack = rows.clipped(blockIdx.y, first);
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) largest = max(largest, __float_as_uint(pack[i]) & 0x7fffffff);
  const float amax = __uint_as_float(max(__reduce_max_sync(~0u, largest), __float_as_uint(0x1p-100f)));
  const float scale = __fdiv_rn(448.f, amax);
  uint32_t pairs[kPack / 2];
#pragma unroll
  for (int i = 0; i < kPack / 2; ++i) {
    pairs[i] = __nv_cvt_float2_to_fp8x2({pack[2 * i] * scale, pack[2 * i + 1] * scale}, __NV_SATFINITE, __NV_E4M3);
  }
  uint8_t* message = messages + blockIdx.y * message_bytes;
  *reinterpret_cast<uint2*>(message + first) = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  if (first % kWireBlock == 0) reinterpret_cast<float*>(message + padded)[first / kWireBlock] = __fdiv_rn(amax, 448.f);
}

void encode_rows(Matrix rows, Address messages, int64_t message_bytes, Stream stream) {
  const OnStream on(stream);
  with_float_type(rows.type, [&](auto element) {
    encode_rows_kernel<<<grid_for(rows.columns, rows.rows), kReduceThreads, 0, on.stream>>>(
        Reader<decltype(element)>(rows), reinterpret_cast<uint8_t*>(messages), message_bytes);
  });
  check(cudaGetLastError(), "encode_rows");
}

template <class T>
__global__ void __launch_bounds__(kReduceThreads)
    decode_rows_kernel(const uint8_t* messages, int64_t message_bytes, int sources, T* out, int64_t length) {
  const int64_t first = first_element(), padded = round_up(length, kWireBlock);
  if (first >= length) return;
  float sums[kPack] = {};
#pragma unroll 4
  for (int source = 0; source < sources; ++source) {
    const uint8_t* message = messages + (blockIdx.y * sources + source) * message_bytes;
    const auto values = *reinterpret_cast<const Pack<__nv_fp8_e4m3>*>(message + first);
    const float scale_inv = reinterpret_cast<const float*>(message + padded)[first / kWireBlock];
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums[i] += __fmul_rn(values[i], scale_inv);
  }
  store_clipped(out + blockIdx.y * length, first, length, sums);
}

void decode_rows(Address messages, int64_t message_bytes, int sources, Matrix out, Stream stream) {
  const OnStream on(stream);
  with_float_type(out.type, [&](auto element) {
    decode_rows_kernel<<<grid_for(out.columns, out.rows), kReduceThreads, 0, on.stream>>>(
        reinterpret_cast<const uint8_t*>(messages), message_bytes, sources,
        reinterpret_cast<decltype(element)*>(out.data), out.columns);
  });
  check(cudaGetLastError(), "decode_rows");
}

}  // namespace distfp8
