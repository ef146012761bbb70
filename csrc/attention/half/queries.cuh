// The pass of 16-bit attention's backward that makes the dq of wide heads, from scores of its own.
#pragma once

#include "attention/half/logits.cuh"

namespace distfp8::half_attention {

template <class S>
class Queries {
 public:
  using Shared = Loaded<S>;

  __device__ static void run(Warp<S>& warp, Shared&) {
    warp.for_each_work([&](int steps) {
      Queries queries(warp);
      if (steps > 0) queries.walk(steps);
      queries.finish();
    });
  }

  __device__ static void assist(const Problem&, Shared&, int) {}

 private:
  static constexpr int kValues = S::kValues;

  __device__ explicit Queries(Warp<S>& warp) : warp_(warp), p_(warp.p) {}

  __device__ void walk(int steps) {
    const Work& work = warp_.work();
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int i = min(warp_.row(which), work.end_row - 1) - work.first_row;
      const auto& tile = static_cast<const QueryTile<S::kColumns>*>(p_.query_tiles)[work.query_tile + i / S::kColumns];
      offsets_[which] = tile.summary.offsets[place_in_summary(i % S::kColumns)];
      expectations_[which] = tile.summary.expectations[place_in_summary(i % S::kColumns)];
    }
    uint32_t operand[kValues / 2];
    warp_.await_own();
    step<true>(operand, steps == 1);
#pragma unroll 1
    while (--steps) step<false>(operand, steps == 1);
    warp_.template start_sums<0>(dq_, operand);
    wgmma::wait<0>(), warp_.template pin_sums<0>(dq_, operand);
    warp_.free_first();
  }

  // It starts with the last product of the step before. The other warpgroup's products run beside its arithmetic.
  template <bool First>
  __device__ void step(uint32_t* operand, bool last) {
    float x[kValues], gradients[kValues];
    if constexpr (!First) warp_.template start_sums<0>(dq_, operand);
    warp_.await_second();
    warp_.template start_scores<1>(gradients);
    if constexpr (!First) wgmma::wait<1>(), warp_.template pin_sums<0>(dq_, operand), warp_.free_first();
    warp_.await_first();
    warp_.template start_scores<0>(x);
    wgmma::wait<1>(), wgmma::pin<kValues>(gradients);
    warp_.free_second();
    const Logits<S> logits(warp_, warp_.step());
    if (S::has(kDropout, p_.dropout.threshold)) {
      const auto lottery = logits.lottery();
#pragma unroll
      for (int i = 0; i < kValues; ++i) gradients[i] = lottery.keeps(i) ? gradients[i] : 0;
    }
    const float gain = p_.dropout_gain * p_.gradient_scale;
#pragma unroll
    for (int i = 0; i < kValues; ++i) gradients[i] = fmaf(gradients[i], gain, expectations_[row_of(i)]);
    wgmma::wait<0>(), wgmma::pin<kValues>(x);
    if (last) warp_.free_own();
    logits.apply(x, [&](int i, const float* derivatives) {
#pragma unroll
      for (int j = 0; j < 8; ++j) gradients[i + j] *= derivatives[j];
    });
#pragma unroll
    for (int i = 0; i < kValues; ++i) gradients[i] *= quick_exp2(fmaf(x[i], p_.unit, offsets_[row_of(i)]));
    to_operand<typename S::T, kValues>(gradients, operand);
  }

  __device__ void finish() {
    const Heads& result = p_.results[0];
    const float scale = S::kScalesResults ? p_.result_scale : 1;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (result.type == Type::float32) warp_.template store_in_fp32<S::kKeyChannels>(result, dq_, which, scale, 1);
      else warp_.template store<S::kKeyChannels>(result, dq_, which, scale);
    }
  }

  Warp<S>& warp_;
  const Problem& p_;
  float dq_[S::kKeyChannels / 2] = {}, offsets_[2], expectations_[2];
};

}  // namespace distfp8::half_attention
