// The forward of byte attention, for one tile of queries.
//
// A weight's E4M3 byte is its logit in eighths of a bit, so there is no exponential and no conversion. The bytes count
// from a base just far enough below the tile's own row maximum, so an attention sink elsewhere cannot flush them. That
// base is a whole number of bits, so the rounding does not depend on the tiling.
//
// The product with V also totals those bytes, which makes the output a true mean of V's rows. Each tile's product is
// added in FP32, since the tensor cores keep only about 13 bits of a sum.
#pragma once

#include "attention/warp.cuh"

namespace distfp8::attention {

template <int D, bool Drops>
class Forward {
 public:
  __device__ explicit Forward(Warp<Pass::forward, D>& warp) : warp_(warp) {}

  __device__ void run(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) step();
    finish();
  }

 private:
  static constexpr int kScores = kColumns / 2, kWords = kScores / 4, kSums = (D + kOnes) / 2;
  static constexpr float kHeadroom = 32;  // bits by which a tile may exceed the reference before that moves
  static constexpr float kExponentBias = 7;  // E4M3's

  // Each part waits for the one before. The other warpgroups' products run meanwhile.
  __device__ void step() {
    uint32_t scores[kScores], operand[kWords];
    warp_.await_early();
    wgmma::begin();
    warp_.template start_early<kColumns, Formats::int8>(scores, 0, 0);
    wgmma::commit();
    const Step step = warp_.step();
    warp_.await_late();
    wgmma::wait<0>();
    wgmma::pin<kScores>(scores);
    warp_.free_early();

    warp_.template hide<kColumns>(scores, step, 0);
    int bases[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int largest = row_maximum(scores, row);
      const float base = ceilf(fmaf(float(largest), step.score, -kForwardBits)) * step.scores_per_bit;
      bases[row] = max(__float2int_ru(base), largest - step.widest_gap);
    }
    make_room(float(bases[0]) * step.score, float(bases[1]) * step.score);
    const auto share = [&](int row) { return quick_exp2(fmaf(float(bases[row]), step.score, -references_[row])); };
    float shares[2] = {share(0), share(1)};
    wgmma::pin<2>(shares);
    // The top byte of each of these is an E4M3 number.
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = above(scores[i], -bases[row_of(i)]) * (step.slope << 4) + (1 << 23);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t* s = scores + first_of_word(i);
      operand[i] = __byte_perm(__byte_perm(s[0], s[1], 0x73), __byte_perm(s[4], s[5], 0x73), 0x5410);
    }
    add_product(operand, shares, step);
  }

  __device__ static int row_maximum(const uint32_t* scores, int row) {
    int largest[2] = {-kLargestScore, -kLargestScore};
#pragma unroll
    for (int j = 0; j < kScores / 4; ++j)
      largest[j % 2] = __vimax3_s32(largest[j % 2], scores[4 * j + 2 * row], scores[4 * j + 2 * row + 1]);
    int result = max(largest[0], largest[1]);
    result = max(result, __shfl_xor_sync(~0u, result, 1));
    return max(result, __shfl_xor_sync(~0u, result, 2));
  }

  __device__ void start(float* product, const uint32_t* operand) {
    wgmma::begin();
    warp_.template start_late<kColumns, Formats::e4m3_e4m3, D + kOnes>(product, operand, 0, 0, false);
    wgmma::commit();
  }

  __device__ static void await(float* product, uint32_t* operand) {
    wgmma::wait<0>();
    wgmma::pin<kSums>(product), wgmma::pin<kWords>(operand);
  }

  // Dropout needs a second product, since the total is of all the weights.
  __device__ void add_product(uint32_t* operand, const float* shares, const Step& step) {
    float product[kSums];
    start(product, operand);
    await(product, operand);
#pragma unroll
    for (int row = 0; row < 2; ++row) totals_[row] = fmaf(product[D / 2 + 2 * row], shares[row], totals_[row]);
    if constexpr (Drops) {
      const auto lottery = warp_.lottery(step.random_key, step.first_column);
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (!lottery.keeps(first_of_word(i / 4) + i % 4 / 2 * 4 + i % 2)) operand[i / 4] &= ~(0xffu << i % 4 * 8);
      }
      start(product, operand), await(product, operand);
    }
    warp_.free_late();
#pragma unroll
    for (int i = 0; i < D / 2; ++i) out_[i] = fmaf(product[i], shares[row_of(i)], out_[i]);
  }

  // FP32 has range to spare, so the reference lags behind the bases and the output is seldom rescaled.
  __device__ void make_room(float first, float second) {
    if (__any_sync(~0u, first > references_[0] + kHeadroom || second > references_[1] + kHeadroom)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float raised = fmaxf(references_[row], row ? second : first);
        const float decay = quick_exp2(references_[row] - raised);
        references_[row] = raised, totals_[row] *= decay;
#pragma unroll
        for (int i = 0; i < D / 2; ++i) out_[i] *= row_of(i) == row ? decay : 1.f;
      }
    }
  }

  __device__ void finish() {
    const Problem& p = warp_.p;
    const int64_t head = warp_.work().entry * p.heads + warp_.work().head;
    const HeadScales& scales = p.scales[warp_.work().head];
    const float2* centres = reinterpret_cast<const float2*>(scales.value_centre + warp_.column());
    const float step = scales.output_step, shares[2] = {__frcp_rn(totals_[0]), __frcp_rn(totals_[1])};
#pragma unroll
    for (int i = 0; i < D / 2; ++i) {
      const float2 centre = __ldg(centres + i / 4 * 4);
      out_[i] = totals_[row_of(i)] == 0 ? 0.f : fmaf(out_[i] * shares[row_of(i)], step, i % 2 ? centre.y : centre.x);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const bool inside = warp_.row(row) < warp_.work().end_row;
      float* place = p.statistics + head * p.statistics_length + warp_.row(row);
      float lse = (__log2f(totals_[row]) + (kExponentBias - kChordExcess) + references_[row]) * (1 / kLog2E);
      if (p.adds && inside) lse = merge(row, lse, *place);
      __syncwarp();  // every lane has read the old log-sum-exp
      warp_.store(p.results[0], out_, row, 1.f, false);
      if (warp_.column() == 0 && inside) *place = lse;
    }
  }

  // Joins the output with the one that is in place.
  __device__ float merge(int row, float lse, float before) {
    const Merge merged(before, lse);
    const float2* old = reinterpret_cast<const float2*>(warp_.p.results[0].data) + warp_.place(warp_.p.results[0], row);
#pragma unroll
    for (int j = 0; j < D / 8; ++j) {
      const float2 pair = old[4 * j];
      float* ours = out_ + 4 * j + 2 * row;
      ours[0] = fmaf(ours[0], merged.added, pair.x * merged.kept);
      ours[1] = fmaf(ours[1], merged.added, pair.y * merged.kept);
    }
    return merged.lse;
  }

  Warp<Pass::forward, D>& warp_;
  // The output and its weights' total count in units of 2 ^ (reference + kExponentBias).
  float out_[D / 2] = {}, totals_[2] = {}, references_[2] = {-0x1p100f, -0x1p100f};
};

}  // namespace distfp8::attention
