// The forward reads the logits once, and the backward reads and writes them once, with a block for each token.
#undef NDEBUG  // the assertion checks the user's targets
#include <cassert>
#include <climits>

#include "common/grid.cuh"
#include "common/lanes.cuh"
#include "common/pack.cuh"
#include "loss/api.h"

namespace distfp8 {

constexpr int kLossThreads = 256, kLossWarps = kLossThreads / 32, kPacksInFlight = 4;
enum SummaryField { kTop, kBest, kMass, kTotal, kChosen, kSummaryFields };

template <class T>
__device__ const T* own_row(const Matrix& logits) {
  return in_global<const T>(logits.data) + blockIdx.x * logits.stride;
}

// Calls `visit(column, values)` on this thread's share of a row, from left to right. A vocabulary is often odd, so the
// packs start wherever the row is aligned, and the few logits around them come singly.
template <class T, class Visit>
__device__ void walk(const T* row, int words, Visit visit) {
  constexpr int kStep = kLossThreads * kPack;
  const int thread = threadIdx.x;
  const int begin = min(words, int(-reinterpret_cast<Address>(row) % alignof(Pack<T>) / sizeof(T)));
  const int end = words - (words - begin) % kPack;
  const auto single = [&](int column) {
    float values[] = {float(row[column])};
    visit(column, values);
  };
  if (thread < begin) single(thread);
  for (int column = begin + thread * kPack; column < end; column += kPacksInFlight * kStep) {
    Pack<T> packs[kPacksInFlight];
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) {
      if (column + p * kStep < end) packs[p] = *reinterpret_cast<const Pack<T>*>(row + column + p * kStep);
    }
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) {
      if (column + p * kStep >= end) break;
      float values[kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[i] = packs[p][i];
      visit(column + p * kStep, values);
    }
  }
  if (end + thread < words) single(end + thread);
}

__device__ inline float quick_exp(float x) { return quick_exp2(x * 1.44269504f); }

// As in torch.max, a NaN beats every number.
__device__ inline bool beats(float a, float b) { return !(a <= b) && !isnan(b); }

// Of the logits that one thread has seen.
struct RunningSummary {
  float top = -INFINITY, shift = 0;     // the shift follows the top, once a word is not masked
  float mass = 0, total = 0, seen = 0;  // the sums of exp(logit - shift), of logit - shift, and of 1
  int best_from = 0;                    // the first column of the pack that raised the top

  __device__ void raise_to(float higher) {
    mass *= quick_exp(top - higher);
    total += seen * (shift - higher);
    top = shift = higher;
  }

  template <int N>
  __device__ void add(int column, const float (&values)[N]) {
    float largest = values[0];
#pragma unroll
    for (int i = 1; i < N; ++i) largest = max_keeping_nan(largest, values[i]);
    if (beats(largest, top)) raise_to(largest), best_from = column;
    float masses = 0, totals = 0;  // summed apart, since a small term is lost on a large sum
#pragma unroll
    for (int i = 0; i < N; ++i) masses += quick_exp(values[i] - shift), totals += values[i] - shift;
    mass += masses, total += totals, seen += N;
  }
};

// Every thread gets the result.
template <class Combine>
__device__ float across_block(float value, float (&of_warp)[kLossWarps], Combine combine) {
  of_warp[threadIdx.x / 32] = across_lanes<32>(value, combine);
  __syncthreads();
  return across_lanes<kLossWarps>(of_warp[threadIdx.x % kLossWarps], combine);
}

template <class T>
__global__ void __launch_bounds__(kLossThreads) summary_kernel(Logits in, double* summary) {
  __shared__ float of_warp[3][kLossWarps];
  __shared__ int best;
  const T* row = own_row<T>(in.logits);
  if (threadIdx.x == 0) best = INT_MAX;
  follow_previous_kernel();
  RunningSummary own;
  walk(row, in.words, [&](int column, const auto& values) { own.add(column, values); });

  const float top = across_block(own.top, of_warp[0], [](float a, float b) { return max_keeping_nan(a, b); });
  if (beats(top, own.top)) {
    own.raise_to(top);
  } else if (in.words) {  // if all words are masked, every thread names the first
    int column = own.best_from;
    while (beats(top, float(row[column]))) ++column;
    atomicMin(&best, column);  // between two of the block's barriers
  }
  const auto plus = [](float a, float b) { return a + b; };
  const float mass = across_block(own.mass, of_warp[1], plus), total = across_block(own.total, of_warp[2], plus);
  if (threadIdx.x) return;
  const int64_t target = in_global<const int64_t>(in.target)[blockIdx.x] - in.first;
  const double fields[kSummaryFields] = {top, double(in.first + best), mass, total + double(own.shift) * in.words,
                                         0 <= target && target < in.words ? float(row[target]) : 0.f};
#pragma unroll
  for (int i = 0; i < kSummaryFields; ++i) summary[i * in.logits.rows + blockIdx.x] = fields[i];
}

// A thread for each token.
__global__ void conclusion_kernel(Summaries in, const int64_t* target, int64_t vocabulary, double smoothing,
                                  int64_t ignored, float* loss, float* softmax, int64_t* best) {
  follow_previous_kernel();
  const int64_t token = int64_t(blockIdx.x) * kLossThreads + threadIdx.x;
  if (token >= in.tokens) return;
  const auto read = [&](SummaryField field, int rank) {
    return in_global<const double>(in.data)[field * in.field_stride + rank * in.rank_stride + token];
  };
  int leader = 0;
  for (int rank = 1; rank < in.ranks; ++rank) leader = beats(read(kTop, rank), read(kTop, leader)) ? rank : leader;
  const double top = read(kTop, leader);
  double mass = 0, total = 0, chosen = 0;
  for (int rank = 0; rank < in.ranks; ++rank) {
    mass += read(kMass, rank) * exp(read(kTop, rank) - top), total += read(kTotal, rank), chosen += read(kChosen, rank);
  }
  double sum = log(mass);  // a term without weight is left out, since it may be infinite
  if (smoothing < 1) sum += (1 - smoothing) * (top - chosen);
  if (smoothing > 0) sum += smoothing * (top - total / vocabulary);
  const int64_t word = target[token];
  assert((word == ignored || (0 <= word && word < vocabulary)) && "distfp8: a target is outside the vocabulary");
  loss[token] = word == ignored ? 0 : sum;
  softmax[token] = top, softmax[in.tokens + token] = mass;
  best[token] = read(kBest, leader);
}

template <class T>
__global__ void __launch_bounds__(kLossThreads) logit_gradient_kernel(Logits in, const float* softmax, const float* dy,
                                                                      float spread, float peak, int64_t ignored,
                                                                      T* out) {
  follow_previous_kernel();
  const int64_t target = in_global<const int64_t>(in.target)[blockIdx.x];
  const int words = target == ignored ? 0 : in.words;
  const int at_target = in.first <= target && target < in.first + words ? int(target - in.first) : -1;
  const float top = softmax[blockIdx.x], mass = softmax[in.logits.rows + blockIdx.x], factor = dy[blockIdx.x] / mass;
  const float elsewhere = mass * spread, there = mass * (spread + peak);
  out += blockIdx.x * in.logits.columns;
  walk(own_row<T>(in.logits), words, [&](int column, auto& values) {
    constexpr int N = sizeof(values) / sizeof(float);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = (quick_exp(values[i] - top) - (column + i == at_target ? there : elsewhere)) * factor;
    }
    if constexpr (N == 1) out[column] = T(values[0]);
    else store_clipped(out + column, 0, N, values);
  });
  for (int column = words + threadIdx.x; column < in.logits.columns; column += kLossThreads) out[column] = T(0.f);
}

void summarize_logits(Logits in, Address summary, Stream stream) {
  if (in.logits.rows == 0) return;
  const OnStream on(stream);
  with_float_type(in.logits.type, [&](auto element) {
    FittedKernel(summary_kernel<decltype(element)>, kLossThreads, 0, on)
        .launch(in.logits.rows, in, reinterpret_cast<double*>(summary));
  });
}

void conclude_loss(Summaries in, Address target, int64_t vocabulary, double smoothing, int64_t ignored, Address loss,
                   Address softmax, Address best, Stream stream) {
  if (in.tokens == 0) return;
  const OnStream on(stream);
  FittedKernel(conclusion_kernel, kLossThreads, 0, on)
      .launch(ceil_div(in.tokens, kLossThreads), in, reinterpret_cast<const int64_t*>(target), vocabulary, smoothing,
              ignored, reinterpret_cast<float*>(loss), reinterpret_cast<float*>(softmax),
              reinterpret_cast<int64_t*>(best));
}

void logit_gradient(Logits in, Address softmax, Address dy, float spread, float peak, int64_t ignored, Address out,
                    Stream stream) {
  if (in.logits.rows == 0) return;
  const OnStream on(stream);
  with_float_type(in.logits.type, [&](auto element) {
    using T = decltype(element);
    FittedKernel(logit_gradient_kernel<T>, kLossThreads, 0, on)
        .launch(in.logits.rows, in, reinterpret_cast<const float*>(softmax), reinterpret_cast<const float*>(dy), spread,
                peak, ignored, reinterpret_cast<T*>(out));
  });
}

}  // namespace distfp8
