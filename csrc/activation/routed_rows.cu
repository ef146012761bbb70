// A routed activation and its gradients, unquantized. A warp takes a row, so any width and any layout of gates serves.
#include "activation/api.h"
#include "activation/curves.cuh"
#include "common/grid.cuh"
#include "common/lanes.cuh"
#include "groups/table.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 256;

template <class T>
struct RowsJob {
  Reader<T> x, grad;
  Gating gating;
  const float* weights;
  GroupTable table;
  T *activated, *gradient;  // the first may be left out of a backward
  float* dots;
};

// The activation of 8 gates and what they multiply, and its slopes along both.
__device__ void evaluate(const Gating& how, const Values (&x)[2], Values& value, Values (&slopes)[2]) {
  Values curve, slope, up;
  if (how.limit == 0) follow(Curve(how.activation / 2), x[0], curve, slope);
#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    up[j] = how.activation % 2 ? x[1][j] : 1.f, slopes[1][j] = 1;
    if (how.limit != 0) {  // adding x * 0 keeps an Inf or a NaN visible
      swish(how.alpha, __fmaf_rn(x[0][j], 0.f, fminf(x[0][j], how.limit)), curve[j], slope[j]);
      slope[j] *= x[0][j] <= how.limit, slopes[1][j] = fabsf(up[j]) <= how.limit;
      up[j] = __fmaf_rn(up[j], 0.f, clamp_magnitude(up[j], how.limit)) + how.offset;
    }
    value[j] = curve[j] * up[j], slopes[0][j] = slope[j] * up[j], slopes[1][j] *= curve[j];
  }
}

template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads) routed_rows_kernel(const __grid_constant__ RowsJob<T> job) {
  follow_previous_kernel();
  const int64_t row = job.table.row_of(blockIdx.x * (kThreads / 32) + threadIdx.x / 32);
  if (row < 0) return;
  const bool gated = job.gating.activation % 2, interleaved = job.gating.interleaved;
  const int width = job.x.columns >> gated;
  const float weight = job.weights[row];
  float dot = 0;
  for (int column = threadIdx.x % 32 * kPack; column < width; column += 32 * kPack) {
    const int count = count_within(column, width);
    const int places[] = {interleaved ? 2 * column : column, interleaved ? 2 * column + kPack : width + column};
    Values read[2] = {}, x[2], grad, value, slopes[2];
    unpack(job.x.clipped(row, places[0]), read[0]);
    if (gated) unpack(job.x.clipped(row, places[1]), read[1]);
    if (Backward) unpack(job.grad.clipped(row, column), grad);
#pragma unroll
    for (int k = 0; k < 2 * kPack; ++k) x[k % 2][k / 2] = interleaved ? read[k / kPack][k % kPack] : read[k % 2][k / 2];
    evaluate(job.gating, x, value, slopes);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      if (Backward) dot += j < count ? grad[j] * value[j] : 0.f;
      if (Backward) slopes[0][j] *= grad[j] * weight, slopes[1][j] *= grad[j] * weight;
      value[j] *= weight;
    }
    if (job.activated) store_values(job.activated + row * width + column, count, value);
    if (!Backward) continue;
#pragma unroll
    for (int k = 0; k < 2 * kPack; ++k)
      read[k / kPack][k % kPack] = interleaved ? slopes[k % 2][k / 2] : slopes[k / kPack][k % kPack];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int within = interleaved ? count_within(places[half], 2 * width) : count;
      if (half == 0 || gated) store_values(job.gradient + row * job.x.columns + places[half], within, read[half]);
    }
  }
  if (!Backward || !job.dots) return;
  dot = sum_of_lanes<32>(dot);
  if (threadIdx.x % 32 == 0) job.dots[row] = dot;
}

}  // namespace

void activate_routed(Matrix x, Matrix grad, Gating gating, Address weights, Groups groups, Address activated,
                     Address gradient, Address dots, Stream stream) {
  const OnStream on(stream);
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    RowsJob<T> job = {Reader<T>(x), Reader<T>(grad), gating, reinterpret_cast<const float*>(weights), GroupTable(groups),
                      reinterpret_cast<T*>(activated), reinterpret_cast<T*>(gradient), reinterpret_cast<float*>(dots)};
    job.x.aligned &= gating.activation % 2 == 0 || gating.interleaved || x.columns / 2 % kPack == 0;
    FittedKernel(gradient ? routed_rows_kernel<T, true> : routed_rows_kernel<T, false>, kThreads, 0, on)
        .launch(job.table.most_tiles * (kGroupTile * 32 / kThreads), job);
  });
}

}  // namespace distfp8
