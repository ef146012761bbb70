// A head's centre and the amax of a typical token, from a sample. distfp8/kernels/attention/quantized_tokens.py is the
// reference, and gives the reasons. A block takes one head of one sequence.
#include <cfloat>

#include "attention/pass_operands.cuh"

namespace distfp8 {
namespace {

constexpr int kSamples = 256, kThreads = 512;
constexpr int kFloor = 1, kTypical = 28;  // quantiles, in thirty-seconds
constexpr uint32_t kGolden = 40503;       // of 2^16

template <class R>
constexpr int kRows = kThreads / R::kLanes;
template <class R>
constexpr int kEach = kSamples / kRows<R>;

template <class R>
__device__ int sample_number(int i) {
  return i * kRows<R> + threadIdx.x / R::kLanes;
}

// This thread's channels of a sample of those `tokens`, and whether it is present. All lanes call this.
template <class R>
__device__ bool read_sample(const PassOperand& operand, int entry, int2 tokens, int head, int number, Values& values) {
  using T = typename R::T;
  const Heads& x = operand.x;
  const uint64_t all = tokens.y - tokens.x;
  const unsigned first = number * all / kSamples, width = (number + 1) * all / kSamples - first;
  const unsigned token = tokens.x + first + (uint64_t(number * kGolden % 65536) * width >> 16);
  const T* row = in_global<const T>(x.data) + offset(x, entry, token, head);
  const Pack<T> pack = Reader<T>({Address(row), x.type, 1, x.head_dim, 0}).clipped(0, R::channel());
  if constexpr (R::kRotated) {
    const RopeTable& rope = operand.rope;
    Pack<T> cosines = {kHalfOnes, kHalfOnes, kHalfOnes, kHalfOnes}, sines = {};
    if (R::channel() < rope.width) {
      const T* angles = angles_at<R>(rope, entry * x.tokens + token, token);
      cosines = *reinterpret_cast<const Pack<T>*>(angles);
      sines = *reinterpret_cast<const Pack<T>*>(angles + rope.width);
    }
    Rotator<R> rotator(rope);
    rotator.aim(cosines, sines), rotator.apply(pack, values);
  } else {
    unpack(pack, values);
  }
  return width > 0 && (!operand.real || in_global<const bool>(operand.real)[token]);
}

struct Quantile {
  float value;
  int count;
};

// Of the block's finite `sizes`. All threads call this, and all get the result.
template <class R>
__device__ Quantile quantile(const float (&sizes)[kEach<R>], int thirty_seconds) {
  __shared__ float all[kSamples], found;
  __syncthreads();  // the call before has been read
#pragma unroll
  for (int i = 0; i < kEach<R>; ++i) {
    if (R::channel() == 0) all[sample_number<R>(i)] = sizes[i];
  }
  __syncthreads();
  const float own = threadIdx.x < kSamples ? all[threadIdx.x] : INFINITY;
  const int count = __syncthreads_count(own < INFINITY);
  if (threadIdx.x < kSamples) {
    int rank = 0;
#pragma unroll 16
    for (int i = 0; i < kSamples; ++i) rank += all[i] < own || (all[i] == own && i < threadIdx.x);
    if (rank == count * thirty_seconds / 32) found = own;
  }
  __syncthreads();
  return {found, count};
}

// Fills `centre`, in shared memory. Samples of infinite size hold zeros, and weigh nothing.
template <class R>
__device__ void find_centre(const Values (&samples)[kEach<R>], const float (&sizes)[kEach<R>], bool slight,
                            float* centre) {
  __shared__ float totals[kRows<R>][R::kChannels], squares[kRows<R>][R::kChannels], weights[kRows<R>];
  const auto [floor, count] = quantile<R>(sizes, kFloor);
  const int row = threadIdx.x / R::kLanes;
  float total[kPack] = {}, square[kPack] = {}, weight = 0;
#pragma unroll
  for (int i = 0; i < kEach<R>; ++i) {
    const float inverse = __frcp_rn(fmaxf(sizes[i], floor)), root = floor * inverse;
    weight = fmaf(root, root, weight);
#pragma unroll
    for (int c = 0; c < kPack; ++c) {
      const float term = samples[i][c] * inverse * root;
      total[c] += term, square[c] = fmaf(term, term, square[c]);
    }
  }
#pragma unroll
  for (int c = 0; c < kPack; ++c)
    totals[row][R::channel() + c] = total[c], squares[row][R::channel() + c] = square[c];
  if (R::channel() == 0) weights[row] = weight;
  __syncthreads();
  if (threadIdx.x >= R::kChannels) return;
  float sum = 0, sum_of_squares = 0, sum_of_weights = 0;
#pragma unroll 8
  for (int r = 0; r < kRows<R>; ++r)
    sum += totals[r][threadIdx.x], sum_of_squares += squares[r][threadIdx.x], sum_of_weights += weights[r];
  const float least = fminf(0.5f * count, slight ? 16 : kSamples);
  if (sum * sum > least * sum_of_squares) centre[threadIdx.x] = sum / sum_of_weights * floor;
}

template <class R>
__global__ void __launch_bounds__(kThreads)
    sample_kernel(const __grid_constant__ PassOperands operands, const Table ranges) {
  __shared__ float centre[R::kChannels];
  follow_previous_kernel();
  const PassOperand& operand = operands.own();
  const attention::Extent& extent = operand.extent;
  const int sequence = blockIdx.x / operands.heads, each = max(extent.documents, 1), document = sequence % each;
  const int2 tokens = !extent.documents
                          ? int2{0, extent.rows}
                          : int2{max(extent.cu_rows[document], 0), min(extent.cu_rows[document + 1], extent.rows)};
  const Ranges out(ranges, sequence, operands.head());
  for (int i = threadIdx.x; i < ranges.row; i += kThreads) out.square[i] = -INFINITY;
  if (tokens.x >= tokens.y || Role(operand.role) == Role::gradient) return;
  if (threadIdx.x < R::kChannels) centre[threadIdx.x] = 0;
  Values samples[kEach<R>];
  float sizes[kEach<R>];
  bool present[kEach<R>];
#pragma unroll
  for (int i = 0; i < kEach<R>; ++i) {
    const int head = operands.head() - operand.first_head;
    present[i] = read_sample<R>(operand, sequence / each, tokens, head, sample_number<R>(i), samples[i]);
  }
#pragma unroll
  for (int i = 0; i < kEach<R>; ++i) {
    const float size = R::largest_in_token(largest_of(samples[i]));
    sizes[i] = present[i] && size >= FLT_MIN && size < INFINITY ? size : INFINITY;
    zero_from(sizes[i] < INFINITY ? kPack : 0, samples[i]);
  }
  if (operand.centred) find_centre<R>(samples, sizes, Role(operand.role) == Role::key, centre);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach<R>; ++i) {
#pragma unroll
    for (int c = 0; c < kPack; ++c) samples[i][c] -= centre[R::channel() + c];
    const float distance = R::largest_in_token(largest_of(samples[i]));
    if (sizes[i] < INFINITY) sizes[i] = distance;
  }
  const auto [typical, count] = quantile<R>(sizes, kTypical);
  if (threadIdx.x >= R::kChannels || count == 0) return;
  out.centre[threadIdx.x] = centre[threadIdx.x], out.negated_centre[threadIdx.x] = -centre[threadIdx.x];
  if (threadIdx.x == 0) *out.typical = typical;
}

}  // namespace

void sample_heads(const PassOperands& operands, const Table& ranges, const OnStream& on) {
  operands.dispatch([&](auto reading) {
    FittedKernel(sample_kernel<decltype(reading)>, kThreads, 0, on)
        .launch(ranges.sequences * operands.heads, operands, ranges);
  });
}

}  // namespace distfp8
