// The forward of byte attention, for one tile of queries.
//
// A weight's E4M3 byte is its logit in eighths of a bit, so there is no exponential and no conversion. The bytes count
// from a base just far enough below the tile's own row maximum, so an attention sink elsewhere cannot flush them. That
// base is a whole number of bits, so the rounding does not depend on the tiling.
//
// The product with V also totals those bytes, which makes the output a true mean of V's rows. Each tile's product is
// added in FP32, since the tensor cores keep only about 13 bits of a sum.
//
// Where a row or a column has a step of its own, the same bytes are reached through floats, which takes longer.
#pragma once

#include "attention/warp.cuh"
#include "common/lanes.cuh"

namespace distfp8::attention {

template <class S>
class Forward {
 public:
  __device__ explicit Forward(Warp<S>& warp) : warp_(warp) {}

  __device__ void run(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) step();
    finish();
  }

 private:
  static constexpr int kColumns = S::kColumns, kScores = kColumns / 2, kWords = kScores / 4;
  static constexpr int D = S::kChannels, kPiece = D < kSlab ? D : kSlab;  // of V, and those in one product
  static constexpr float kHeadroom = 32;  // bits by which a tile may exceed the reference before that moves
  static constexpr float kExponentBias = 7;  // E4M3's

  // Each part waits for the one before. The other warpgroups' products run meanwhile.
  __device__ void step() {
    uint32_t scores[kScores], operand[kWords];
    warp_.await_early();
    wgmma::begin();
    warp_.template start_early<0, kColumns, Formats::int8>(scores, 0);
    wgmma::commit();
    const Step step = warp_.step();
    warp_.await_late();
    wgmma::wait<0>();
    wgmma::pin<kScores>(scores);
    float shares[2];
    if (warp_.shares_steps(step)) weigh_integers(scores, step, operand, shares);
    else weigh_floats(scores, step, operand, shares);
    add_product(operand, shares, step);
  }

  __device__ void weigh_integers(uint32_t* scores, const Step& step, uint32_t* operand, float* shares) {
    warp_.free_early();
    warp_.template hide<kColumns>(scores, step, 0);
    int bases[2];
    float levels[2];
    bool blind[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int largest = row_maximum(scores, row);
      const float base = ceilf(fmaf(float(largest), step.fixed_score, -kForwardBits)) * step.scores_per_bit;
      bases[row] = max(__float2int_ru(base), largest - step.widest_gap);
      levels[row] = float(bases[row]), blind[row] = largest == -kLargestScore;
    }
    find_shares(levels, blind, step.fixed_score, shares);
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = above(scores[i], -bases[row_of(i)]) * (step.slope << 4) + (1 << 23);
    gather<3>(scores, operand);
  }

  __device__ void weigh_floats(uint32_t* scores, const Step& step, uint32_t* operand, float* shares) {
    constexpr float kLastByte = 126, kSpan = kLastByte / 8;  // E4M3's largest number, and the bits up to it
    const unsigned lane = fresh_lane();
    const float factors[2] = {warp_.row_score(0, lane), warp_.row_score(1, lane)};
    warp_.template apply_column_steps<kColumns>(scores, 0, lane);
    warp_.free_early();
    warp_.template hide<kColumns>(scores, step, 0, __float_as_uint(-INFINITY));
    float bases[2];
    bool blind[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float largest = -INFINITY;
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (row_of(i) == row) largest = fmaxf(largest, __uint_as_float(scores[i]));
      }
      largest = across_lanes<4>(largest, [](float a, float b) { return fmaxf(a, b); });
      blind[row] = largest == -INFINITY;
      bases[row] = blind[row] ? largest : ceilf(fmaf(largest, factors[row], -kForwardBits));  // a factor may be 0
      // The bounds hold already, unless the logit is too large for FP32 to have its fraction.
      const float top = fminf(fmaxf(fmaf(largest, factors[row], -bases[row]), kForwardBits - 1), kForwardBits);
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (row_of(i) != row) continue;
        // Saturation also turns the NaN of a row that sees nothing into 0.
        const float gap = __uint_as_float(scores[i]) - largest;
        const float height = __saturatef(fmaf(gap, factors[row] * (1 / kSpan), top * (1 / kSpan)));
        scores[i] = __float_as_uint(fmaf(height, kLastByte, 0x1p23f));
      }
    }
    gather<0>(scores, operand);
    find_shares(bases, blind, 1, shares);
  }

  // That byte of each word is an E4M3 number.
  template <int Byte>
  __device__ static void gather(const uint32_t* words, uint32_t* operand) {
    constexpr int kBoth = 0x40 + 0x11 * Byte;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t* w = words + first_of_word(i);
      operand[i] = __byte_perm(__byte_perm(w[0], w[1], kBoth), __byte_perm(w[4], w[5], kBoth), 0x5410);
    }
  }

  // What each row's bytes count for in the output, given their bases in units of so many bits.
  __device__ void find_shares(float* bases, const bool* blind, float unit, float* shares) {
    make_room(bases, blind, unit);
#pragma unroll
    for (int row = 0; row < 2; ++row) shares[row] = quick_exp2(fmaf(bases[row], unit, -references_[row]));
    wgmma::pin<2>(shares);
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

  template <int Channels>
  __device__ void multiply(float* product, uint32_t* operand, int channel) {
    wgmma::begin();
    warp_.template start_late<kColumns, Formats::e4m3_e4m3, Channels>(product, operand, 0, 0, channel, false);
    wgmma::commit(), wgmma::wait<0>();
    wgmma::pin<Channels / 2>(product), wgmma::pin<kWords>(operand);
  }

  // The last piece of V comes first, with its ones. Dropout takes it again, since the total is of all the weights.
  __device__ void add_product(uint32_t* operand, const float* shares, const Step& step) {
    float product[(kPiece + kOnes) / 2];
    multiply<kPiece + kOnes>(product, operand, D - kPiece);
#pragma unroll
    for (int row = 0; row < 2; ++row) totals_[row] = fmaf(product[kPiece / 2 + 2 * row], shares[row], totals_[row]);
    if constexpr (S::kDrops) {
      const auto lottery = warp_.lottery(step.random_key, step.first_column);
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (!lottery.keeps(first_of_word(i / 4) + i % 4 / 2 * 4 + i % 2)) operand[i / 4] &= ~(0xffu << i % 4 * 8);
      }
      multiply<kPiece + kOnes>(product, operand, D - kPiece);
    }
#pragma unroll
    for (int channel = D - kPiece; channel >= 0; channel -= kPiece) {
      if (channel < D - kPiece) multiply<kPiece>(product, operand, channel);
      if (channel == 0) warp_.free_late();
      float* const out = out_ + channel / 2;
#pragma unroll
      for (int i = 0; i < kPiece / 2; ++i) out[i] = fmaf(product[i], shares[row_of(i)], out[i]);
      if (channel > 0) wgmma::pin<kPiece / 2>(out);  // the next product has no other registers
    }
  }

  // FP32 has range to spare, so the reference lags behind the bases and the output is seldom rescaled. A row
  // that is `blind` to this tile must not move it, since all the logits that it does see may be lower still.
  __device__ void make_room(float* bases, const bool* blind, float unit) {
    if (__any_sync(~0u, bases[0] * unit > references_[0] + kHeadroom || bases[1] * unit > references_[1] + kHeadroom)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (blind[row]) bases[row] = -INFINITY;
        const float raised = fmaxf(references_[row], bases[row] * unit);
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
    HeadScales& scales = warp_.scales();
    const float2* centres = reinterpret_cast<const float2*>(scales.value_centre() + warp_.column());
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

  Warp<S>& warp_;
  // The output and its weights' total count in units of 2 ^ (reference + kExponentBias).
  float out_[D / 2] = {}, totals_[2] = {}, references_[2] = {-0x1p100f, -0x1p100f};
};

}  // namespace distfp8::attention
