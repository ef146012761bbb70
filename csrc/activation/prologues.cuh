// Activations and their gradients as prologues, and the kernel that writes a prologue's values unquantized.
#pragma once

#include "activation/api.h"
#include "activation/curves.cuh"
#include "quantize/quantizer.cuh"

namespace distfp8 {

template <class T, bool Gated>
struct ActivationPrologue : PrologueOf<T, 1 + Gated> {
  Curve curve;

  __device__ auto at(const Tile&) const {
    return [curve = curve](int, const Pack<T>(&packs)[1 + Gated], Values(&outputs)[1]) {
      activation_of<Gated>(curve, packs, outputs);
    };
  }
};

template <class T, bool Gated>
struct ActivationGradientPrologue : PrologueOf<T, 2 + Gated, 2 + Gated, 1 + Gated> {
  Curve curve;

  __device__ auto at(const Tile&) const {
    return [curve = curve](int, const Pack<T>(&packs)[2 + Gated], Values(&outputs)[2 + Gated]) {
      gradients_of<Gated>(curve, packs, outputs);
    };
  }
};

// Calls `body` with the prologue of an activation of x, and of any further inputs.
template <template <class, bool> class Prologue, class Body, class... Others>
void with_activation(int activation, Body body, const Matrix& x, const Others&... others) {
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    const Curve curve = Curve(activation / 2);
    if (activation % 2 == 0) return body(Prologue<T, false>{{{Reader<T>(x), Reader<T>(others)...}}, curve});
    Matrix gate = x;
    gate.columns /= 2;
    Matrix up = gate;
    up.data += gate.columns * sizeof(T);
    body(Prologue<T, true>{{{Reader<T>(gate), Reader<T>(up), Reader<T>(others)...}}, curve});
  });
}

template <class Prologue>
__global__ void __launch_bounds__(kTileThreads, Feed<Prologue>::kBlocksPerSm)
    write_kernel(const __grid_constant__ Prologue prologue, typename Prologue::Element* out, const TileOrder order) {
  const Tile tile = order[blockIdx.x];
  follow_previous_kernel();
  const Feed<Prologue> feed(prologue, tile);
  const int rows = count_within(tile.row(0), tile.rows), columns = count_within(tile.column(), tile.columns);
  out += tile.row(0) * Prologue::kParts * tile.columns + tile.column();
  feed.each_row(prologue.at(tile), [&](int i, const auto& outputs) {
    if (i >= rows) return;
#pragma unroll
    for (int o = 0; o < Prologue::kParts; ++o, out += tile.columns) store_values(out, columns, outputs[o]);
  });
}

template <class Prologue>
void write_values(const Prologue& prologue, Address out, const OnStream& on) {
  const TileOrder order = prologue.order(false, true);
  FittedKernel(write_kernel<Prologue>, kTileThreads, Feed<Prologue>::kSharedBytes, on)
      .launch(dim3(order.count), prologue, reinterpret_cast<typename Prologue::Element*>(out), order);
}

}  // namespace distfp8
