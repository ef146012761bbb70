// A math warp's tools: the stages, its two kinds of product, masks, dropout and stores.
#pragma once

#include "attention/own_steps.cuh"
#include "attention/shape.cuh"
#include "common/ptx.cuh"
#include "common/wgmma.cuh"

namespace distfp8::attention {

using wgmma::Formats;

__device__ inline uint32_t above(uint32_t score, int offset) { return __viaddmax_s32(score, offset, 0); }

// For rare branches: the compiler cannot derive anything from this before a loop, and hold it in registers throughout.
__device__ inline unsigned fresh_lane() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Word i of an operand holds this value of a thread's, the next, and the two that are four further on.
__device__ constexpr int first_of_word(int i) { return i / 2 * 8 + i % 2 * 2; }

// Rounds N columns of values to E5M2, as the first operand of the next product.
template <int N>
__device__ void to_operand(const float* values, uint32_t* operand) {
#pragma unroll
  for (int i = 0; i < N / 8; ++i) {
    const float* v = values + first_of_word(i);
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e5m2x2.f32 low, %2, %1; cvt.rn.satfinite.e5m2x2.f32 high, %4, %3;"
        " mov.b32 %0, {low, high};}" : "=r"(operand[i]) : "f"(v[0]), "f"(v[1]), "f"(v[4]), "f"(v[5]));
  }
}

template <class S>
class Warp {
 public:
  static constexpr bool kTakesTurns = !S::kForward && S::kResults == 1;

  __device__ Warp(const Problem& problem, Shared<S>& shared, int warp) : p(problem), shared_(shared), warp_(warp) {
    if (kTakesTurns && warp / 4 == 1) pass_turn();
  }

  // Calls `body` with each tile of rows.
  template <class Body>
  __device__ void for_each_work(Body body) {
    shared_.for_each_work(work_, [&](int steps) {
      shared_.own_barriers.await(own());
      const bool marked = __any_sync(~0u, has_own_step(own_bytes(fresh_lane() % 16).x));
      heeded_ = warp_uniform(1 << warp_ | kMarkedColumns | marked * kMarkedRows);
      body(steps);
      shared_.own_barriers.free(own());
    });
  }

  __device__ const Work& work() const { return shared_.work[work_.stage()]; }
  __device__ int row(int which, unsigned lane = threadIdx.x % 32) const {
    return work().first_row + 16 * warp_ + lane / 4 + 8 * which;
  }
  __device__ static int column() { return threadIdx.x % 4 * 2; }

  __device__ void await_early() { shared_.early_barriers.await(early_); }
  __device__ void await_late() { shared_.late_barriers.await(late_); }
  __device__ void free_early() { shared_.early_barriers.free_for_pair(early_), early_.advance(); }
  __device__ void free_late() { shared_.late_barriers.free_for_pair(late_), late_.advance(); }

  // Left alone, two warpgroups fall into step, and want the same units at the same time. So they take turns.
  __device__ void await_turn() const { named_barrier::sync<256>(1 + warp_ / 4); }
  __device__ void pass_turn() const { named_barrier::arrive<256>(2 - warp_ / 4); }

  // With only the flags that this warp heeds.
  __device__ Step step() const {
    Step step = shared_.steps[early_.stage()];
    return step.flags &= heeded_, step;
  }

  __device__ const float* summaries(int which) const { return shared_.summaries[early_.stage()][which] + column(); }

  // Starts this warpgroup's rows of an own plane against N columns of an early one, from column `first`.
  template <int Plane, int N, Formats F, class Sum>
  __device__ void start_early(Sum* sums, int first) const {
    constexpr int kOwnUnits = S::kRows * kSlab / 16, kEarlyUnits = S::kColumns * kSlab / 16;
    const uint32_t a = wgmma::descriptor(shared_address(shared_.own)) +
                       (own().stage() * S::kSlabs + Plane * S::kKeySlabs) * kOwnUnits + warp_ / 4 * (64 * 8);
    const uint32_t b = wgmma::descriptor(shared_address(shared_.early)) +
                       (early_.stage() * S::kSlabs + Plane * S::kKeySlabs) * kEarlyUnits + first * 8;
#pragma unroll
    for (int k = 0; k < (Plane ? S::kValueChannels : S::kKeyChannels) / 32; ++k)
      wgmma::multiply<N, F>(sums, a + k / 4 * kOwnUnits + k % 4 * 2, b + k / 4 * kEarlyUnits + k % 4 * 2, k > 0);
  }

  // Starts an operand for those columns against `Channels` of a late plane, from that `channel` on.
  template <int N, Formats F, int Channels>
  __device__ void start_late(float* sums, const uint32_t* operand, int plane, int first, int channel, bool add) const {
    const uint32_t b = wgmma::descriptor(shared_address(shared_.late)) +
                       (late_.stage() * S::kResults + plane) * uint32_t(sizeof(shared_.late[0][0]) / 16) +
                       (channel * S::kColumns + first) / 16;
#pragma unroll
    for (int k = 0; k < N / 32; ++k)
      wgmma::multiply<Channels, F, S::kColumns>(sums, operand + 4 * k, b + 2 * k, add || k > 0);
  }

  // Of the work's sequence.
  __device__ HeadScales& scales() const {
    return HeadScales::of(p.scales, work().sequence, work().head * (S::kKeys ? p.group : 1));
  }

  __device__ static bool is_plain(const Step& step) { return !step.flags; }

  // Whether all these columns and all this warp's rows have their heads' shared steps.
  __device__ static bool shares_steps(const Step& step) { return step.flags <= kWarpFlags; }

  // Where they do not, this makes floats of the scores, under their columns' steps. `row_score` takes those to logits.
  template <int N>
  __device__ void apply_column_steps(uint32_t* scores, int first, unsigned lane) const {
#pragma unroll
    for (int part = 0; part < N / 32; ++part) {
      const float held = step_of(first_bytes(shared_.early[early_.stage()][0], first + 32 * part + lane));
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int i = 16 * part + j / 2 * 4 + j % 2;
        const float step = __shfl_sync(~0u, held, column_of(i) % 32 + lane % 4 * 2);
        scores[i] = __float_as_uint(float(int(scores[i])) * step);
        scores[i + 2] = __float_as_uint(float(int(scores[i + 2])) * step);
      }
    }
  }

  __device__ float row_score(int which, unsigned lane) const {
    return step_of(own_bytes(lane / 4 + 8 * which)) * shared_.steps[early_.stage()].score;
  }

  template <int N>
  __device__ void hide(uint32_t* scores, const Step& step, int first, uint32_t hidden = kHidden) const {
    if (!(step.flags & kWarpFlags)) return;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int from = max(work().first_column, row(which) + work().low),
                to = min(work().end_column, row(which) + work().high + 1);
      const uint32_t width = max(to - from, 0), start = step.first_column + first + column() - from;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        if (row_of(i) == which && start + column_of(i) >= width) scores[i] = hidden;
      }
    }
  }

  __device__ Lottery<S::kPass> lottery(uint32_t key, int first_column) const {
    return {p.dropout, key, row(0), first_column + column()};
  }

  // Of this thread's first values in a row, counted in pairs.
  __device__ int64_t place(const Heads& result, int which) const {
    return (offset(result, work().entry, row(which), work().head) + column()) / 2;
  }

  // A launch adds to each element once, so `add` keeps reruns alike.
  __device__ void store(const Heads& result, const float* sums, int which, float scale, bool add) const {
    if (row(which) >= work().end_row) return;
    const int64_t at = place(result, which);
    const auto each_pair = [&](auto write) {
#pragma unroll
      for (int j = 0; j < S::kChannels / 8; ++j)
        write(at + 4 * j, sums[4 * j + 2 * which] * scale, sums[4 * j + 2 * which + 1] * scale);
    };
    uint32_t* words = reinterpret_cast<uint32_t*>(result.data);
    float2* pairs = reinterpret_cast<float2*>(result.data);
    if (add) return each_pair([&](int64_t i, float a, float b) { add_to_global(pairs + i, {a, b}); });
    switch (result.type) {
      case Type::bfloat16:
        return each_pair([&](int64_t i, float a, float b) { words[i] = pack_pair<__nv_bfloat16>(a, b); });
      case Type::float16: return each_pair([&](int64_t i, float a, float b) { words[i] = pack_pair<__half>(a, b); });
      default: each_pair([&](int64_t i, float a, float b) { pairs[i] = {a, b}; });
    }
  }

  const Problem& p;

 private:
  // Of a token in a plane, which TMA has swizzled.
  __device__ static uint2 first_bytes(const uint8_t* plane, unsigned token) {
    return *reinterpret_cast<const uint2*>(plane + token * 128 + token % 8 * 16);
  }

  __device__ Cursor<S::kOwnStages> own() const { return work_.template among<S::kOwnStages>(); }
  __device__ uint2 own_bytes(int row) const { return first_bytes(shared_.own[own().stage()][0], 16 * warp_ + row); }

  Shared<S>& shared_;
  const int warp_;
  uint32_t heeded_;  // of a step's flags
  Cursor<2> work_;
  Cursor<S::kEarlyStages> early_;
  Cursor<S::kLateStages> late_;
};

}  // namespace distfp8::attention
