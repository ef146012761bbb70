// A math warp's tools: the stages, its two kinds of product, and its stores.
#pragma once

#include "attention/half/work.cuh"
#include "common/wgmma.cuh"

namespace distfp8::half_attention {

// Rounds a thread's values, as the first operand of the next product. With `Positive`, negative ones become 0.
template <class T, int Count, bool Positive = false>
__device__ void to_operand(const float* values, uint32_t* operand) {
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) {
    const float low = values[2 * i], high = values[2 * i + 1];
    if constexpr (!Positive) {
      operand[i] = pack_pair<T>(low, high);
    } else if constexpr (std::is_same_v<T, __half>) {
      asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(operand[i]) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(operand[i]) : "f"(high), "f"(low));
    }
  }
}

template <class S>
class Warp {
 public:
  using T = typename S::T;

  __device__ Warp(const Problem& problem, Stages<S>& stages, Notes<S>& notes, int index)
      : p(problem), notes(notes), index(index), stages_(stages) {}

  // Calls `body` with the steps of each tile of rows.
  template <class Body>
  __device__ void for_each_work(Body body) {
    for (;; work_.advance()) {
      notes.work_barriers.await(work_);
      const int steps = warp_uniform(work().steps);
      if (steps < 0) return;
      body(steps);
      notes.work_barriers.free(work_);
    }
  }

  __device__ const Work& work() const { return notes.work[work_.stage()]; }
  __device__ int place() const { return S::kSharesRows ? index % 4 : index; }  // among the groups of 16 rows
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ int row(int which) const { return work().first_row + kWarpRows * place() + lane() / 4 + 8 * which; }
  __device__ static int column() { return threadIdx.x % 4 * 2; }

  __device__ void await_own() { notes.own_barriers.await(own_); }
  __device__ void await_first() { notes.first_barriers.await(first_); }
  __device__ void await_second() { notes.second_barriers.await(second_); }
  __device__ void free_own() { notes.own_barriers.free(own_), own_.advance(); }
  __device__ void free_first() { notes.first_barriers.free(first_), first_.advance(); }
  __device__ void free_second() { notes.second_barriers.free(second_), second_.advance(); }

  // These last as long as the first plane is held.
  __device__ const Step& step() const { return notes.steps[first_.stage()]; }
  __device__ const Summary<S::kColumns>& summary() const { return notes.summaries[first_.stage()]; }

  // It seems to change with the steps, or the assembler would keep a register for each descriptor that comes of it.
  __device__ uint32_t own() const {
    return wgmma::descriptor(shared_address(stages_.own)) + (second_.parity() & p.zero);
  }

  // Starts the warpgroup's rows of the first or second own plane against that plane of the columns.
  template <int Plane>
  __device__ void start_scores(float* scores) const {
    const uint32_t a = own() + (Plane * S::kRows * 2 * S::kKeyChannels + place() / 4 * 64 * 128) / 16,
                   b = plane<Plane>();
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < kChannels<Plane> / 16; ++k) {
      wgmma::multiply_16_bits<T, S::kColumns>(scores, a + k / 4 * S::kRows * 8 + k % 4 * 2,
                                              b + k / 4 * S::kColumns * 8 + k % 4 * 2, k > 0);
    }
    wgmma::commit();
  }

  // Starts adding an operand times a plane of the columns.
  template <int Plane>
  __device__ void start_sums(float* sums, uint32_t* operand) const {
    constexpr int kWidth = kChannels<Plane> % 128 ? 64 : 128;
    const uint32_t b = wgmma::with_pitch(plane<Plane>(), S::kColumns * 128);
    pin_sums<Plane>(sums, operand), wgmma::begin();
#pragma unroll
    for (int k = 0; k < S::kColumns / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kChannels<Plane>; n += kWidth)
        wgmma::multiply_16_bits<T, kWidth>(sums + n / 2, operand + 4 * k, b + n / kSlab * S::kColumns * 8 + k * 128,
                                           true);
    }
    wgmma::commit();
  }

  template <int Plane>
  __device__ static void pin_sums(float* sums, uint32_t* operand) {
    wgmma::pin<kChannels<Plane> / 2>(sums), wgmma::pin<S::kValues / 2>(operand);
  }

  // Of this thread's first values in a row of a result.
  template <class Out>
  __device__ Out* address(const Heads& result, int which) const {
    return in_global<Out>(result.data) + offset(result, work().entry, row(which), work().head) + column();
  }

  // All lanes call this. Neighbours trade pairs, so that four lanes fill a sector.
  template <int Channels>
  __device__ void store(const Heads& result, const float* sums, int which, float scale) const {
    const bool odd = threadIdx.x % 2;
    const int shift = odd ? 6 : 0, width = row(which) < work().end_row ? int(result.head_dim) - column() - shift : 0;
    T* const out = address<T>(result, which) + shift;
#pragma unroll
    for (int j = 0; j < Channels / 16; ++j) {
      const float* v = sums + 8 * j + 2 * which;
      const uint32_t early = pack_pair<T>(v[0] * scale, v[1] * scale), late = pack_pair<T>(v[4] * scale, v[5] * scale);
      const uint32_t given = __shfl_xor_sync(~0u, odd ? early : late, 1);
      if (16 * j < width) *reinterpret_cast<uint2*>(out + 16 * j) = odd ? uint2{given, late} : uint2{early, given};
    }
  }

  // Asks for the rows that `store_in_fp32` will add to.
  __device__ void prefetch_sums(const Heads& result) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float* const sums = address<float>(result, which) - column();
      for (int channel = 16 * column(); channel < int(result.head_dim) && row(which) < work().end_row; channel += 128)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(sums + channel));
    }
  }

  // To a result in FP32, of which `adds` keeps so much.
  template <int Channels>
  __device__ void store_in_fp32(const Heads& result, float* sums, int which, float scale, float kept) const {
    float2* const pairs = reinterpret_cast<float2*>(address<float>(result, which));
    const int width = row(which) < work().end_row ? result.head_dim : 0;
    sums += 2 * which;
#pragma unroll
    for (int j = 0; j < Channels / 8; ++j) {
      const float2 old = p.adds && 8 * j < width ? __ldcs(pairs + 4 * j) : float2{};
      sums[4 * j] = fmaf(sums[4 * j], scale, old.x * kept),
               sums[4 * j + 1] = fmaf(sums[4 * j + 1], scale, old.y * kept);
    }
#pragma unroll
    for (int j = 0; j < Channels / 8; ++j) {
      if (8 * j < width) pairs[4 * j] = {sums[4 * j], sums[4 * j + 1]};
    }
  }

  const Problem& p;
  Notes<S>& notes;
  const int index;

 private:
  template <int Plane>
  static constexpr int kChannels = Plane ? S::kValueChannels : S::kKeyChannels;

  template <int Plane>
  __device__ uint32_t plane() const {
    const uint32_t start = wgmma::descriptor(shared_address(Plane ? stages_.second[0] : stages_.first[0]));
    return start + (Plane ? second_.stage() : first_.stage()) * (S::kColumns * 2 * kChannels<Plane> / 16);
  }

  Stages<S>& stages_;
  Cursor<2> work_;
  Cursor<1> own_;
  Cursor<S::kStages> first_;
  Cursor<S::kSecondStages> second_;
};

}  // namespace distfp8::half_attention
