// The norm's backward. Each block adds up its own rows' shares of the weight's and the bias's gradients.
#include "common/grid.cuh"
#include "norm/row.cuh"
#include "quantize/sums.cuh"

namespace distfp8 {
namespace {

constexpr int kPacks = 2;
constexpr int kThreadsPerSm = 512;  // more would hide more latency, and write more partial sums
using Shape = RowShape<kPacks>;
using RowValues = Values[kPacks];
enum Input { kX, kGrad, kSkip, kInputs };

// A row of several chunks takes two launches. The first only leaves each chunk's sums in `chunk_sums`.
template <class T>
struct Arguments {
  Reader<T> inputs[kInputs];
  NormSpec norm;
  T* dx;
  float* partial_sums;  // [weight and any bias][blocks][width]
  float* chunk_sums;    // [rows][chunks][2]
  float per_column;     // 1 / width
  bool only_sums;
};

struct Statistics {
  float rstd, mean;
};

// Turns a block's sums into the row's. Returns false if they are not to be used yet.
template <class T, int Count>
__device__ bool finish_sums(const Arguments<T>& given, int64_t row, RowSums& add_up, float (&sums)[Count]) {
  if (gridDim.y == 1 || given.only_sums) add_up(sums);
  if (gridDim.y == 1) return true;
  float* of_row = given.chunk_sums + row * gridDim.y * 2;
#pragma unroll
  for (int k = 0; k < Count; ++k) {
    if (given.only_sums) {
      if (threadIdx.x == 0) of_row[blockIdx.y * 2 + k] = sums[k];
      continue;
    }
    sums[k] = 0;
#pragma unroll 1
    for (unsigned chunk = 0; chunk < gridDim.y; ++chunk) sums[k] += of_row[chunk * 2 + k];
  }
  return !given.only_sums;
}

template <class T, bool Centered>
__global__ void __launch_bounds__(kMostRowThreads, 1) norm_backward_kernel(const __grid_constant__ Arguments<T> given) {
  const int64_t width = given.inputs[kX].columns;
  const RowShare<kPacks> share(width);
  await_previous_kernel();
  RowRing<T, kPacks, kInputs> ring(given.inputs, share, true);
  const auto statistics_ahead = [&](int ahead) -> Statistics {
    if (!ring.has_row(ahead)) return {};
    const float* statistics = in_global<const float>(given.norm.statistics) + ring.row(ahead);
    return {statistics[0], Centered ? statistics[ring.rows()] : 0.f};
  };
  Statistics next = statistics_ahead(0);
  RowValues weight, dweight = {}, dbias = {};
  ParameterLoad<T, kPacks>(given.norm.weight, given.norm.weight_type, width, Shape::first(), Shape::offset(1))
      .finish(weight, given.norm.zero_centered);

  for (RowSums add_up; ring.has_row(); ring.advance()) {
    const auto [rstd, mean] = next;
    next = statistics_ahead(1);
    RowValues unit, grad;  // outside the row the gradient is zero, which keeps `unit` out of the sums
    float sums[1 + Centered] = {};
    ring.await();
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      ring.get(kX, p, unit[p]), ring.get(kGrad, p, grad[p]);
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        unit[p][j] = to_unit<Centered>(unit[p][j], mean, rstd);
        dweight[p][j] += grad[p][j] * unit[p][j], dbias[p][j] += grad[p][j];
        grad[p][j] *= weight[p][j];
        sums[0] += grad[p][j] * unit[p][j];
        if constexpr (Centered) sums[1] += grad[p][j];
      }
    }
    if (!finish_sums(given, ring.row(), add_up, sums)) continue;
    const float along = sums[0] * given.per_column, common = Centered ? sums[Centered] * given.per_column : 0.f;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      Values skip;
      ring.get(kSkip, p, skip);
#pragma unroll
      for (int j = 0; j < kPack; ++j) grad[p][j] = (grad[p][j] - unit[p][j] * along - common) * rstd + skip[j];
    }
    share.store(given.dx, ring.row(), grad);
  }
  if (given.only_sums) return;
  admit_next_kernel();
  share.store(given.partial_sums, blockIdx.x, dweight);
  if constexpr (Centered) share.store(given.partial_sums, gridDim.x + blockIdx.x, dbias);
}

int64_t blocks_for(const Matrix& x, int margin, const OnStream& on) {
  const Shape shape(x.columns);
  const int sms = std::max(1, on.attribute(cudaDevAttrMultiProcessorCount) - margin);
  const int64_t resident = sms * std::max(1, kThreadsPerSm / shape.threads);
  return std::max<int64_t>(1, std::min(x.rows, resident / shape.chunks));
}

}  // namespace

int64_t normalize_backward_scratch(Matrix x, bool centered, Stream stream) {
  const OnStream on(stream);
  const int chunks = Shape(x.columns).chunks;
  return (1 + centered) * blocks_for(x, 0, on) * x.columns + (chunks > 1 ? x.rows * chunks * 2 : 0);
}

void normalize_backward(Matrix x, Matrix grad, Matrix skip, NormSpec norm, Address dx, Address dweight, Address dbias,
                        Address scratch, Stream stream) {
  if (x.columns == 0) return;
  const OnStream on(stream);
  const Shape shape(x.columns);
  const dim3 grid(blocks_for(x, norm.margin, on), shape.chunks);
  if (is_narrow(x) && is_narrow(grad) && !skip.data) {
    const int64_t blocks = launch_narrow_norm_backward(x, grad, norm, dbias, dx, scratch, grid.x, on);
    return add_up_rows(scratch, blocks, x.columns, dweight, dbias, norm.weight_type, on);
  }
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    const FittedKernel kernel(dbias ? norm_backward_kernel<T, true> : norm_backward_kernel<T, false>, shape.threads,
                              shape.threads * RowRing<T, kPacks, kInputs>::kBytesPerThread, on);
    float* partial_sums = reinterpret_cast<float*>(scratch);
    float* chunk_sums = partial_sums + (dbias ? 2 : 1) * grid.x * x.columns;
    const auto launch = [&](bool only_sums) {
      kernel.launch(grid, {{Reader<T>(x), Reader<T>(grad), Reader<T>(skip)}, norm, reinterpret_cast<T*>(dx),
                           partial_sums, chunk_sums, 1.f / float(x.columns), only_sums});
    };
    if (shape.chunks > 1) launch(true);
    launch(false);
  });
  add_up_rows(scratch, grid.x, x.columns, dweight, dbias, norm.weight_type, on);
}

}  // namespace distfp8
