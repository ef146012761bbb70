// The norm by rows: one read gives the statistics, and the values, their amax or their FP8 rows.
#include "common/grid.cuh"
#include "norm/row.cuh"

namespace distfp8 {
namespace {

using Shape = RowShape<kForwardPacks>;
using Share = RowShare<kForwardPacks>;
using RowValues = Values[kForwardPacks];

template <class T>
struct Arguments {
  Reader<T> x[1];
  NormSpec norm;
  T* out;
  CastJob job;
  float per_column;  // 1 / width
  bool backwards, second_pass;
};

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

// Takes the mean out of `values`, and returns the reciprocal standard deviation. Statistics are known only for rows
// of several chunks, which are too rare to deserve a path that skips the sums.
template <bool Centered, class T>
__device__ float center(const Arguments<T>& given, const Share& share, int64_t row, RowSums& sums, RowValues& values) {
  const int64_t rows = given.x[0].rows;
  float* statistics = in_global<float>(given.norm.statistics) + row;
  const auto settle = [&](float found, float* place) {
    if (given.norm.has_statistics) return *place;
    if (threadIdx.x == 0) *place = found;
    return found;
  };
  if constexpr (Centered) {
    const float total = sums(sum_of(values, [](float sum, float x) { return sum + x; }));
    const float mean = settle(mean_of(total, given.x[0].columns, given.per_column), statistics + rows);
#pragma unroll
    for (int k = 0; k < kForwardPacks * kPack; ++k) values[k / kPack][k % kPack] -= mean;
    share.zero_outside(values);
  }
  const float squares = sums(sum_of(values, [](float sum, float x) { return fmaf(x, x, sum); }));
  return settle(rstd_of(squares, given.per_column, given.norm.eps), statistics);
}

__device__ void cast_row(const CastTarget& to, float scale, int64_t row, int64_t rows, int width, RowValues& values) {
  const int stride = padded(width), first = threadIdx.x * kPack;
  uint8_t* line = in_global<uint8_t>(to.rows) + row * stride + first;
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
    if (first + Shape::offset(p) < stride) *reinterpret_cast<uint2*>(line + Shape::offset(p)) = bytes;
  }
}

// `Casts` to FP8 rows, or else measures or writes `out`.
template <class T, bool Centered, bool Casts>
__global__ void __launch_bounds__(kMostRowThreads, 1) norm_rows_kernel(const __grid_constant__ Arguments<T> given) {
  const CastJob& job = given.job;
  const int64_t width = given.x[0].columns;
  if (!given.second_pass) await_previous_kernel();  // a first pass writes neither x nor the parameters
  const Share share(width);
  const NormSpec& norm = given.norm;
  using Load = ParameterLoad<T, kForwardPacks>;
  const Load weight_load(norm.weight, norm.weight_type, width, Shape::first(), Shape::offset(1));
  const Load bias_load(Centered ? norm.bias : 0, norm.bias_type, width, Shape::first(), Shape::offset(1));
  RowRing<T, kForwardPacks, 1> ring(given.x, share, given.backwards);
  await_previous_kernel();
  if (!norm.margin) admit_next_kernel();  // which would fill the margin
  const float scale = Casts && !in_blocks(job.target.rule) ? whole_scale(job.target) : 0.f;
  RowValues weight, bias = {};
  weight_load.finish(weight, norm.zero_centered);
  if constexpr (Centered) bias_load.finish(bias);

  RowSums sums;
  float largest = 0;
  while (ring.has_row()) {
    const int64_t row = ring.row();
    RowValues values;
    ring.await();
#pragma unroll
    for (int p = 0; p < kForwardPacks; ++p) ring.get(0, p, values[p]);
    const float rstd = center<Centered>(given, share, row, sums, values);
#pragma unroll
    for (int k = 0; k < kForwardPacks * kPack; ++k) {
      const int p = k / kPack, j = k % kPack;
      values[p][j] = from_unit<Centered>(to_unit<false>(values[p][j], 0.f, rstd), weight[p][j], bias[p][j]);
    }
    share.zero_outside(values);
    if (Casts ? job.record != 0 : !given.out) {
#pragma unroll
      for (int p = 0; p < kForwardPacks; ++p) largest = max_keeping_nan(largest, largest_of(values[p]));
    }
    if constexpr (Casts) cast_row(job.target, scale, row, ring.rows(), width, values);
    else if (given.out) share.store(given.out, row, values);
    ring.advance();
  }
  report_amax(job, largest);
}

// LayerNorm's second read finds the row in cache.
template <class T>
__global__ void __launch_bounds__(kMostRowThreads) wide_statistics_kernel(Reader<T> x, NormSpec norm) {
  await_previous_kernel();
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

int launch_norm_rows(const Matrix& x, const NormSpec& norm, Address out, const CastJob& job, bool second_pass,
                     const OnStream& on) {
  const Shape shape(x.columns);
  int64_t blocks;
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    const auto casting = norm.bias ? norm_rows_kernel<T, true, true> : norm_rows_kernel<T, false, true>;
    const auto other = norm.bias ? norm_rows_kernel<T, true, false> : norm_rows_kernel<T, false, false>;
    const FittedKernel kernel(job.target.rows && job.target.rule != ScaleRule::measure ? casting : other, shape.threads,
                              shape.threads * RowRing<T, kForwardPacks, 1>::kBytesPerThread, on);
    blocks = std::clamp<int64_t>(std::min(x.rows, kernel.resident(norm.margin) / shape.chunks), 1, kMostShares);
    const bool backwards = runs_backwards(job.target.rule);
    kernel.launch(dim3(blocks, shape.chunks), {{Reader<T>(x)}, norm, reinterpret_cast<T*>(out), job,
                                               1.f / float(x.columns), backwards, second_pass});
  });
  return blocks;
}

void launch_wide_statistics(const Matrix& x, const NormSpec& norm, const OnStream& on) {
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    const FittedKernel kernel(wide_statistics_kernel<T>, kMostRowThreads, 0, on);
    kernel.launch(dim3(std::clamp<int64_t>(x.rows, 1, kernel.resident(norm.margin))), Reader<T>(x), norm);
  });
}

void normalize(Matrix x, NormSpec norm, Address out, Stream stream) {
  const OnStream on(stream);
  if (is_narrow(x) && !norm.has_statistics) return launch_narrow_norm(x, norm, out, on);
  if (x.columns > Shape::kChunk) launch_wide_statistics(x, norm, on), norm.has_statistics = true;
  launch_norm_rows(x, norm, out, {}, false, on);
}

}  // namespace distfp8
