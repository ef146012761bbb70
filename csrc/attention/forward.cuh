// The forward of byte attention, for one tile of queries.
//
// Each tile's weights are rounded under their own row maximum, so an attention sink elsewhere cannot flush them.
// That maximum is a whole number of bits, so the rounding does not depend on the tiling. Each tile's product with V
// is then added in FP32, since the tensor cores keep only about 13 bits of a sum.
#pragma once

#include "attention/warp.cuh"

namespace distfp8::attention {

template <int D, bool Drops>
class Forward {
 public:
  __device__ explicit Forward(Warp<Pass::forward, D>& warp) : warp_(warp) {}

  __device__ void run(int steps) {
#pragma unroll 1
    for (int i = 0; i < steps; ++i) step();
    finish();
  }

 private:
  static constexpr int kScores = kColumns / 2;
  static constexpr int kScoresInTurn = kScores / 2;  // the rest cover the next warpgroup's start
  static constexpr float kHeadroom = 32;  // bits by which a tile may exceed the reference before that moves

  // Each part waits for the one before. The other warpgroups' products run during this one's exponentials.
  __device__ void step() {
    uint32_t scores[kScores], operand[kColumns / 8];
    float weights[kScores], peaks[2], sums[2] = {};
    warp_.await_early();
    wgmma::begin();
    warp_.template start_early<kColumns, Formats::int8>(scores, 0, 0);
    wgmma::commit();
    const Step step = warp_.step();
    warp_.await_late();
    wgmma::wait<0>();
    wgmma::pin<kScores>(scores);
    warp_.free_early();

    warp_.template hide<kColumns>(scores, step.first_column);
    float addends[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      peaks[row] = ceilf(float(row_maximum(scores, row)) * step.score);
      addends[row] = fmaf(-kShift, step.score, kForwardBits - peaks[row]);
    }
    make_room(peaks);
    warp_.await_turn();
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      sums[row_of(i)] += weights[i] = weight_of(scores[i], step.score, addends[row_of(i)]);
      if (i + 1 == kScoresInTurn)
        wgmma::pin<kScoresInTurn>(weights), wgmma::keep_order<-1>(step.first_column), warp_.pass_turn();
    }
    if constexpr (Drops) {
      const auto lottery = warp_.lottery(step.random_key, step.first_column);
#pragma unroll
      for (int i = 0; i < kScores; ++i) weights[i] = lottery.keeps(i) ? weights[i] : 0.f;
    }
    to_operand<kColumns, __NV_E4M3>(weights, operand);
    add_product(operand, peaks, sums);
  }

  __device__ static int row_maximum(const uint32_t* scores, int row) {
    int largest[2] = {int(kHidden), int(kHidden)};
#pragma unroll
    for (int j = 0; j < kScores / 4; ++j)
      largest[j % 2] = __vimax3_s32(largest[j % 2], scores[4 * j + 2 * row], scores[4 * j + 2 * row + 1]);
    int result = max(largest[0], largest[1]);
    result = max(result, __shfl_xor_sync(~0u, result, 1));
    return max(result, __shfl_xor_sync(~0u, result, 2));
  }

  __device__ void add_product(uint32_t* operand, const float* peaks, const float* sums) {
    float product[D / 2], shares[2];
    wgmma::begin();
    warp_.template start_late<kColumns, Formats::e4m3_e4m3>(product, operand, 0, 0, false);
    wgmma::commit();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      shares[row] = power_of_two(peaks[row] - references_[row]);
      totals_[row] = fmaf(sums[row], shares[row], totals_[row]);
    }
    wgmma::wait<0>();
    wgmma::pin<D / 2>(product), wgmma::pin<kColumns / 8>(operand);
    warp_.free_late();
#pragma unroll
    for (int i = 0; i < D / 2; ++i) out_[i] = fmaf(product[i], shares[row_of(i)], out_[i]);
  }

  // FP32 has range to spare, so the reference lags behind the maximum and the output is seldom rescaled.
  __device__ void make_room(const float* peaks) {
    if (__any_sync(~0u, peaks[0] > references_[0] + kHeadroom || peaks[1] > references_[1] + kHeadroom)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float raised = fmaxf(references_[row], peaks[row]), decay = power_of_two(references_[row] - raised);
        references_[row] = raised, totals_[row] *= decay;
#pragma unroll
        for (int i = 0; i < D / 2; ++i) out_[i] *= row_of(i) == row ? decay : 1.f;
      }
    }
  }

  __device__ void finish() {
    const Problem& p = warp_.p;
    const int64_t head = warp_.work().entry * p.heads + warp_.work().head;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float total = totals_[row] + __shfl_xor_sync(~0u, totals_[row], 1);
      total += __shfl_xor_sync(~0u, total, 2);
      const float share = total == 0 ? 0.f : __frcp_rn(total);
#pragma unroll
      for (int i = 0; i < D / 2; ++i) out_[i] *= row_of(i) == row ? share : 1.f;
      warp_.store(p.results[0], out_, row, p.factors[warp_.work().head].results[0]);
      if (warp_.column() == 0 && warp_.row(row) < warp_.work().end_row) {
        p.statistics[head * p.rows + warp_.row(row)] =
            (__log2f(total) + (references_[row] - kForwardBits)) * (1 / kLog2E);
      }
    }
  }

  Warp<Pass::forward, D>& warp_;
  // The output and its weights' total count in units of 2 ^ (reference - kForwardBits).
  float out_[D / 2] = {}, totals_[2] = {}, references_[2] = {-0x1p100f, -0x1p100f};
};

}  // namespace distfp8::attention
