// A persistent FP8 GEMM for sm_90a. One thread feeds a ring of stages by TMA, and two warpgroups multiply 64 rows each.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/epilogue.cuh"

namespace distfp8::matmul {

using wgmma::Formats;

__device__ inline void load_tiles(const Problem& p, Shared& shared) {
  const uint32_t half = cluster::rank();
  uint32_t seen = 1u << p.local_chunk;
  Cursor<kStages> at;
  p.for_each_tile([&](const Tile& tile) {
    if (p.waits) await_rows(p, shared, tile.row, seen);
    for (int step = 0; step < p.steps; ++step, at.advance()) {
      Stage& stage = shared.stages[at.stage()];
      const uint32_t full = shared_address(&shared.full[at.stage()]);
      mbarrier::wait(shared_address(&shared.empty[at.stage()]), at.parity() ^ 1);
      mbarrier::arrive_expecting(full, sizeof(stage.a) + (tile.wide ? 2 : 1) * sizeof(stage.b[0]));
      tma::load(shared_address(stage.a), p.a, step * kDepth, tile.row, full);
      if (tile.wide || half == 0) {
        tma::multicast(shared_address(stage.b[half]), p.b, step * kDepth, tile.column + half * kHalf, full, 0b11);
      }
    }
  });
}

template <Formats F, Sums Mode>
class MathWarp {
 public:
  __device__ MathWarp(const Problem& problem, Shared& shared, int warp)
      : p_(problem), shared_(shared), warp_(warp), lane_(threadIdx.x % 32),
        base_(warp_uniform(shared_address(&shared))), epilogue_(problem, shared, warp, lane_) {}

  __device__ void run() {
    const float a_scale = p_.a_block_rows ? 1.f : *p_.a_scale, b_scale = p_.b_block_rows ? 1.f : *p_.b_scale;
    p_.for_each_tile([&](const Tile& tile) {
      float sums[kSums] = {};
      if constexpr (Mode != Sums::fast) {
        tile.wide ? sum_promoted<2>(sums, tile) : sum_promoted<1>(sums, tile);
      } else if (tile.wide) {
        sum_fast<kTileColumns>(sums);
      } else {
        sum_fast<kHalf>(sums);
      }
      float scale = a_scale * b_scale;
      if (scale < 0x1p-126f || scale >= 0x1p127f) {  // the scales' product may not fit though the results do
#pragma unroll
        for (float& sum : sums) sum *= fminf(a_scale, b_scale);
        scale = fmaxf(a_scale, b_scale);
      }
      if (p_.waits && *static_cast<volatile uint32_t*>(&shared_.failed)) scale = NAN;
      epilogue_.store(sums, scale, tile.row + warp_ * kWarpRows, tile);
      if (p_.steps <= kReportingStep) epilogue_.report();
    });
    epilogue_.report();
    if (lane_ == 0) tma::wait_until_read<0>();
  }

 private:
  static constexpr int kReportingStep = 2;

  struct Descriptors {
    uint32_t a, b;
  };

  // Of this warpgroup's rows and of b, in the current stage.
  __device__ Descriptors descriptors() const {
    const uint32_t stage = wgmma::descriptor(base_) + at_.stage() * (sizeof(Stage) / 16);
    return {stage + warp_ / 4 * (64 * kDepth / 16), stage + uint32_t(offsetof(Stage, b) / 16)};
  }

  // Starts one stage's product of this warpgroup's rows and N rows of b, from half `half` on.
  template <int N>
  __device__ void start(float* sums, Descriptors operands, int half, bool add) {
    const uint32_t a = operands.a, b = operands.b + half * (kHalf * kDepth / 16);
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < kDepth / 32; ++k) wgmma::multiply<N, F>(sums, a + 2 * k, b + 2 * k, add || k > 0);
    wgmma::commit();
  }

  __device__ void await_stage() { mbarrier::wait(base_ + offsetof(Shared, full) + 8 * at_.stage(), at_.parity()); }

  // Both blocks' loaders write to this stage, so both are told.
  __device__ void free_stage(uint32_t stage) {
    if (lane_ < kCluster) mbarrier::arrive_at(base_ + offsetof(Shared, empty) + 8 * stage, lane_);
  }

  template <int N>
  __device__ void sum_fast(float* sums) {
    uint32_t previous = 0;
    __builtin_assume(p_.steps > 0);
    wgmma::pin<N / 2>(sums);
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step, at_.advance()) {
      await_stage();
      start<N>(sums, descriptors(), 0, step > 0);
      wgmma::wait<1>();
      if (step > 0) free_stage(previous);
      if (step == kReportingStep) epilogue_.report();
      previous = at_.stage();
    }
    wgmma::wait<0>();
    wgmma::pin<N / 2>(sums);
    free_stage(previous);
  }

  // The tensor cores keep about 13 bits of a sum, so each stage's product is added in FP32. The other warpgroup
  // keeps them busy meanwhile, but only just: all else is done while a product runs.
  template <int Halves>
  __device__ void sum_promoted(float (&sums)[kSums], const Tile& tile) {
    __builtin_assume(p_.steps > 0);
    await_stage();
    Descriptors operands = descriptors();
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step) {
      const uint32_t stage = at_.stage();
#pragma unroll
      for (int half = 0; half < Halves; ++half) {
        float product[kSums / 2];
        start<kHalf>(product, operands, half, false);
        const int column = tile.column + half * kHalf;
        const float2 row_scales = Mode == Sums::block_scaled ? scales_of_rows(step, tile.row, column) : float2{};
        if (half == 0 && step == kReportingStep) epilogue_.report();
        if (half == Halves - 1) {
          at_.advance();
          if (step + 1 < p_.steps) await_stage();
          operands = descriptors();
        }
        wgmma::wait<0>();
        wgmma::pin<kSums / 2>(product);
        if (half == Halves - 1) free_stage(stage);
        promote(sums + half * kSums / 2, product, row_scales, step, column);
      }
    }
  }

  __device__ static float block_scale(const float* scales, int block_rows, int rows, int step, int row) {
    const int shift = block_rows == 1 ? 0 : 7;
    return scales[int64_t(step) * (((rows - 1) >> shift) + 1) + (min(row, rows - 1) >> shift)];
  }

  // For this thread's two rows, with b's scale where the whole half has one.
  __device__ float2 scales_of_rows(int step, int block_row, int column) const {
    const int row = block_row + warp_ * kWarpRows + lane_ / 4;
    const float b = p_.b_block_rows == kHalf ? block_scale(p_.b_scale, kHalf, p_.n, step, column) : 1.f;
    if (p_.a_block_rows == 0) return {b, b};
    return {b * block_scale(p_.a_scale, p_.a_block_rows, p_.m, step, row),
            b * block_scale(p_.a_scale, p_.a_block_rows, p_.m, step, row + 8)};
  }

  __device__ void promote(float* sums, float* product, float2 row_scales, int step, int column) const {
    if (Mode == Sums::block_scaled && p_.b_block_rows == 1) {
#pragma unroll
      for (int i = 0; i < kSums / 4; ++i) {
        const int at = i / 2 * 4 + i % 2;
        const float scale = block_scale(p_.b_scale, 1, p_.n, step, column + i / 2 * 8 + lane_ % 4 * 2 + i % 2);
        sums[at] = fmaf(product[at] * scale, row_scales.x, sums[at]);
        sums[at + 2] = fmaf(product[at + 2] * scale, row_scales.y, sums[at + 2]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      sums[i] = Mode == Sums::promoted ? sums[i] + product[i]
                                       : fmaf(product[i], i & 2 ? row_scales.y : row_scales.x, sums[i]);
    }
  }

  const Problem& p_;
  Shared& shared_;
  const int warp_, lane_;
  const uint32_t base_;
  Epilogue epilogue_;
  Cursor<kStages> at_;
};

template <Formats F, Sums Mode>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Problem p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&p.a, &p.b, &p.out}) tma::prefetch(*map);
    for (int stage = 0; stage < kStages; ++stage) {
      mbarrier::init(shared_address(&shared.full[stage]), 1);
      mbarrier::init(shared_address(&shared.empty[stage]), kCluster * kMathWarps);
    }
    shared.failed = 0;
    mbarrier::publish();
  }
  if (threadIdx.x < kMaxRanks) shared.arrived[threadIdx.x] = 0;
  if (threadIdx.x < kMathWarps) shared.stored[threadIdx.x] = 0;
  cluster::sync();
  if (warp >= kMathWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 32 * kMathWarps) load_tiles(p, shared);
    if (threadIdx.x == 32 * (kMathWarps + 1) && p.waits) watch_flags(p, shared);
    if (threadIdx.x == 32 * (kMathWarps + 1) && p.counts) count_tiles(p, shared);
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    MathWarp<F, Mode>(p, shared, warp).run();
  }
  cluster::sync();  // the other block may still arrive on this one's barriers
#else
  __trap();
#endif
}

}  // namespace distfp8::matmul
