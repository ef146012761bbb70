// From a table of angles to cosines and sines.
#pragma once

#include <cassert>

#include "common/launch.cuh"
#include "rope/api.h"

namespace distfp8 {

__device__ inline const float* angles_of(const Angles& angles, int64_t outer, int64_t inner) {
  int64_t row = outer * angles.outer + inner * angles.inner;
  if (angles.positions) row = reinterpret_cast<const int64_t*>(angles.positions)[row];
  assert(uint64_t(row) < uint64_t(angles.rows) && "a token's position lies outside the table of rotary angles");
  return reinterpret_cast<const float*>(angles.table) + row * angles.row_stride;
}

// Within 2e-7 up to 1e9 radians. Whole turns go in FP64, where sincosf would take a slow path past 1e5.
__device__ inline float2 cosine_and_sine(float angle) {
  const double turns = angle * 0.15915494309189535;
  float2 result;
  sincospif(2 * float(turns - rint(turns)), &result.y, &result.x);
  return result;
}

}  // namespace distfp8
