#include "quantize/api.h"
#include "quantize/scale.cuh"
#include "quantize/tile.cuh"

namespace distfp8 {

// Tiles are taken last first: the producer has just written the end of x, and the quantizer starts at its
// beginning, so both neighbours share the most with this kernel in L2.
template <class T>
__global__ void __launch_bounds__(kTileThreads) amax_kernel(Reader<T> source, float* result) {
  const Tile tile(source.rows, source.columns, gridDim.x - 1 - blockIdx.x);
  Pack<T> packs[kPack];
  tile.load(source, packs);
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kPack * kPack; ++i) largest = max(largest, magnitude_bits(packs[i / kPack][i % kPack]));
  record_amax<kTileThreads>(result, largest);
}

void amax(Matrix x, Address result, Queue queue) {
  const OnQueue on(queue);
  float* out = reinterpret_cast<float*>(result);
  check(cudaMemsetAsync(out, 0, sizeof(float), on.stream), "amax");
  with_float_type(x.type, [&](auto element) {
    amax_kernel<<<tile_count(x.rows, x.columns), kTileThreads, 0, on.stream>>>(Reader<decltype(element)>(x), out);
  });
  check(cudaGetLastError(), "amax");
}

}  // namespace distfp8
