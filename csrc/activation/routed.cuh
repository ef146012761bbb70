// An activation of experts' rows, times each row's routing weight.
#pragma once

#include "activation/prologues.cuh"
#include "common/lanes.cuh"
#include "quantize/grouped.cuh"

namespace distfp8 {

// `dots` is for a gradient: [tiles across, rows] of the sums of grad * activation, which add up to the weights' own.
template <class Prologue>
struct Weighted : Prologue {
  static constexpr bool kMeasuresApart = true;
  const float* weights;
  float* dots;

  // A weight that is not finite spoils its own row, and not the scale of all the others.
  __device__ auto measured_at(const Tile& tile) const { return at<true>(tile); }

  // Lane x holds the weight of the thread's row x.
  template <bool Measures = false>
  __device__ auto at(const Tile& tile) const {
    const int64_t row = tile.row(tile.x % kPack);
    const float given = row < tile.rows ? weights[row] : 0.f, own = Measures && !isfinite(given) ? 0.f : given;
    float* dot = dots && row < tile.rows && tile.x < kPack ? dots + tile.left / kTile * tile.height + row : nullptr;
    return [own, dot, x = tile.x, produce = Prologue::at(tile)](int i, const auto& packs, auto& outputs) {
      produce(i, packs, outputs);
      if constexpr (!Measures && Prologue::kOutputs > 1) {
        Values grad;
        unpack(packs[Prologue::kInputs - 1], grad);
        float sum = 0;
#pragma unroll
        for (int j = 0; j < kPack; ++j) sum = __fmaf_rn(grad[j], outputs[Prologue::kParts][j], sum);
        sum = sum_of_lanes<kLanes>(sum);
        if (dot && x == i) *dot = sum;
      }
      const float weight = __shfl_sync(~0u, own, i, kLanes);
#pragma unroll
      for (int k = 0; k < Prologue::kOutputs * kPack; ++k)
        outputs[k / kPack][k % kPack] = __fmul_rn(outputs[k / kPack][k % kPack], weight);
    };
  }
};

template <class Prologue>
Grouped<Weighted<Prologue>> routed(const Prologue& prologue, Address weights, Address dots, const Groups& groups) {
  return {{prologue, reinterpret_cast<const float*>(weights), reinterpret_cast<float*>(dots)}, GroupTable(groups)};
}

}  // namespace distfp8
