// The quantizer: cast, transpose and amax in one pass over whatever a Source produces.
// A Source has a Reader's members: rows, columns, kWide, covers, whole and clipped.
#pragma once

#include <cuda_fp8.h>

#include "quantize/api.h"
#include "quantize/scale.cuh"
#include "quantize/tile.cuh"

namespace distfp8 {

struct QuantizerOutputs {
  uint8_t *rows, *columns;
  float *scale_inv, *record;
};

template <__nv_fp8_interpretation_t Format>
__device__ float resolve(const ScaleSource& source) {
  if (source.scale) return *reinterpret_cast<const float*>(source.scale);
  const float amax = fmaxf(*reinterpret_cast<const float*>(source.amax), source.epsilon);
  return current_scale(amax, Format == __NV_E4M3 ? 448.f : 57344.f, source.power_of_two);
}

template <__nv_fp8_interpretation_t Format>
__device__ uint32_t to_fp8_pair(float a, float b, float scale) {
  return __nv_cvt_float2_to_fp8x2({scaled(a, scale), scaled(b, scale)}, __NV_SATFINITE, Format);
}

template <__nv_fp8_interpretation_t Format, class Source>
__global__ void __launch_bounds__(kTileThreads, Source::kWide ? 2 : 4)
    quantize_kernel(Source source, ScaleSource scaling, QuantizerOutputs out) {
  const Tile tile(source.rows, source.columns, blockIdx.x);
  decltype(source.whole(0, 0)) packs[kPack];
  tile.load(source, packs);
  const float scale = resolve<Format>(scaling);
  if (blockIdx.x == 0 && threadIdx.x == 0) *out.scale_inv = __frcp_rn(scale);

  uint2 bytes[kPack];
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    uint32_t pairs[kPack / 2];
#pragma unroll
    for (int j = 0; j < kPack / 2; ++j) {
      const float a = packs[i][2 * j], b = packs[i][2 * j + 1];
      largest = max(largest, max(magnitude_bits(a), magnitude_bits(b)));
      pairs[j] = to_fp8_pair<Format>(a, b, scale);
    }
    bytes[i] = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  }
  if (out.rows) tile.store_rows(out.rows, bytes);
  if (out.columns) tile.store_columns(out.columns, bytes);
  if (out.record) record_amax<kTileThreads>(out.record, largest);
}

template <class Source>
void launch_quantizer(const Source& source, Type fp8, ScaleSource scaling, QuantizerOutputs out, cudaStream_t stream) {
  const auto kernel =
      fp8 == Type::float8_e4m3fn ? quantize_kernel<__NV_E4M3, Source> : quantize_kernel<__NV_E5M2, Source>;
  kernel<<<tile_count(source.rows, source.columns), kTileThreads, 0, stream>>>(source, scaling, out);
  check(cudaGetLastError(), "quantize");
}

}  // namespace distfp8
