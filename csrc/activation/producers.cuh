// Activations and their gradients as producers, and the kernel that writes a producer's values unquantized.
#pragma once

#include "activation/api.h"
#include "activation/curves.cuh"
#include "quantize/quantizer.cuh"

namespace distfp8 {

// Reads the gate, and then what it multiplies.
template <class T, bool Gated>
struct ActivationProducer : ProducerOf<T, 1 + Gated> {
  Curve curve;

  __device__ auto at(const Tile&) const {
    return [curve = curve](int, const Pack<T>(&packs)[1 + Gated], Values(&outputs)[1]) {
      Values x, up, slope;
      unpack(packs[0], x), unpack(packs[Gated], up);
      follow(curve, x, outputs[0], slope);
#pragma unroll
      for (int j = 0; j < kPack; ++j) outputs[0][j] = Gated ? __fmul_rn(outputs[0][j], up[j]) : outputs[0][j];
    };
  }
};

// Reads the same and then the gradient. Makes their gradients, and then the activation.
template <class T, bool Gated>
struct ActivationGradientProducer : ProducerOf<T, 2 + Gated, 2 + Gated, 1 + Gated> {
  Curve curve;

  __device__ auto at(const Tile&) const {
    return [curve = curve](int, const Pack<T>(&packs)[2 + Gated], Values(&outputs)[2 + Gated]) {
      Values x, up, grad, value, slope;
      unpack(packs[0], x);
      follow(curve, x, value, slope);
      unpack(packs[Gated], up), unpack(packs[1 + Gated], grad);
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        outputs[0][j] = __fmul_rn(Gated ? __fmul_rn(grad[j], up[j]) : grad[j], slope[j]);
        if constexpr (Gated) outputs[1][j] = __fmul_rn(grad[j], value[j]);
        outputs[1 + Gated][j] = Gated ? __fmul_rn(value[j], up[j]) : value[j];
      }
    };
  }
};

// Calls `body` with the producer of an activation of x, and of any further inputs.
template <template <class, bool> class Producer, class Body, class... Others>
void with_activation(int activation, Body body, const Matrix& x, const Others&... others) {
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    const Curve curve = Curve(activation / 2);
    if (activation % 2 == 0) return body(Producer<T, false>{{{Reader<T>(x), Reader<T>(others)...}}, curve});
    Matrix gate = x;
    gate.columns /= 2;
    Matrix up = gate;
    up.data += gate.columns * sizeof(T);
    body(Producer<T, true>{{{Reader<T>(gate), Reader<T>(up), Reader<T>(others)...}}, curve});
  });
}

template <class Producer>
__global__ void __launch_bounds__(kTileThreads, Feed<Producer>::kBlocksPerSm)
    write_kernel(const __grid_constant__ Producer producer, typename Producer::Element* out, const TileOrder order) {
  const Tile tile = order[blockIdx.x];
  follow_previous_kernel();
  const Feed<Producer> feed(producer, tile);
  const int rows = count_within(tile.row(0), tile.rows), columns = count_within(tile.column(), tile.columns);
  out += tile.row(0) * Producer::kParts * tile.columns + tile.column();
  feed.each_row(producer.at(tile), [&](int i, const auto& outputs) {
    if (i >= rows) return;
#pragma unroll
    for (int o = 0; o < Producer::kParts; ++o, out += tile.columns) store_values(out, columns, outputs[o]);
  });
}

template <class Producer>
void write_values(const Producer& producer, Address out, const OnQueue& on) {
  const TileOrder order(producer, false, true);
  FittedKernel(write_kernel<Producer>, kTileThreads, Feed<Producer>::kSharedBytes, on)
      .launch(dim3(order.count), producer, reinterpret_cast<typename Producer::Element*>(out), order);
}

}  // namespace distfp8
