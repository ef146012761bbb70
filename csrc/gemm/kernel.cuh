// A persistent FP8 GEMM for sm_90a. One thread feeds a ring of stages by TMA, and two warpgroups multiply 64 rows each.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/scales.cuh"

namespace distfp8::matmul {

using wgmma::Formats;

__device__ inline void load_tiles(const Problem& p, Shared& shared) {
  const uint32_t half = cluster::rank();
  uint32_t seen = 1u << p.local_chunk;
  Cursor<kStages> at;
  const auto claim_stage = [&](int bytes) {
    const uint32_t full = shared_address(&shared.full[at.stage()]);
    mbarrier::wait(shared_address(&shared.empty[at.stage()]), at.parity() ^ 1);
    mbarrier::arrive_expecting(full, bytes);
    return full;
  };
  p.for_each_tile([&](const Tile& tile) {
    if (p.waits) await_rows(p, shared, tile.row, seen);
    const int boxes = p.addend_boxes_of(tile), box_columns = p.out_type == Type::float32 ? 32 : 64;
    const auto column_of = [&](int box) { return p.column_in_part(tile) + box * box_columns; };
    for (int step = 0, prefetched = 0; step < p.steps; ++step, at.advance()) {
      Stage& stage = shared.stages[at.stage()];
      const uint32_t full = claim_stage(sizeof(stage.a) + (tile.wide ? 2 : 1) * sizeof(stage.b[0]));
      tma::load(shared_address(stage.a), p.a, step * kDepth, tile.row, full);
      if (tile.wide || half == 0) {
        tma::multicast(shared_address(stage.b[half]), p.b, step * kDepth, tile.column + half * kHalf, full, 0b11);
      }
      if (GEMM_NARROW_LEAD && !tile.wide && step + GEMM_NARROW_LEAD < p.steps) {
        tma::prefetch(p.a, (step + GEMM_NARROW_LEAD) * kDepth, tile.row);
        if (half == 1) tma::prefetch(p.b, (step + GEMM_NARROW_LEAD) * kDepth, tile.column);
      }
      // All blocks end their tiles together, and would otherwise ask DRAM for their addends at once.
      if (prefetched < boxes && step + GEMM_ADDEND_LEAD >= p.steps + 2 * prefetched) {
        tma::prefetch(p.addend, column_of(prefetched++), tile.row, tile.part);
      }
    }
    if (p.borrows_stage(tile)) claim_stage(0), at.advance();
    for (int box = 0; box < boxes; box += kAddendBoxesPerStage, at.advance()) {
      const uint32_t full = claim_stage(kAddendBoxesPerStage * kAddendBoxBytes);
      const uint32_t stage = shared_address(&shared.stages[at.stage()]);
      for (int i = 0; i < kAddendBoxesPerStage; ++i) {
        tma::load(stage + i * kAddendBoxBytes, p.addend, column_of(box + i), tile.row, tile.part, full);
      }
    }
  });
}

template <Formats F, Sums Mode>
class MathWarp {
 public:
  __device__ MathWarp(const Problem& problem, Shared& shared, int warp)
      : p_(problem), shared_(shared), warp_(warp), lane_(threadIdx.x % 32), ring_(shared),
        epilogue_(problem, shared, warp, lane_) {}

  __device__ void run() {
    const float a_scale = has_blocks(Mode) ? 1.f : *p_.a_scales.data;
    const float b_scale = has_blocks(Mode) ? 1.f : *p_.b_scales.data;
    p_.for_each_tile([&](const Tile& tile) {
      float sums[kSums] = {};
      if constexpr (Mode != Sums::fast) {
        tile.wide ? sum_promoted<2>(sums) : sum_promoted<1>(sums);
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
      epilogue_.store(sums, scale, tile.row + warp_ * kWarpRows, tile, ring_);
      if (epilogue_.due() >= p_.steps) epilogue_.settle(ring_);
    });
    if (epilogue_.due() >= 0) epilogue_.settle(ring_);
    if (lane_ == 0) tma::wait_until_read<0>();
  }

 private:
  struct Descriptors {
    uint32_t a, b;
  };

  // Of this warpgroup's rows and of b, in the current stage.
  __device__ Descriptors descriptors() const {
    const uint32_t stage = wgmma::descriptor(ring_.base) + ring_.stage() * (sizeof(Stage) / 16);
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

  template <int N>
  __device__ void sum_fast(float* sums) {
    uint32_t previous = 0;
    __builtin_assume(p_.steps > 0);
    wgmma::pin<N / 2>(sums);
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step, ring_.advance()) {
      ring_.await();
      start<N>(sums, descriptors(), 0, step > 0);
      wgmma::wait<1>();
      if (step > 0) ring_.free(previous, lane_);
      if (step == epilogue_.due()) epilogue_.settle(ring_);
      previous = ring_.stage();
    }
    wgmma::wait<0>();
    wgmma::pin<N / 2>(sums);
    ring_.free(previous, lane_);
  }

  // The tensor cores keep about 13 bits of a sum, so each stage's product is added in FP32. The other warpgroup
  // keeps them busy meanwhile, but only just: all else is done while a product runs.
  template <int Halves>
  __device__ void sum_promoted(float (&sums)[kSums]) {
    __builtin_assume(p_.steps > 0);
    ring_.await();
    Descriptors operands = descriptors();
    Promotion<Mode> next(ring_);
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step) {
      const uint32_t stage = ring_.stage();
      Promotion<Mode> promotion = next;
#pragma unroll
      for (int half = 0; half < Halves; ++half) {
        float product[kHalfSums];
        start<kHalf>(product, operands, half, false);
        promotion.prepare(ring_, half);
        if (half == 0 && step == epilogue_.due()) epilogue_.settle(ring_);
        if (half == Halves - 1) {
          ring_.advance();
          if (step + 1 < p_.steps) ring_.await();
          operands = descriptors(), next = Promotion<Mode>(ring_);  // not used after the last step
        }
        wgmma::wait<0>();
        wgmma::pin<kHalfSums>(product);
        promotion.add(sums + half * kHalfSums, product, half, [&] {
          if (half == Halves - 1) ring_.free(stage, lane_);
        });
      }
    }
  }

  const Problem& p_;
  Shared& shared_;
  const int warp_, lane_;
  Ring ring_;
  Epilogue<Mode == Sums::scaled_columns ? 1 : 2> epilogue_;
};

template <Formats F, Sums Mode>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Problem p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&p.a, &p.b, &p.out}) tma::prefetch(*map);
    if (p.addend_boxes) tma::prefetch(p.addend);
    for (int stage = 0; stage < kStages; ++stage) {
      mbarrier::init(shared_address(&shared.full[stage]), has_blocks(Mode) ? 1 + 32 : 1);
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
    if constexpr (has_blocks(Mode)) {
      if (warp == kMathWarps + 2) copy_scales<Mode>(p, shared, threadIdx.x % 32);
    }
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
