// The forward of 16-bit attention. A step's softmax runs beside the product of the step before with V, and the
// warpgroups take turns at the tensor cores.
#pragma once

#include "attention/half/logits.cuh"
#include "common/lanes.cuh"

namespace distfp8::half_attention {

template <class S>
class Forward {
 public:
  using Shared = Loaded<S>;

  __device__ static void run(Warp<S>& warp, Shared&) {
    if (warp.index / 4 == S::kGroups - 1) pass_turn(warp);
    warp.for_each_work([&](int steps) {
      Forward forward(warp);
      if (steps > 0) forward.walk(steps);
      forward.finish();
    });
  }

  __device__ static void assist(const Problem&, Shared&, int) {}

 private:
  using T = typename S::T;
  static constexpr int kValues = S::kValues, kSums = S::kValueChannels / 2;
  // Bits by which a logit may exceed the reference before that moves. A weight that dominates its row is then
  // exactly 1.
  static constexpr float kHeadroom = 1;
  static constexpr float kLeastLogit = -0x1p17f;  // see `least_logit` in distfp8/kernels/attention/task.py

  __device__ explicit Forward(Warp<S>& warp) : warp_(warp), p_(warp.p) {}

  __device__ static void await_turn(const Warp<S>& warp) { named_barrier::sync<256>(1 + warp.index / 4); }

  __device__ static void pass_turn(const Warp<S>& warp) {
    named_barrier::arrive<256>(warp.index / 4 == S::kGroups - 1 ? 1 : 2 + warp.index / 4);
  }

  __device__ void walk(int steps) {
    uint32_t operand[kValues / 2];
    if (p_.adds) warp_.prefetch_sums(p_.results[0]);
    warp_.await_own();
    step<true>(operand, steps == 1);
#pragma unroll 1
    while (--steps) step<false>(operand, steps == 1);
    warp_.await_second();
    warp_.template start_sums<1>(out_, operand);
    wgmma::wait<0>(), warp_.template pin_sums<1>(out_, operand);
    warp_.free_second();
  }

  template <bool First>
  __device__ void step(uint32_t* operand, bool last) {
    float x[kValues], decays[2];
    warp_.await_first();
    const Step step = warp_.step();
    if constexpr (!First) warp_.await_second();
    await_turn(warp_);
    warp_.template start_scores<0>(x);
    if constexpr (!First) warp_.template start_sums<1>(out_, operand);
    pass_turn(warp_);
    wgmma::wait<!First>(), wgmma::pin<kValues>(x);
    warp_.free_first();
    if (last) warp_.free_own();
    const bool moved = weigh(x, step, decays);
    if constexpr (!First) {
      wgmma::pin<kValues>(x), wgmma::keep_order<-1>(step.column);
      wgmma::wait<0>(), warp_.template pin_sums<1>(out_, operand);
      warp_.free_second();
      if (moved) {
#pragma unroll
        for (int i = 0; i < kSums; ++i) out_[i] *= decays[row_of(i)];
      }
    }
    to_operand<T, kValues>(x, operand);
  }

  // From scores to weights. If it moves the references, the output must decay.
  __device__ bool weigh(float* x, const Step& step, float (&decays)[2]) {
    const Logits<S> logits(warp_, step);
    logits.apply(x, [](int, const float*) {});
    const auto larger = [](float a, float b) { return S::kGeneral ? max_keeping_nan(a, b) : fmaxf(a, b); };
    float tops[4] = {x[0], x[1], x[2], x[3]};
#pragma unroll
    for (int i = 4; i < kValues; ++i) tops[i % 4] = larger(tops[i % 4], x[i]);
    const float unit = p_.unit, top[] = {larger(tops[0], tops[1]) * unit, larger(tops[2], tops[3]) * unit};
    if constexpr (S::kGeneral) peak_ = larger(peak_, larger(top[0], top[1]));
    const bool moved = __any_sync(~0u, (top[0] > references_[0] + kHeadroom) | (top[1] > references_[1] + kHeadroom));
    if (moved) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const float raised = fmaxf(references_[which], across_lanes<4>(top[which], larger));
        decays[which] = quick_exp2(references_[which] - raised);
        references_[which] = raised, totals_[which] *= decays[which];
      }
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      totals_[row_of(i)] += x[i] = quick_exp2(fmaf(x[i], unit, -references_[row_of(i)]));
    if (S::has(kDropout, p_.dropout.threshold)) {
      const auto lottery = logits.lottery();
#pragma unroll
      for (int i = 0; i < kValues; ++i) x[i] = lottery.keeps(i) ? x[i] : 0;
    }
    return moved;
  }

  __device__ void finish() {
    const Work& work = warp_.work();
    const Heads& result = p_.results[0];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const bool inside = warp_.row(which) < work.end_row;
      const bool hidden = S::has(kBias, p_.score_mod.bias.data) && references_[which] < kLeastLogit * kLog2E;
      const float total = sum_of_lanes<4>(hidden ? 0 : totals_[which]);
      const float share = total == 0 ? 0 : p_.dropout_gain * quick_reciprocal(total);
      float lse = (references_[which] + __log2f(total)) * (1 / kLog2E);
      float* const place = p_.lse + (int64_t(work.entry) * p_.heads + work.head) * p_.lse_stride + warp_.row(which);
      if (result.type == Type::float32) {
        const Merge merged(p_.adds && inside ? *place : -INFINITY, lse);
        warp_.template store_in_fp32<S::kValueChannels>(result, out_, which, share * merged.added, merged.kept);
        lse = merged.lse;
      } else {
        warp_.template store<S::kValueChannels>(result, out_, which, share);
      }
      __syncwarp();  // every lane has read the old log-sum-exp
      if (inside && warp_.column() == 0) *place = lse;
    }
    if (S::kGeneral && p_.score_mod.peaks) raise_peak(in_global<float>(p_.score_mod.peaks) + work.head);
  }

  // A NaN wins. Negative floats fall as their bits rise.
  __device__ void raise_peak(float* peak) const {
    const float value = across_lanes<32>(peak_, [](float a, float b) { return max_keeping_nan(a, b); }) * (1 / kLog2E);
    if (warp_.lane() > 0) return;
    if (value < 0) atomicMin(reinterpret_cast<uint32_t*>(peak), __float_as_uint(value));
    else atomicMax(reinterpret_cast<int*>(peak), __float_as_int(fabsf(value)));
  }

  Warp<S>& warp_;
  const Problem& p_;
  // The output and its weights' total count in units of 2 ^ reference.
  float out_[kSums] = {}, totals_[2] = {}, references_[2] = {-0x1p127f, -0x1p127f}, peak_ = -INFINITY;
};

}  // namespace distfp8::half_attention
