// A head's centre and the amax of a typical token, from a sample. distfp8/kernels/attention/quantized_tokens.py is the
// reference, and gives the reasons. A block takes one head, and sixteen threads a token.
#include <cfloat>

#include "attention/pass_operands.cuh"

namespace distfp8 {
namespace {

constexpr int kSamples = 256, kThreads = 512, kRows = kThreads / kLanes, kEach = kSamples / kRows;
constexpr int kFloor = 1, kTypical = 28;  // quantiles, in thirty-seconds
constexpr uint32_t kGolden = 40503;       // of 2^16

__device__ int sample_number(int i) { return i * kRows + threadIdx.x / kLanes; }

// This thread's channels of a sample, and whether it is present. All lanes call this.
template <class T, bool Rotated>
__device__ bool read_sample(const PassOperand& operand, int number, Values& values) {
  const Heads& x = operand.x;
  const uint64_t all = x.batch * x.tokens;
  const unsigned first = number * all / kSamples, width = (number + 1) * all / kSamples - first;
  const unsigned place = first + (uint64_t(number * kGolden % 65536) * width >> 16);
  const unsigned entry = place / unsigned(x.tokens), token = place % unsigned(x.tokens);
  const T* row = in_global<const T>(x.data) + offset(x, entry, token, blockIdx.x - operand.first_head);
  const Pack<T> pack = Reader<T>({Address(row), x.type, 1, x.head_dim, 0}).clipped(0, own_channel());
  if constexpr (Rotated) {
    const RopeTable& rope = operand.rope;
    Pack<T> cosines = {kHalfOnes, kHalfOnes, kHalfOnes, kHalfOnes}, sines = {};
    if (own_channel() < rope.width) {
      const T* angles = angles_at<T>(rope, place, token);
      cosines = *reinterpret_cast<const Pack<T>*>(angles);
      sines = *reinterpret_cast<const Pack<T>*>(angles + rope.width);
    }
    Rotator<T> rotator(rope);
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
__device__ Quantile quantile(const float (&sizes)[kEach], int thirty_seconds) {
  __shared__ float all[kSamples], found;
  __syncthreads();  // the call before has been read
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (own_channel() == 0) all[sample_number(i)] = sizes[i];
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
__device__ void find_centre(const Values (&samples)[kEach], const float (&sizes)[kEach], bool slight, float* centre) {
  __shared__ float totals[kRows][kWidest], squares[kRows][kWidest], weights[kRows];
  const auto [floor, count] = quantile(sizes, kFloor);
  const int row = threadIdx.x / kLanes;
  float total[kPack] = {}, square[kPack] = {}, weight = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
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
    totals[row][own_channel() + c] = total[c], squares[row][own_channel() + c] = square[c];
  if (own_channel() == 0) weights[row] = weight;
  __syncthreads();
  if (threadIdx.x >= kWidest) return;
  float sum = 0, sum_of_squares = 0, sum_of_weights = 0;
#pragma unroll 8
  for (int r = 0; r < kRows; ++r)
    sum += totals[r][threadIdx.x], sum_of_squares += squares[r][threadIdx.x], sum_of_weights += weights[r];
  const float least = fminf(0.5f * count, slight ? 16 : kSamples);
  if (sum * sum > least * sum_of_squares) centre[threadIdx.x] = sum / sum_of_weights * floor;
}

template <class T, bool Rotated>
__global__ void __launch_bounds__(kThreads)
    sample_kernel(const __grid_constant__ PassOperands operands, Ranges* ranges) {
  __shared__ float centre[kWidest];
  const PassOperand& operand = operands.own();
  if (operand.x.batch * operand.x.tokens == 0) return follow_previous_kernel();
  if (threadIdx.x < kWidest) centre[threadIdx.x] = 0;
  Values samples[kEach];
  float sizes[kEach];
  bool present[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) present[i] = read_sample<T, Rotated>(operand, sample_number(i), samples[i]);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float size = largest_in_strip(largest_of(samples[i]));
    sizes[i] = present[i] && size >= FLT_MIN && size < INFINITY ? size : INFINITY;
    zero_from(sizes[i] < INFINITY ? kPack : 0, samples[i]);
  }
  if (operand.centred) find_centre(samples, sizes, Role(operand.role) == Role::key, centre);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
#pragma unroll
    for (int c = 0; c < kPack; ++c) samples[i][c] -= centre[own_channel() + c];
    const float distance = largest_in_strip(largest_of(samples[i]));
    if (sizes[i] < INFINITY) sizes[i] = distance;
  }
  const auto [typical, count] = quantile(sizes, kTypical);
  // The kernel before admits this one once the operands are complete, so only these writes must wait for it.
  follow_previous_kernel();
  if (threadIdx.x >= kWidest || count == 0) return;
  Ranges& out = ranges[blockIdx.x];
  out.centre[threadIdx.x] = centre[threadIdx.x], out.negated_centre[threadIdx.x] = -centre[threadIdx.x];
  if (threadIdx.x == 0) out.typical = typical;
}

}  // namespace

void sample_heads(const PassOperands& operands, Ranges* ranges, const OnStream& on) {
  operands.dispatch([&](auto element, auto rotated) {
    FittedKernel(sample_kernel<decltype(element), decltype(rotated)::value>, kThreads, 0, on)
        .launch(operands.heads, operands, ranges);
  });
}

}  // namespace distfp8
