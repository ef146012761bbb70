#include "quantize/quantizer.cuh"

namespace distfp8 {

__global__ void __launch_bounds__(kTileThreads) transpose_kernel(Reader<uint8_t> source, uint8_t* out) {
  const Tile tile(source.rows, source.columns, blockIdx.x);
  Pack<uint8_t> packs[kPack];
  tile.load(source, packs);
  uint2 bytes[kPack];
  memcpy(bytes, packs, sizeof(bytes));
  tile.store_columns(out, bytes);
}

void quantize(Matrix x, Type fp8, ScaleSource source, Address rows, Address columns, Address scale_inv,
              Address record, Queue queue) {
  const OnQueue on(queue);
  const QuantizerOutputs out = {reinterpret_cast<uint8_t*>(rows), reinterpret_cast<uint8_t*>(columns),
                                reinterpret_cast<float*>(scale_inv), reinterpret_cast<float*>(record)};
  with_float_type(x.type,
                  [&](auto element) { launch_quantizer(Reader<decltype(element)>(x), fp8, source, out, on.stream); });
}

void transpose(Matrix x, Address columns, Queue queue) {
  const OnQueue on(queue);
  transpose_kernel<<<tile_count(x.rows, x.columns), kTileThreads, 0, on.stream>>>(Reader<uint8_t>(x),
                                                                                 reinterpret_cast<uint8_t*>(columns));
  check(cudaGetLastError(), "transpose");
}

}  // namespace distfp8
