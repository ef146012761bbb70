// The backward of byte attention, for one tile of queries or of keys.
//
// Each side has a pass of its own, and recomputes the scores. That is seven products where one pass would have five,
// but it needs no atomics, no transposes in shared memory and no FP32 copy of dQ, and it repeats bit for bit.
// Wide heads take an eighth, for the scores once more.
#pragma once

#include "attention/warp.cuh"

namespace distfp8::attention {

template <class S>
class Backward {
 public:
  __device__ explicit Backward(Warp<S>& warp) : warp_(warp) {}

  __device__ void run(int steps) {
    const Problem& p = warp_.p;
    if constexpr (!kKeys) {
#pragma unroll
      for (int i = 0; i < 4; ++i) own_summaries_[i / 2][i % 2] = row_summary(i / 2, warp_.row(i % 2));
    }
    if (steps > 0) {
      part<0, true>();
      if constexpr (N < kColumns) part<N, false>();
#pragma unroll 1
      for (int left = steps - 1; left > 0; --left) {
        if (left % kStepsPerSum == 0 && has_sums(left)) set_aside(has_sums(left + kStepsPerSum));
        part<0, false>();
        if constexpr (N < kColumns) part<N, false>();
      }
      if constexpr (N == kColumns) warp_.await_late();
      wgmma::begin();
      start_sums(kColumns - N);
      finish_sums();
      warp_.free_late();
      if (has_sums(kStepsPerSum)) take_back();
    } else {
#pragma unroll
      for (float& sum : sums_) sum = 0;
    }
    if constexpr (kDifferentiates) undo_balance();
#pragma unroll
    for (int i = 0; i < 2 * kResults; ++i) {
      const int result = S::kFirstResult + i / 2;
      warp_.store(p.results[result], sums_ + i / 2 * D / 2, i % 2, warp_.scales().results[kKeys + result],
                  !kKeys && p.adds);
    }
  }

 private:
  static constexpr bool kKeys = S::kKeys, kDifferentiates = S::kPlanes == 2;
  static constexpr int kResults = S::kResults, D = S::kChannels, kSums = kResults * D / 2;
  // Two sums leave registers for half a tile of columns at a time.
  static constexpr int kColumns = S::kColumns, N = kColumns / kResults, kMathThreads = S::kMathThreads;
  // The tensor cores keep about 13 bits of a sum, so after this many tiles it moves to FP32 in global memory.
  static constexpr int kStepsPerSum = 8192 / kColumns;
  // The bits of 512 + 2 x, times this, are x with 23 bits of fraction.
  static constexpr uint32_t kOwnSlope = 256;

  // Whether the loop has made a turn before the one with so many steps left. Reading their number saves a register.
  __device__ bool has_sums(int left) const { return left < warp_.work().steps - 1; }

  // N columns from `First`. The previous part's operands go into the sums while this one's are made.
  template <int First, bool Alone>
  __device__ void part() {
    constexpr int kPrevious = (First + kColumns - N) % kColumns;
    uint32_t scores[N / 2];
    float weights[N / 2], gradients[N / 2];
    if constexpr (First == 0) warp_.await_early();
    if constexpr (!Alone && kPrevious == 0) warp_.await_late();
    const Step step = warp_.step();
    float offsets[N / 4], expectations[N / 4];
    if constexpr (kKeys) load_summaries(offsets, kScoreOffset, First);  // now, or they would queue behind the products
    if constexpr (Warp<S>::kTakesTurns) warp_.await_turn();
    wgmma::begin();
    warp_.template start_early<0, N, Formats::int8>(scores, First);
    wgmma::commit();
    if constexpr (kDifferentiates) {
      warp_.template start_early<1, N, Formats::e4m3_e4m3>(gradients, First);
      wgmma::commit();
    }
    if constexpr (!Alone) start_sums(kPrevious);
    if constexpr (Warp<S>::kTakesTurns) warp_.pass_turn();

    wgmma::wait<kDifferentiates + !Alone>();
    wgmma::pin<N / 2>(scores);
    uint32_t slope = step.slope;
    if (!warp_.is_plain(step)) {
      if (!warp_.shares_steps(step)) apply_own_steps(scores, offsets, First), slope = kOwnSlope;
      warp_.template hide<N>(scores, step, First);
    }
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      weights[i] = __uint_as_float(above(scores[i], __float_as_int(summary(offsets, kScoreOffset, i))) * slope);
    wgmma::pin<N / 2>(weights);
    wgmma::keep_order<-1>(step.first_column);
    if constexpr (kDifferentiates) {
      if constexpr (kKeys) load_summaries(expectations, kExpectation, First);  // into the offsets' registers
      wgmma::wait<!Alone>();
      wgmma::pin<N / 2>(gradients);
    }
    const auto lottery = warp_.lottery(step.random_key, step.first_column + First);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const bool kept = !S::kDrops || lottery.keeps(i);
      if constexpr (kDifferentiates) {
        const float expectation = summary(expectations, kExpectation, i);
        gradients[i] = weights[i] * fmaf(kept ? gradients[i] : 0.f, step.weight_gradient, expectation);
      }
      weights[i] = kept ? weights[i] : 0.f;
    }
    if constexpr (kDifferentiates) wgmma::pin<N / 2>(gradients);
    if constexpr (First + N == kColumns) warp_.free_early();

    if constexpr (kResults == 2) wgmma::keep_order<-2>(step.first_column);  // one product alone has ended by now
    if constexpr (!Alone) finish_sums();
    if constexpr (!Alone && First == 0) warp_.free_late();
    to_operand<N>(kDifferentiates ? gradients : weights, operands_);
    if constexpr (kResults == 2) to_operand<N>(weights, operands_ + N / 8);
  }

  // Where a row or a column has a step of its own, logits are taken in floats. This leaves the scores that give their
  // weights under the usual `offsets` and `kOwnSlope`. The least such weight rounds to 0, as its gradient does.
  __device__ void apply_own_steps(uint32_t* scores, const float* offsets, int first) const {
    const unsigned lane = fresh_lane();
    float factors[2], starts[2][2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      factors[row] = warp_.row_score(row, lane) / kExponentSpan;
      if constexpr (!kKeys) starts[row][0] = starts[row][1] = row_summary(kLogitOffset, warp_.row(row, lane));
    }
    warp_.template apply_column_steps<N>(scores, first, lane);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if (kKeys && i % 4 == 0) {
        load_pair(starts[0], warp_.summaries(kLogitOffset) + first + column_of(i));
        starts[1][0] = starts[0][0], starts[1][1] = starts[0][1];
      }
      const float height = __saturatef(fmaf(__uint_as_float(scores[i]), factors[row_of(i)], starts[row_of(i)][i % 2]));
      const float shifted = fmaf(height, 2 * kExponentSpan, 512 + 2 * kLeastExponent);
      scores[i] = __float_as_uint(shifted) - __float_as_uint(summary(offsets, kScoreOffset, i));
    }
  }

  // In dq or dk.
  __device__ void undo_balance() {
    const float2* pairs = reinterpret_cast<const float2*>(warp_.scales().balance(warp_.p.scales) + warp_.column());
#pragma unroll
    for (int i = 0; i < D / 2; ++i) {
      const float2 pair = __ldg(pairs + i / 4 * 4);
      const float balance = i % 2 ? pair.y : pair.x;
      sums_[i] *= kKeys ? quick_reciprocal(balance) : balance;
    }
  }

  __device__ float row_summary(int which, int row) const {
    const int64_t head = warp_.work().entry * warp_.p.heads + warp_.work().head;
    return warp_.p.statistics[(kSummaries * head + which) * warp_.p.statistics_length + row];
  }

  // The query's, which is a column for keys and otherwise a row.
  __device__ float summary(const float* loaded, int which, int i) const {
    return kKeys ? loaded[i / 4 * 2 + i % 2] : own_summaries_[which][row_of(i)];
  }

  __device__ static void load_pair(float* values, const float* from) {
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(values[0]), "=f"(values[1]) : "r"(shared_address(from))
                 : "memory");
  }

  __device__ void load_summaries(float* values, int which, int first) const {
#pragma unroll
    for (int j = 0; j < N / 8; ++j) load_pair(values + 2 * j, warp_.summaries(which) + first + 8 * j);
  }

  template <int Channels>
  __device__ void start_piece(int result, int first, int channel) {
    warp_.template start_late<N, Formats::e5m2_e4m3, Channels>(sums_ + (result * D + channel) / 2,
                                                               operands_ + result * N / 8, result, first, channel,
                                                               summing_);
  }

  __device__ void start_sums(int first) {
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      start_piece<(D < kSlab ? D : kSlab)>(i, first, 0);
      if constexpr (D > kSlab) start_piece<D - kSlab>(i, first, kSlab);
    }
    wgmma::commit();
    summing_ = true;
  }

  __device__ void finish_sums() {
    wgmma::wait<0>();
    wgmma::pin<kSums>(sums_), wgmma::pin<kColumns / 8>(operands_);
  }

  // Only this thread touches these, so its additions keep their order.
  __device__ float4* aside() const {
    return reinterpret_cast<float4*>(warp_.p.scratch + kScratchHeader) + blockIdx.x * (kScratchFloats / 4) +
           threadIdx.x;
  }

  __device__ void set_aside(bool add) {
    float4* to = aside();
    const auto four = [&](int i) { return float4{sums_[4 * i], sums_[4 * i + 1], sums_[4 * i + 2], sums_[4 * i + 3]}; };
    if (add) {
#pragma unroll
      for (int i = 0; i < kSums / 4; ++i) add_to_global(to + i * kMathThreads, four(i));
    } else {
#pragma unroll
      for (int i = 0; i < kSums / 4; ++i) __stcg(to + i * kMathThreads, four(i));
    }
    summing_ = false;
  }

  __device__ void take_back() {
    const float4* from = aside();
#pragma unroll
    for (int i = 0; i < kSums / 4; ++i) {
      const float4 earlier = __ldcg(from + i * kMathThreads);
      sums_[4 * i] += earlier.x, sums_[4 * i + 1] += earlier.y, sums_[4 * i + 2] += earlier.z,
          sums_[4 * i + 3] += earlier.w;
    }
  }

  Warp<S>& warp_;
  float sums_[kSums], own_summaries_[2][2];
  bool summing_ = false;  // the next product adds to the sums, and does not replace them
  uint32_t operands_[kColumns / 8];  // the scores' gradients, the weights, or both
};

}  // namespace distfp8::attention
