// The backward of 16-bit attention, in one pass of five products. A block sums its keys' gradients in registers. The
// scores' gradients also go through shared memory, for a share of dq, which is added in FP32 in global memory.
#pragma once

#include "attention/half/dq.cuh"
#include "attention/half/logits.cuh"

namespace distfp8::sixteen {

template <class S>
class Backward {
  using T = typename S::T;
  using Pieces = Outbox<S>;
  static constexpr int kValues = S::kValues, kWords = kValues / 2, kSlabBytes = S::kRows * 128;
  static constexpr int kPieceSums = Pieces::kPieceSums;
  static constexpr bool kDrops = S::kFeatures & kDropout;

 public:
  struct Shared {
    Stages<S> stages;
    uint8_t gradients[2][S::kColumns / kSlab][kSlabBytes];  // of the scores, with a row for each key
    Pieces outbox;
    float4 weights[S::kSharesRows ? kValues / 4 : 1][S::kSharesRows ? 128 : 1];
    Notes<S> notes;
    uint64_t weights_written, gradients_written[2];

    __device__ void init() {
      notes.init();
      for (uint64_t* barrier : {&weights_written, gradients_written, gradients_written + 1})
        mbarrier::init(shared_address(barrier), 4);
    }
  };

  __device__ static void run(Warp<S>& warp, Shared& shared) {
    Backward backward(warp, shared);
    if constexpr (!S::kSharesRows) warp.for_each_work([&](int steps) { backward.sum_both(steps); });
    else if (warp.index >= 4) warp.for_each_work([&](int steps) { backward.sum_values(steps); });
    else warp.for_each_work([&](int steps) { backward.sum_keys(steps); });
    for (int box = warp.index / 4; box < Pieces::kBoxes; box += 2) Pieces::close(box);
  }

  __device__ static void assist(const Problem& p, Shared& shared, int spare) {
    if (spare < Pieces::kBoxes) shared.outbox.send_all(p, shared.notes, spare);
  }

 private:
  __device__ Backward(Warp<S>& warp, Shared& shared) : warp_(warp), p_(warp.p), shared_(shared) {}

  // Each piece of arithmetic runs beside a product of the same warpgroup. The two take turns to write their scores'
  // gradients, and so stay out of step. The one that leads therefore makes its piece of dq a step late.
  __device__ void sum_both(int steps) {
    float dk[S::kKeyChannels / 2] = {}, dv[S::kValueChannels / 2] = {};
    if (steps > 0) {
      constexpr bool kLateValues = S::kColumns > kSlab;  // there are no registers for the weights' operand before
      const int group = warp_.index / 4;
      const bool leads = group == 0, early_turn = S::has(kCap, p_.score_mod.cap) || S::kVariant == 1;  // for its derivatives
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
        if constexpr (kLateValues) to_operand<T, kValues, kDrops>(x, weights), warp_.template start_sums<1>(dv, weights);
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
        if (behind) shared_.outbox.put(group, dq);
        behind = true;
        wgmma::wait<0>(), wgmma::pin<kValues>(x);
      } while (steps);
      if (leads) {
        float dq[kPieceSums];
        named_barrier::sync<256>(1);
        start_dq(dq, buffer_.stage() ^ 1, 0);
        wgmma::wait<0>(), wgmma::pin<kPieceSums>(dq);
        warp_.free_own();
        shared_.outbox.put(0, dq);
      }
    }
    store<0>(dk), store<1>(dv);
  }

  // Where the warpgroups share their rows, one makes the weights and dv, and the other the scores' gradients and dk.
  // Each makes some pieces of dq.
  __device__ void sum_values(int steps) {
    float dv[S::kValueChannels / 2] = {};
    if (steps > 0) {
      warp_.await_own();
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        float x[kValues];
        uint32_t weights[kWords];
        warp_.await_first();
        warp_.template start_scores<0>(x);
        if (step > 0) await_gradients();  // so the weights before have been read
        wgmma::wait<0>(), wgmma::pin<kValues>(x);
        // Every warp has made its last dq from where the derivatives go.
        if (S::has(kCap, p_.score_mod.cap)) named_barrier::sync<128>(1);
        weigh(x);
#pragma unroll
        for (int i = 0; i < kValues; i += 4) shared_.weights[i / 4][threadIdx.x % 128] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
        mbarrier::arrive_as_warp(shared_address(&shared_.weights_written));
        warp_.free_first(), warp_.await_second();
        to_operand<T, kValues, kDrops>(x, weights), warp_.template start_sums<1>(dv, weights);
        wgmma::wait<0>(), warp_.template pin_sums<1>(dv, weights);
        warp_.free_second();
        if (step > 0) make_dq<1>();
        buffer_.advance();
      }
      await_gradients(), make_dq<1>();
      warp_.free_own();
    }
    store<1>(dv);
  }

  __device__ void sum_keys(int steps) {
    float dk[S::kKeyChannels / 2] = {};
    if (steps > 0) {
      warp_.await_own();
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        float x[kValues], gradients[kValues];
        uint32_t operand[kWords];
        warp_.await_second();
        warp_.template start_scores<1>(gradients);
        warp_.await_first();
        wgmma::wait<0>(), wgmma::pin<kValues>(gradients);
        warp_.free_second();
        mbarrier::wait(shared_address(&shared_.weights_written), buffer_.stage());
#pragma unroll
        for (int i = 0; i < kValues; i += 4) {
          const float4 four = shared_.weights[i / 4][threadIdx.x % 128];
          x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
        }
        differentiate(x, gradients);
        to_operand<T, kValues>(gradients, operand);
        warp_.template start_sums<0>(dk, operand);
        write_gradients(operand);
        mbarrier::arrive_as_warp(shared_address(shared_.gradients_written + buffer_.stage()));
        buffer_.advance();
        wgmma::wait<0>(), warp_.template pin_sums<0>(dk, operand);
        warp_.free_first();
        await_gradients(), make_dq<0>();
      }
      warp_.free_own();
    }
    store<0>(dk);
  }

  // Those of the step before `buffer_`'s.
  __device__ void await_gradients() const {
    const uint32_t stage = buffer_.stage() ^ 1;
    mbarrier::wait(shared_address(shared_.gradients_written + stage), buffer_.parity() ^ stage);
  }

  // Every other piece from `First` on, for the same step.
  template <int First>
  __device__ void make_dq() {
#pragma unroll 1
    for (int piece = First; piece < Pieces::kPieces; piece += 2) {
      float dq[kPieceSums];
      start_dq(dq, buffer_.stage() ^ 1, piece);
      wgmma::wait<0>(), wgmma::pin<kPieceSums>(dq);
      shared_.outbox.put(piece, dq);
    }
  }

  // The four of a summary's values for this thread's eight from i on.
  __device__ static float4 four_of(const float* values, int i) {
    return *reinterpret_cast<const float4*>(values + 2 * i + threadIdx.x % 4 * 4);
  }

  __device__ static float of_value(const float4& four, int j) { return (j / 4 ? (j % 2 ? four.w : four.z) : j % 2 ? four.y : four.x); }

  // Until the scores' gradients take their place, a cap's derivatives lie there in FP16.
  __device__ uint4& derivatives(int i) const {
    uint8_t* rows = shared_.gradients[buffer_.stage()][i / 32] + warp_.place() * kWarpRows * 128;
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
    const bool trains_bias = S::has(kOthers, score_mod.bias_gradient.data);
    if (trains_bias && !score_mod.early) {
      logits.add_to_bias(gradients);
#pragma unroll
      for (int i = 0; i < kValues; ++i) gradients[i] *= score_mod.scale;
    }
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
    if (trains_bias && score_mod.early) logits.add_to_bias(gradients);
  }

  __device__ void write_gradients(const uint32_t* operand) const {
    const uint32_t rows = shared_address(shared_.gradients[buffer_.stage()]) + warp_.place() * kWarpRows * 128;
#pragma unroll
    for (int slab = 0; slab < S::kColumns / kSlab; ++slab)
      write_box<2>(rows + slab * kSlabBytes, operand + slab * kBoxWords, warp_.lane());
    tma::fence_shared();  // orders those writes before the tensor cores' reads
  }

  // It is summed over all the block's keys.
  __device__ void start_dq(float* dq, int buffer, int piece) const {
    const int queries = Pieces::kChannelSlabs > 1 ? 0 : piece, channels = piece - queries;
    const uint32_t a = wgmma::descriptor(shared_address(shared_.gradients)) +
                       (buffer * (S::kColumns / kSlab) + queries) * (kSlabBytes / 16);
    const uint32_t b = warp_.own() + channels * (kSlabBytes / 16);
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < S::kRows / 16; ++k) wgmma::multiply_16_bits<T, kSlab, true>(dq, a + k * 128, b + k * 128, k > 0);
    wgmma::commit();
  }

  // dk or dv.
  template <int Result>
  __device__ void store(const float* sums) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      warp_.template store<Result ? S::kValueChannels : S::kKeyChannels>(p_.results[Result], sums, which,
                                                                         Result && kDrops ? p_.dropout_gain : 1);
    }
  }

  Warp<S>& warp_;
  const Problem& p_;
  Shared& shared_;
  Cursor<2> buffer_;
};

}  // namespace distfp8::sixteen
