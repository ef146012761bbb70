// The norm by rows: one read gives the statistics, and the values, their amax or their FP8 rows.
#include "norm/row.cuh"
#include "quantize/grid.cuh"
#include "quantize/tile.cuh"

namespace distfp8 {
namespace {

using Shape = RowShape<kForwardPacks>;
using RowValues = Values[kForwardPacks];

template <class T>
struct Arguments {
  Reader<T> x[1];
  NormSpec norm;
  T* out;
  CastJob job;
  float per_column;  // 1 / width
  bool backwards;
};

__device__ float rstd_of(float squares, float per_column, float eps) { return rsqrtf(squares * per_column + eps); }

// One chain of additions for each pack.
template <class Term>
__device__ float sum_of(const RowValues& values, Term add) {
  float total = 0;
#pragma unroll
  for (int p = 0; p < kForwardPacks; ++p) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kPack; ++j) sum = add(sum, values[p][j]);
    total += sum;
  }
  return total;
}

// Takes the mean out of `values`, and returns the reciprocal standard deviation.
template <bool Centered, class T>
__device__ float center(const Arguments<T>& given, int64_t row, RowSums& sums, RowValues& values) {
  const int64_t rows = given.x[0].rows, width = given.x[0].columns;
  float* statistics = in_global<float>(given.norm.statistics) + row;
  const bool known = given.norm.has_statistics;
  if constexpr (Centered) {
    const auto add = [](float sum, float x) { return sum + x; };
    const float mean = known ? statistics[rows] : sums(sum_of(values, add)) / float(width);
    if (!known && threadIdx.x == 0) statistics[rows] = mean;
#pragma unroll
    for (int k = 0; k < kForwardPacks * kPack; ++k) values[k / kPack][k % kPack] -= mean;
    zero_outside(width, values);
  }
  if (known) return *statistics;
  const float squares = sums(sum_of(values, [](float sum, float x) { return fmaf(x, x, sum); }));
  const float rstd = rstd_of(squares, given.per_column, given.norm.eps);
  if (threadIdx.x == 0) *statistics = rstd;
  return rstd;
}

__device__ void cast_row(const CastTarget& to, float scale, int64_t row, int64_t rows, int64_t width,
                         RowValues& values) {
  const int stride = round_up(width, kRowAlignment), first = threadIdx.x * kPack;
  const Address line = to.rows + row * stride + first;
  float scales[kForwardPacks] = {scale, scale, scale, scale};
  if (to.rule == ScaleRule::strips) {
    // Each lane derives one of its strip's four scales, where it could have derived them all.
    const int own = threadIdx.x % kForwardPacks, left = first / kTile * kTile + Shape::offset(own);
    float largest = 0;
#pragma unroll
    for (int p = 0; p < kForwardPacks; ++p) {
      const float of_strip = largest_in_strip(largest_of(values[p]));
      if (p == own) largest = of_strip;
    }
    const ScalePair pair = scale_from_amax(largest, to);
    if (threadIdx.x % kLanes < kForwardPacks && left < width)
      in_global<float>(to.scale_inv)[left / kTile * rows + row] = pair.inverse;
#pragma unroll
    for (int p = 0; p < kForwardPacks; ++p) scales[p] = __shfl_sync(~0u, pair.scale, p, kLanes);
  }
#pragma unroll
  for (int p = 0; p < kForwardPacks; ++p) {
    turn_inf_to_nan(values[p]);
    const uint2 bytes = to_bytes(values[p], {scales[p]}, to.type);
    if (first + Shape::offset(p) < stride) *in_global<uint2>(line + Shape::offset(p)) = bytes;
  }
}

template <class T, bool Centered>
__global__ void __launch_bounds__(kMostRowThreads, 1) norm_rows_kernel(const __grid_constant__ Arguments<T> given) {
  const CastJob& job = given.job;
  const int64_t width = given.x[0].columns;
  const bool measures = job.target.rule == ScaleRule::measure, casts = !measures && job.target.rows;
  if (measures) admit_next_kernel();
  RowRing<T, kForwardPacks, 1> ring(given.x, given.backwards);
  RowValues weight, bias;
#pragma unroll
  for (int p = 0; p < kForwardPacks; ++p) {
    load_weight(given.norm, width, Shape::column(p), weight[p]);
    if constexpr (Centered) load_parameter(given.norm.bias, given.norm.bias_type, width, Shape::column(p), bias[p]);
  }
  await_previous_kernel();
  const float scale = casts && !in_blocks(job.target.rule) ? whole_scale(job.target) : 0.f;

  RowSums sums;
  float largest = 0;
  while (ring.has_row()) {
    const int64_t row = ring.row();
    RowValues values;
    ring.await();
#pragma unroll
    for (int p = 0; p < kForwardPacks; ++p) ring.get(0, p, values[p]);
    const float rstd = center<Centered>(given, row, sums, values);
#pragma unroll
    for (int k = 0; k < kForwardPacks * kPack; ++k) {
      const int p = k / kPack, j = k % kPack;
      values[p][j] = from_unit(to_unit(values[p][j], 0.f, rstd), weight[p][j], Centered ? bias[p][j] : -0.f);
    }
    ring.advance();
    zero_outside(width, values);
    if (given.out) store_row(given.out, row, width, values);
    if (measures || job.record) {
#pragma unroll
      for (int p = 0; p < kForwardPacks; ++p) largest = max_keeping_nan(largest, largest_of(values[p]));
    }
    if (casts) cast_row(job.target, scale, row, ring.rows(), width, values);
  }
  report_amax(job, largest);
}

// LayerNorm's second read finds the row in cache.
template <class T>
__global__ void __launch_bounds__(kMostRowThreads) wide_statistics_kernel(Reader<T> x, NormSpec norm) {
  RowSums sums;
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x) {
    const auto total = [&](float mean, bool squared) {
      float sum = 0;
      for (int64_t column = threadIdx.x * kPack; column < x.columns; column += kMostRowThreads * kPack) {
        Values values;
        unpack(x.clipped(row, column), values);
#pragma unroll
        for (int j = 0; j < kPack; ++j) {
          const float centered = column + j < x.columns ? values[j] - mean : 0.f;
          sum += squared ? centered * centered : centered;
        }
      }
      return sums(sum);
    };
    const float mean = norm.bias ? total(0.f, false) / float(x.columns) : 0.f;
    const float rstd = rstd_of(total(mean, true), 1.f / float(x.columns), norm.eps);
    if (threadIdx.x != 0) continue;
    in_global<float>(norm.statistics)[row] = rstd;
    if (norm.bias) in_global<float>(norm.statistics)[x.rows + row] = mean;
  }
}

}  // namespace

int launch_norm_rows(const Matrix& x, const NormSpec& norm, Address out, const CastJob& job, bool early,
                     const OnQueue& on) {
  const Shape shape(x.columns);
  int64_t blocks;
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    const FittedKernel kernel(norm.bias ? norm_rows_kernel<T, true> : norm_rows_kernel<T, false>, shape.threads,
                              shape.threads * RowRing<T, kForwardPacks, 1>::kBytesPerThread, on);
    blocks = std::clamp<int64_t>(std::min(x.rows, kernel.resident(norm.margin) / shape.chunks), 1, kMostShares);
    const bool backwards = runs_backwards(job.target.rule);
    kernel.launch(dim3(blocks, shape.chunks), early,
                  {{Reader<T>(x)}, norm, reinterpret_cast<T*>(out), job, 1.f / float(x.columns), backwards});
  });
  return blocks;
}

void launch_wide_statistics(const Matrix& x, const NormSpec& norm, const OnQueue& on) {
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    const FittedKernel kernel(wide_statistics_kernel<T>, kMostRowThreads, 0, on);
    kernel.launch(dim3(std::clamp<int64_t>(x.rows, 1, kernel.resident(norm.margin))), false, Reader<T>(x), norm);
  });
}

void normalize(Matrix x, NormSpec norm, Address out, Queue queue) {
  const OnQueue on(queue);
  if (x.columns > Shape::kChunk) launch_wide_statistics(x, norm, on), norm.has_statistics = true;
  launch_norm_rows(x, norm, out, {}, false, on);
}

}  // namespace distfp8
