// The norm of rows as narrow as an attention head. A few lanes take a row, each with one pack of it.
#include "common/grid.cuh"
#include "norm/row.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 256, kRowsInFlight = 4;

template <class T>
struct Arguments {
  Reader<T> x, grad;
  NormSpec norm;
  T* out;               // the values, or dx
  float* partial_sums;  // [weight and any bias][blocks][width]
  int lanes;            // of a row: a power of two
  float per_column;
};

template <class T>
class Lane {
 public:
  __device__ explicit Lane(const Arguments<T>& given)
      : given_(given), column_(threadIdx.x % given.lanes * kPack), inside_(column_ < given.x.columns) {}

  __device__ void parameter(Address data, Type type, float offset, Values (&values)[1]) const {
    ParameterLoad<T, 1>(data, type, given_.x.columns, column_, 0).finish(values, offset);
  }

  __device__ bool inside() const { return inside_; }
  __device__ bool has(int64_t row) const { return inside_ && row < given_.x.rows; }

  __device__ Pack<T> read(const Reader<T>& x, int64_t row) const {
    return has(row) ? x.whole(row, column_) : Pack<T>{};
  }

  __device__ void write(int64_t row, const Values& values) const {
    if (has(row)) store_values(given_.out + row * given_.x.columns + column_, kPack, values);
  }

  // Over the row, in the order that a whole block would take.
  template <class Term>
  __device__ float sum(Term add) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kPack; ++j) sum = add(sum, j);
    for (int distance = 1; distance < given_.lanes; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    return sum;
  }

  // All threads of the block go through the same steps, so some get rows past the end.
  template <class Load, class Use>
  __device__ void for_each_row(Load load, Use use) const {
    const int step = kThreads / given_.lanes, own = threadIdx.x / given_.lanes, together = step * kRowsInFlight;
    for (int64_t first = int64_t(blockIdx.x) * together; first < given_.x.rows; first += gridDim.x * together) {
      decltype(load(0)) loaded[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) loaded[i] = load(first + own + i * step);
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) use(first + own + i * step, loaded[i]);
    }
  }

  // Adds up the block's rows, in a fixed order.
  __device__ void write_sums(const Values& values, int64_t row) const {
    __shared__ float all[kThreads * kPack];
#pragma unroll
    for (int j = 0; j < kPack; ++j) all[threadIdx.x * kPack + j] = values[j];
    __syncthreads();
    float total = 0;
    for (int i = threadIdx.x; i < kThreads * kPack; i += given_.lanes * kPack) total += all[i];
    if (threadIdx.x < given_.x.columns) given_.partial_sums[row * given_.x.columns + threadIdx.x] = total;
    __syncthreads();
  }

 private:
  const Arguments<T>& given_;
  const int column_;
  const bool inside_;
};

template <class T, bool Centered>
__global__ void __launch_bounds__(kThreads) narrow_norm_kernel(const __grid_constant__ Arguments<T> given) {
  await_previous_kernel();
  const NormSpec& norm = given.norm;
  if (!norm.margin) admit_next_kernel();  // which would fill the margin
  const Lane<T> lane(given);
  Values weight[1], bias[1] = {};
  lane.parameter(norm.weight, norm.weight_type, norm.zero_centered, weight);
  if constexpr (Centered) lane.parameter(norm.bias, norm.bias_type, -0.f, bias);
  const auto normalize = [&](int64_t row, const Pack<T>& pack) {
    Values x;
    unpack(pack, x);
    float mean = 0;
    if constexpr (Centered) {
      mean = mean_of(lane.sum([&](float sum, int j) { return sum + x[j]; }), given.x.columns, given.per_column);
#pragma unroll
      for (int j = 0; j < kPack; ++j) x[j] = lane.inside() ? x[j] - mean : 0.f;
    }
    const float squares = lane.sum([&](float sum, int j) { return fmaf(x[j], x[j], sum); });
    const float rstd = rstd_of(squares, given.per_column, norm.eps);
#pragma unroll
    for (int j = 0; j < kPack; ++j)
      x[j] = from_unit<Centered>(to_unit<false>(x[j], 0.f, rstd), weight[0][j], bias[0][j]);
    lane.write(row, x);
    if (threadIdx.x % given.lanes != 0 || !lane.has(row)) return;
    in_global<float>(norm.statistics)[row] = rstd;
    if constexpr (Centered) in_global<float>(norm.statistics)[given.x.rows + row] = mean;
  };
  lane.for_each_row([&](int64_t row) { return lane.read(given.x, row); }, normalize);
}

template <class T>
struct Saved {
  Pack<T> x, grad;
  float rstd, mean;
};

template <class T, bool Centered>
__global__ void __launch_bounds__(kThreads) narrow_norm_backward_kernel(const __grid_constant__ Arguments<T> given) {
  await_previous_kernel();
  const Lane<T> lane(given);
  Values weight[1], dweight = {}, dbias = {};
  lane.parameter(given.norm.weight, given.norm.weight_type, given.norm.zero_centered, weight);
  const auto load = [&](int64_t row) {
    const float* statistics = in_global<const float>(given.norm.statistics) + row;
    return Saved<T>{lane.read(given.x, row), lane.read(given.grad, row), lane.has(row) ? statistics[0] : 0.f,
                    Centered && lane.has(row) ? statistics[given.x.rows] : 0.f};
  };
  lane.for_each_row(load, [&](int64_t row, const Saved<T>& saved) {
    Values unit, grad;
    unpack(saved.x, unit), unpack(saved.grad, grad);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      unit[j] = to_unit<Centered>(unit[j], saved.mean, saved.rstd);
      dweight[j] += grad[j] * unit[j], dbias[j] += grad[j];
      grad[j] *= weight[0][j];
    }
    const float along = lane.sum([&](float sum, int j) { return sum + grad[j] * unit[j]; }) * given.per_column;
    const float common = Centered ? lane.sum([&](float sum, int j) { return sum + grad[j]; }) * given.per_column : 0.f;
#pragma unroll
    for (int j = 0; j < kPack; ++j) grad[j] = (grad[j] - unit[j] * along - common) * saved.rstd;
    lane.write(row, grad);
  });
  admit_next_kernel();
  lane.write_sums(dweight, blockIdx.x);
  if constexpr (Centered) lane.write_sums(dbias, gridDim.x + blockIdx.x);
}

template <class T>
int64_t launch(void (*function)(Arguments<T>), const Matrix& x, const Matrix& grad, const NormSpec& norm, Address out,
               Address partial_sums, int64_t most_blocks, const OnStream& on) {
  int lanes = 1;
  while (lanes * kPack < x.columns) lanes *= 2;
  const FittedKernel kernel(function, kThreads, 0, on);
  const int64_t needed = ceil_div(x.rows, kThreads / lanes * kRowsInFlight);
  const int64_t blocks = std::min({needed, kernel.resident(norm.margin), most_blocks});
  kernel.launch(dim3(blocks), {Reader<T>(x), Reader<T>(grad), norm, reinterpret_cast<T*>(out),
                               reinterpret_cast<float*>(partial_sums), lanes, 1.f / float(x.columns)});
  return blocks;
}

}  // namespace

bool is_narrow(const Matrix& x) {
  const bool whole = x.columns % kPack == 0 && x.stride % kPack == 0 && x.data % sizeof(uint4) == 0;
  return whole && x.rows > 0 && x.columns > 0 && x.columns <= 32 * kPack;
}

void launch_narrow_norm(const Matrix& x, const NormSpec& norm, Address out, const OnStream& on) {
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    launch<T>(norm.bias ? narrow_norm_kernel<T, true> : narrow_norm_kernel<T, false>, x, x, norm, out, 0, x.rows, on);
  });
}

int64_t launch_narrow_norm_backward(const Matrix& x, const Matrix& grad, const NormSpec& norm, bool centered,
                                    Address dx, Address partial_sums, int64_t most_blocks, const OnStream& on) {
  int64_t blocks;
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    const auto kernel = centered ? narrow_norm_backward_kernel<T, true> : narrow_norm_backward_kernel<T, false>;
    blocks = launch<T>(kernel, x, grad, norm, dx, partial_sums, most_blocks, on);
  });
  return blocks;
}

}  // namespace distfp8
