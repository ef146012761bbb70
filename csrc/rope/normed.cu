// RMSNorm over each of Q's and K's heads, and then their rotation, in one pass each way.
//
// A few lanes take a token and walk over its heads, which so share its sines and cosines. Each lane has a pack of
// either half of a head, and with that both members of its pairs.
#include "common/grid.cuh"
#include "norm/row.cuh"
#include "quantize/sums.cuh"
#include "rope/angles.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 128, kHalves = 2;

using Head = Values[kHalves];  // a lane's share

struct Job {
  StridedHeads mixed, parts[3], mixed_gradient;
  HeadNorms norms;
  Angles angles;
  float* partial_sums;  // [Q's and K's][blocks][head_dim]
  unsigned tokens, inner;
  int head_dim, lanes;
};

template <class T>
class Lane {
 public:
  struct Stored {
    Pack<T> halves[kHalves];
  };

  // Lanes past the end repeat the last token, so that whole warps shuffle.
  __device__ explicit Lane(const Job& job) : job_(job), channel_(threadIdx.x % job.lanes * kPack) {
    const unsigned token = blockIdx.x * (kThreads / job.lanes) + threadIdx.x / job.lanes;
    inside_ = token < job.tokens;
    outer_ = min(token, job.tokens - 1) / job.inner, inner_ = min(token, job.tokens - 1) % job.inner;
    const float* row = angles_of(job.angles, outer_, inner_);
    const int64_t stride = job.angles.channel_stride;
    each([&](int half, int j) { turns_[half][j] = cosine_and_sine(row[channel(half, j) * stride]); });
  }

  template <class Body>
  __device__ static void each(Body body) {
#pragma unroll
    for (int i = 0; i < kHalves * kPack; ++i) body(i / kPack, i % kPack);
  }

  // Loads so many heads before it uses any.
  template <int InFlight, class Load, class Use>
  __device__ static void each_head(int heads, Load load, Use use) {
#pragma unroll 1
    for (int first = 0; first < heads; first += InFlight) {
      decltype(load(0)) loaded[InFlight];
#pragma unroll
      for (int i = 0; i < InFlight; ++i) loaded[i] = load(min(first + i, heads - 1));
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        if (first + i < heads) use(first + i, loaded[i]);
      }
    }
  }

  __device__ void weight(int part, Head& values) const {
    const HeadNorms& norms = job_.norms;
    ParameterLoad<T, kHalves>(part ? norms.keys : norms.queries, norms.type, job_.head_dim, channel_, job_.head_dim / 2)
        .finish(values, norms.zero_centered);
  }

  __device__ Stored read(const StridedHeads& x, int head) const { return {{*at(x, head, 0), *at(x, head, 1)}}; }

  __device__ void write(const StridedHeads& x, int head, const Stored& stored) const {
    if (inside_) *at(x, head, 0) = stored.halves[0], *at(x, head, 1) = stored.halves[1];
  }

  __device__ void write(const StridedHeads& x, int head, const Head& values) const {
    if (!inside_) return;
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      store_values(reinterpret_cast<T*>(at(x, head, half)), kPack, values[half]);
  }

  // Over the head.
  template <class Term>
  __device__ float sum(Term term) const {
    float sum = 0;
    each([&](int half, int j) { sum += term(half, j); });
    for (int distance = 1; distance < job_.lanes; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    return sum;
  }

  // Gives the factor that took it to a root mean square of 1.
  __device__ float to_units(const Stored& x, Head& unit) const {
    each([&](int half, int j) { unit[half][j] = x.halves[half][j]; });
    const float squares = sum([&](int half, int j) { return unit[half][j] * unit[half][j]; });
    const float rstd = rstd_of(squares, 1.f / job_.head_dim, job_.norms.eps);
    each([&](int half, int j) { unit[half][j] *= rstd; });
    return rstd;
  }

  template <bool Transposed>
  __device__ void rotate(Head& x) const {
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const float a = x[0][j], b = x[1][j], sines[] = {-turns_[0][j].y, turns_[1][j].y};
      x[0][j] = fmaf(a, turns_[0][j].x, b * sines[Transposed]);
      x[1][j] = fmaf(b, turns_[1][j].x, a * sines[!Transposed]);
    }
  }

  // Adds up the block's tokens, in a fixed order.
  __device__ void write_sums(const Head& sums, int part) const {
    __shared__ float all[kThreads * kHalves * kPack];
    float* const own = all + threadIdx.x / job_.lanes * job_.head_dim;
    each([&](int half, int j) { own[channel(half, j)] = inside_ ? sums[half][j] : 0; });
    __syncthreads();
    for (int channel = threadIdx.x; channel < job_.head_dim; channel += kThreads) {
      float total = 0;
      for (int i = channel; i < kThreads * kHalves * kPack; i += job_.head_dim) total += all[i];
      job_.partial_sums[(int64_t(part) * gridDim.x + blockIdx.x) * job_.head_dim + channel] = total;
    }
    __syncthreads();
  }

 private:
  __device__ int channel(int half, int j) const { return channel_ + half * (job_.head_dim / 2) + j; }

  __device__ Pack<T>* at(const StridedHeads& x, int head, int half) const {
    const int64_t element = outer_ * x.outer + inner_ * x.inner + head * x.head + channel(half, 0);
    return in_global<Pack<T>>(x.data + element * sizeof(T));
  }

  const Job& job_;
  const int channel_;
  unsigned outer_, inner_;
  bool inside_;
  float2 turns_[kHalves][kPack];
};

template <class T>
constexpr int kBlocks = sizeof(T) == 2 ? 4 : 2;

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocks<T>) norm_and_rotate_kernel(const __grid_constant__ Job job) {
  follow_previous_kernel();
  const Lane<T> lane(job);
#pragma unroll 1
  for (int part = 0, before = 0; part < 2; before += job.parts[part++].heads) {
    Head weight;
    lane.weight(part, weight);
    const auto load = [&](int head) { return lane.read(job.mixed, before + head); };
    lane.template each_head<4>(job.parts[part].heads, load, [&](int head, const auto& stored) {
      Head x;
      lane.to_units(stored, x);
      lane.each([&](int half, int j) { x[half][j] *= weight[half][j]; });
      lane.template rotate<false>(x);
      lane.write(job.parts[part], head, x);
    });
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocks<T>)
    norm_and_rotate_backward_kernel(const __grid_constant__ Job job) {
  struct Saved {
    typename Lane<T>::Stored x, grad;
  };
  follow_previous_kernel();
  const Lane<T> lane(job);
  int before = 0;
#pragma unroll 1
  for (int part = 0; part < 2; before += job.parts[part++].heads) {
    Head weight, dweight = {};
    lane.weight(part, weight);
    const auto load = [&](int head) {
      return Saved{lane.read(job.mixed, before + head), lane.read(job.parts[part], head)};
    };
    lane.template each_head<2>(job.parts[part].heads, load, [&](int head, const Saved& saved) {
      Head unit, grad;
      const float rstd = lane.to_units(saved.x, unit);
      lane.each([&](int half, int j) { grad[half][j] = saved.grad.halves[half][j]; });
      lane.template rotate<true>(grad);
      lane.each([&](int half, int j) { dweight[half][j] += grad[half][j] * unit[half][j]; });
      lane.each([&](int half, int j) { grad[half][j] *= weight[half][j]; });
      const float along = lane.sum([&](int half, int j) { return grad[half][j] * unit[half][j]; }) / job.head_dim;
      lane.each([&](int half, int j) { grad[half][j] = (grad[half][j] - unit[half][j] * along) * rstd; });
      lane.write(job.mixed_gradient, before + head, grad);
    });
    lane.write_sums(dweight, part);
  }
  lane.template each_head<4>(job.parts[2].heads, [&](int head) { return lane.read(job.parts[2], head); },
                             [&](int head, const auto& dv) { lane.write(job.mixed_gradient, before + head, dv); });
}

int lanes_of(const HeadsShape& shape) { return shape.head_dim / (kHalves * kPack); }
int64_t blocks_of(const HeadsShape& shape) { return ceil_div(shape.outer * shape.inner * lanes_of(shape), kThreads); }

Job job_of(HeadsShape shape, StridedHeads mixed, const std::vector<StridedHeads>& parts, HeadNorms norms,
           Angles angles) {
  const int64_t tokens = shape.outer * shape.inner;
  if (parts.size() > 3 || tokens > INT32_MAX) throw std::invalid_argument("too many parts or tokens to normalize");
  Job job = {mixed, {}, {}, norms, angles};
  job.tokens = tokens, job.inner = shape.inner, job.head_dim = shape.head_dim, job.lanes = lanes_of(shape);
  std::copy(parts.begin(), parts.end(), job.parts);
  return job;
}

}  // namespace

void norm_and_rotate(HeadsShape shape, StridedHeads mixed, std::vector<StridedHeads> parts, HeadNorms norms,
                     Angles angles, Stream stream) {
  const OnStream on(stream);
  with_float_type(mixed.type, [&](auto element) {
    FittedKernel(norm_and_rotate_kernel<decltype(element)>, kThreads, 0, on)
        .launch(blocks_of(shape), job_of(shape, mixed, parts, norms, angles));
  });
}

int64_t norm_and_rotate_scratch(HeadsShape shape) { return 2 * blocks_of(shape) * shape.head_dim; }

void norm_and_rotate_backward(HeadsShape shape, StridedHeads mixed, std::vector<StridedHeads> grads, HeadNorms norms,
                              Angles angles, StridedHeads mixed_gradient, Address queries_gradient,
                              Address keys_gradient, Address scratch, Stream stream) {
  const OnStream on(stream);
  Job job = job_of(shape, mixed, grads, norms, angles);
  job.mixed_gradient = mixed_gradient, job.partial_sums = reinterpret_cast<float*>(scratch);
  with_float_type(mixed.type, [&](auto element) {
    FittedKernel(norm_and_rotate_backward_kernel<decltype(element)>, kThreads, 0, on).launch(blocks_of(shape), job);
  });
  add_up_rows(scratch, blocks_of(shape), shape.head_dim, queries_gradient, keys_gradient, norms.type, on);
}

}  // namespace distfp8
