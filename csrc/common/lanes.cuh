// Reductions among the threads of a warp.
#pragma once

namespace distfp8 {

// Over each group of `Lanes` adjacent threads, which all get the result.
template <int Lanes, class Combine>
__device__ float across_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

template <int Lanes>
__device__ float sum_of_lanes(float value) {
  return across_lanes<Lanes>(value, [](float a, float b) { return a + b; });
}

}  // namespace distfp8
