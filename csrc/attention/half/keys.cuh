// The backward of 16-bit attention, for a tile of keys, whose gradients it sums in registers. Unless the heads are
// wide, the scores' gradients also go through shared memory, for a share of dq: so one pass of five products does it
// all.
#pragma once

#include "attention/half/dq.cuh"
#include "attention/half/logits.cuh"

namespace distfp8::half_attention {

template <class S>
class Keys {
  using T = typename S::T;
  static constexpr int kValues = S::kValues, kWords = kValues / 2, kSlabBytes = S::kRows * 128;
  static constexpr int kPieceSums = Outbox<S>::kPieceSums;
  static constexpr bool kDrops = S::kFeatures & kDropout;

  // The scores' gradients have a row for each key.
  using Gradients = uint8_t[S::kColumns / kSlab][kSlabBytes];

  struct ForDq {
    Gradients gradients[2];
    Outbox<S> outbox;
  };

  struct ForSharedRows {
    Gradients gradients[1];  // for a cap's derivatives alone
    float4 weights[kValues / 4][128];
  };

 public:
  using Shared = Loaded<S, std::conditional_t<S::kAddsDq, ForDq, ForSharedRows>>;

  __device__ static void run(Warp<S>& warp, Shared& shared) {
    Keys keys(warp, shared);
    if constexpr (S::kAddsDq) {
      warp.for_each_work([&](int steps) { keys.sum_both(steps); });
      Outbox<S>::close(warp.index / 4);
    } else if (warp.index < 4) {
      warp.for_each_work([&](int steps) { keys.sum_values(steps); });
    } else {
      named_barrier::arrive<256>(kWeightsRead);
      warp.for_each_work([&](int steps) { keys.sum_keys(steps); });
    }
  }

  __device__ static void assist(const Problem& p, Shared& shared, int spare) {
    if constexpr (S::kAddsDq) {
      if (spare < 2) shared.own.outbox.send_all(p, shared.notes, spare);
    }
  }

 private:
  static constexpr int kWeightsWritten = 1, kWeightsRead = 2;

  __device__ Keys(Warp<S>& warp, Shared& shared) : warp_(warp), p_(warp.p), shared_(shared) {}

  // Each piece of arithmetic runs beside a product of the same warpgroup. The two take turns to write their scores'
  // gradients, and so stay out of step. The one that leads therefore makes its piece of dq a step late.
  __device__ void sum_both(int steps) {
    float dk[S::kKeyChannels / 2] = {}, dv[S::kValueChannels / 2] = {};
    if (steps > 0) {
      constexpr bool kLateValues = S::kColumns > kSlab;  // there are no registers for the weights' operand before
      const int group = warp_.index / 4;
      const bool leads = group == 0, early_turn = S::has(kCap, p_.score_mod.cap);  // for its derivatives
      bool behind = !leads;  // the other warpgroup's gradients come before this one's next
      float x[kValues];
      warp_.await_own(), warp_.await_first();
      warp_.template start_scores<0>(x);
      wgmma::wait<0>(), wgmma::pin<kValues>(x);
#pragma unroll 1
      do {
        float gradients[kValues], dq[kPieceSums];
        uint32_t weights[kWords], operand[kWords];
        warp_.await_second();
        warp_.template start_scores<1>(gradients);
        if (behind && early_turn) named_barrier::sync<256>(1 + group);
        weigh(x);
        if constexpr (kLateValues) wgmma::pin<kValues>(x), wgmma::keep_order<-1>(steps);
        else to_operand<T, kValues, kDrops>(x, weights), warp_.template start_sums<1>(dv, weights);
        wgmma::wait<!kLateValues>(), wgmma::pin<kValues>(gradients);
        differentiate(x, gradients);
        to_operand<T, kValues>(gradients, operand);
        if constexpr (kLateValues)
          to_operand<T, kValues, kDrops>(x, weights), warp_.template start_sums<1>(dv, weights);
        warp_.template start_sums<0>(dk, operand);
        if (behind && !early_turn) named_barrier::sync<256>(1 + group);
        write_gradients(operand);
        named_barrier::arrive<256>(2 - group);
        wgmma::wait<1>(), warp_.template pin_sums<1>(dv, weights);
        warp_.free_second();
        if (!leads) named_barrier::sync<128>(3);
        start_dq(dq, buffer_.stage() ^ leads, group), buffer_.advance();
        wgmma::wait<1>(), warp_.template pin_sums<0>(dk, operand);
        warp_.free_first();
        if (--steps) warp_.await_first();
        warp_.template start_scores<0>(x);  // of nothing after the last step: a branch would serialize the products
        wgmma::wait<1>(), wgmma::pin<kPieceSums>(dq);
        if (steps == 0 && !leads) warp_.free_own();
        if (behind) shared_.own.outbox.put(group, dq, result_scale());
        behind = true;
        wgmma::wait<0>(), wgmma::pin<kValues>(x);
      } while (steps);
      if (leads) {
        float dq[kPieceSums];
        named_barrier::sync<256>(1);
        start_dq(dq, buffer_.stage() ^ 1, 0);
        wgmma::wait<0>(), wgmma::pin<kPieceSums>(dq);
        warp_.free_own();
        shared_.own.outbox.put(0, dq, result_scale());
      }
    }
    store<0>(dk), store<1>(dv);
  }

  // Where the warpgroups share their rows, one makes the weights and dv, and the other the scores' gradients and dk.
  // A cap's derivatives pass between them too, which keeps their place busy for longer.
  __device__ void sum_values(int steps) {
    float dv[S::kValueChannels / 2] = {};
    if (steps > 0) {
      const bool capped = S::has(kCap, p_.score_mod.cap);
      float x[kValues];
      warp_.await_own(), warp_.await_first();
      warp_.template start_scores<0>(x);
      wgmma::wait<0>(), wgmma::pin<kValues>(x);
#pragma unroll 1
      do {
        uint32_t weights[kWords];
        if (--steps == 0) warp_.free_own();
        if (capped) named_barrier::sync<256>(kWeightsRead);
        weigh(x);
        if (!capped) named_barrier::sync<256>(kWeightsRead);
#pragma unroll
        for (int i = 0; i < kValues; i += 4) handed_over(i) = {x[i], x[i + 1], x[i + 2], x[i + 3]};
        named_barrier::arrive<256>(kWeightsWritten);
        warp_.free_first(), warp_.await_second();
        to_operand<T, kValues, kDrops>(x, weights), warp_.template start_sums<1>(dv, weights);
        // With two stages the next may be late, and waiting for it would hold this one.
        if constexpr (S::kStages == 2) wgmma::wait<0>(), warp_.free_second();
        if (steps) warp_.await_first();
        warp_.template start_scores<0>(x);  // as above
        wgmma::wait<1>(), warp_.template pin_sums<1>(dv, weights);
        if constexpr (S::kStages > 2) warp_.free_second();
        wgmma::wait<0>(), wgmma::pin<kValues>(x);
      } while (steps);
    }
    store<1>(dv);
  }

  __device__ void sum_keys(int steps) {
    float dk[S::kKeyChannels / 2] = {};
    if (steps > 0) warp_.await_own();
#pragma unroll 1
    for (const bool capped = S::has(kCap, p_.score_mod.cap); steps > 0; --steps) {
      float x[kValues], gradients[kValues];
      uint32_t operand[kWords];
      warp_.await_second();
      warp_.template start_scores<1>(gradients);
      warp_.await_first();
      wgmma::wait<0>(), wgmma::pin<kValues>(gradients);
      warp_.free_second();
      if (steps == 1) warp_.free_own();
      named_barrier::sync<256>(kWeightsWritten);
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        const float4 four = handed_over(i);
        x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
      }
      if (!capped) named_barrier::arrive<256>(kWeightsRead);
      differentiate(x, gradients);
      if (capped) named_barrier::arrive<256>(kWeightsRead);
      to_operand<T, kValues>(gradients, operand), warp_.template start_sums<0>(dk, operand);
      wgmma::wait<0>(), warp_.template pin_sums<0>(dk, operand);
      warp_.free_first();
    }
    store<0>(dk);
  }

  __device__ float4& handed_over(int i) const { return shared_.own.weights[i / 4][threadIdx.x % 128]; }

  // The four of a summary's values for this thread's eight from i on.
  __device__ static float4 four_of(const float* values, int i) {
    return *reinterpret_cast<const float4*>(values + 2 * i + threadIdx.x % 4 * 4);
  }

  __device__ static float of_value(const float4& four, int j) {
    const float2 pair = j < 4 ? float2{four.x, four.y} : float2{four.z, four.w};
    return j % 2 ? pair.y : pair.x;
  }

  // Until the scores' gradients take their place, a cap's derivatives lie there in FP16.
  __device__ uint4& derivatives(int i) const {
    uint8_t* rows = shared_.own.gradients[buffer_.stage()][i / 32] + warp_.place() * kWarpRows * 128;
    return reinterpret_cast<uint4*>(rows)[i % 32 * 4 + warp_.lane()];
  }

  // From scores to weights. Those that are dropped become negative.
  __device__ void weigh(float* x) const {
    const Logits<S> logits(warp_, warp_.step());
    logits.apply(x, [&](int i, const float* found) {
      uint32_t words[4];
      to_operand<__half, 8>(found, words);
      derivatives(i) = {words[0], words[1], words[2], words[3]};
    });
#pragma unroll
    for (int i = 0; i < kValues; i += 8) {
      const float4 offsets = four_of(warp_.summary().offsets, i);
#pragma unroll
      for (int j = 0; j < 8; ++j) x[i + j] = quick_exp2(fmaf(x[i + j], p_.unit, of_value(offsets, j)));
    }
    if (S::has(kDropout, p_.dropout.threshold)) {
      const auto lottery = logits.lottery();
#pragma unroll
      for (int i = 0; i < kValues; ++i) x[i] = lottery.keeps(i) ? x[i] : -x[i];
    }
  }

  // From the weights' gradients to the scores'.
  __device__ void differentiate(const float* weights, float* gradients) const {
    const ScoreMod& score_mod = p_.score_mod;
    const float gain = p_.dropout_gain * p_.gradient_scale;
    if (S::has(kDropout, p_.dropout.threshold)) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) gradients[i] = weights[i] < 0 ? 0 : gradients[i];
    }
#pragma unroll
    for (int i = 0; i < kValues; i += 8) {
      const float4 expectations = four_of(warp_.summary().expectations, i);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        gradients[i + j] = fabsf(weights[i + j]) * fmaf(gradients[i + j], gain, of_value(expectations, j));
    }
    const Logits<S> logits(warp_, warp_.step());
    const bool trains_bias = S::kTakesBias && score_mod.bias_gradient.data, early = S::has(kOthers, score_mod.early);
    if (trains_bias && !early) logits.add_to_bias(gradients);
    if (S::has(kCap, score_mod.cap)) {
#pragma unroll
      for (int i = 0; i < kValues; i += 8) {
        const uint4 words = derivatives(i);
        const Pack<__half> found = {words.x, words.y, words.z, words.w};
#pragma unroll
        for (int j = 0; j < 8; ++j) gradients[i + j] *= found[j];
      }
      __syncwarp();
    }
    if (trains_bias && early) logits.add_to_bias(gradients);
  }

  __device__ void write_gradients(const uint32_t* operand) const {
    const uint32_t rows = shared_address(shared_.own.gradients[buffer_.stage()]) + warp_.place() * kWarpRows * 128;
#pragma unroll
    for (int slab = 0; slab < S::kColumns / kSlab; ++slab)
      write_box<2>(rows + slab * kSlabBytes, operand + slab * kBoxWords, warp_.lane());
    tma::fence_shared();  // orders those writes before the tensor cores' reads
  }

  // It is summed over all the block's keys.
  __device__ void start_dq(float* dq, int buffer, int piece) const {
    const int queries = Outbox<S>::kByQueries ? piece : 0, channels = piece - queries;
    const uint32_t a = wgmma::descriptor(shared_address(shared_.own.gradients)) +
                       (buffer * (S::kColumns / kSlab) + queries) * (kSlabBytes / 16);
    const uint32_t b = warp_.own() + channels * (kSlabBytes / 16);
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < S::kRows / 16; ++k)
      wgmma::multiply_16_bits<T, kSlab, true>(dq, a + k * 128, b + k * 128, k > 0);
    wgmma::commit();
  }

  __device__ float result_scale() const { return S::kScalesResults ? p_.result_scale : 1; }

  // dk or dv.
  template <int Result>
  __device__ void store(const float* sums) const {
    const float factor = !Result ? result_scale() : kDrops ? p_.dropout_gain : 1;
#pragma unroll
    for (int which = 0; which < 2; ++which)
      warp_.template store<Result ? S::kValueChannels : S::kKeyChannels>(p_.results[Result], sums, which, factor);
  }

  Warp<S>& warp_;
  const Problem& p_;
  Shared& shared_;
  Cursor<2> buffer_;
};

}  // namespace distfp8::half_attention
