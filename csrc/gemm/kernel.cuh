// A persistent FP8 GEMM for sm_90a. One thread feeds a ring of stages by TMA, and two warpgroups share each tile.
#pragma once

#include "common/ptx.cuh"
#include "common/push.cuh"
#include "common/wgmma.cuh"
#include "gemm/boxes.cuh"
#include "gemm/gate.cuh"
#include "gemm/scales.cuh"

namespace distfp8::matmul {

using wgmma::Formats;

constexpr int kAddendLead = 20;  // steps before a tile's end at which its addend starts for L2, a box every other step

template <Sums Mode, class Job>
__device__ void load_tiles(const Job& p, Shared& shared) {
  using Piece = typename Job::Piece;
  const int items = p.items();
  const uint32_t half = cluster::rank();
  uint32_t seen = 1u << p.local_chunk;
  Cursor<kStages> at;
  const auto claim_stage = [&](int bytes, const Piece& tile) {
    const uint32_t full = shared_address(&shared.full[at.stage()]);
    mbarrier::wait(shared_address(&shared.empty[at.stage()]), at.parity() ^ 1);
    shared.tiles[at.stage()] = tile;  // the arrival releases this
    if constexpr (Job::kGrouped) shared.extents[at.stage()] = tile.extent;
    mbarrier::arrive_expecting(full, bytes);
    return full;
  };
  for_each_tile(p, shared, [&](const Piece& tile, uint32_t before) {
    if (!Job::kGrouped && p.waits) await_rows(p, shared, tile.row, seen);
    if (!Job::kGrouped && p.counts) await_counting(shared, before);
    const int early = Job::kGrouped && half == 0 ? draw_item(p, items) : 0;  // few steps would not hide the wait for it
    const int boxes = p.addend_boxes_of(tile);
    const auto each_group = [&](int box, auto body) {
      const int columns = (box >> p.addend_pairs) * (p.out_type == Type::float32 ? 32 : 64);
      const int layer = tile.part + (box & p.addend_pairs);
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const Corner corner = corner_of<Mode>(group, columns / kHalf, tile.wide);
        body(group, p.column_in_part(tile) + corner.column + columns % kHalf, tile.row + corner.row, layer);
      }
    };
    for (int step = 0, prefetched = 0; step < p.steps_of(tile); ++step, at.advance()) {
      Stage& stage = shared.stages[at.stage()];
      const uint32_t full = claim_stage(sizeof(stage.a) + (tile.wide ? 2 : 1) * sizeof(stage.b[0]), tile);
      p.load(stage, tile, step, half, full);
      // All blocks end their tiles together, and would otherwise ask DRAM for their addends at once.
      if (prefetched < boxes && step + kAddendLead >= p.steps_of(tile) + 2 * prefetched) {
        each_group(prefetched++, [&](int, int x, int y, int layer) { tma::prefetch(p.addend, x, y, layer); });
      }
    }
    for (int box = 0; box < boxes; box += kAddendBoxesPerStage, at.advance()) {
      const uint32_t full = claim_stage(kAddendBoxesPerStage * kAddendBoxBytes, tile);
      const uint32_t stage = shared_address(&shared.stages[at.stage()]);
      for (int i = 0; i < kAddendBoxesPerStage; ++i) {
        each_group(box + i, [&](int group, int column, int row, int layer) {
          tma::load(stage + i * kAddendBoxBytes + group * kGroupRows * 128, p.addend, column, row, layer, full);
        });
      }
    }
    // The stages keep the math going meanwhile.
    if (half == 0) announce(shared, before + 1, Job::kGrouped ? or_the_end(p, early, items) : draw_item(p, items));
  });
}

// An epilogue's `store` takes a tile's sums. It may put off some of its work: `resume` is then called in the step of
// the next tile that `due` names, or at that tile's end.
template <Formats F, Sums Mode, class Epilogue>
class MathWarp {
  using Job = typename Epilogue::Job;

 public:
  __device__ MathWarp(const Job& problem, Shared& shared, int warp)
      : p_(problem), shared_(shared), warp_(warp), lane_(threadIdx.x % 32), ring_(shared),
        epilogue_(problem, shared, warp, lane_) {}

  __device__ void run() {
    const float a_scale = has_blocks(Mode) ? 1.f : *p_.a_scales.data;
    float b_scale = has_blocks(Mode) || Job::kGrouped ? 1.f : *p_.b_scales.data;
    uint32_t draw = 0;
    if (!has_tile(draw)) return;
    do {
      ring_.await();
      const Tile& given = shared_.tiles[ring_.stage()];
      const auto uniform = [](int value) { return int(warp_uniform(value)); };
      typename Job::Piece tile = {Tile{uniform(given.row), uniform(given.column), uniform(given.part), uniform(given.wide)}};
      if constexpr (Job::kGrouped) {
        tile.extent = uniform(shared_.extents[ring_.stage()]);
        if (!has_blocks(Mode)) b_scale = *p_.b_scales_of(tile);
      }
      const int steps = p_.steps_of(tile);
      float sums[kSums] = {};
      if constexpr (Mode != Sums::fast) {
        tile.wide ? sum_promoted<2>(sums, steps) : sum_promoted<1>(sums, steps);
      } else {
        tile.wide ? sum_fast<kTileColumns>(sums, steps) : sum_fast<kHalf>(sums, steps);
      }
      while (epilogue_.due() >= 0) epilogue_.resume();
      float scale = a_scale * b_scale;
      if (scale < 0x1p-126f || scale >= 0x1p127f) {  // the scales' product may not fit though the results do
#pragma unroll
        for (float& sum : sums) sum *= fminf(a_scale, b_scale);
        scale = fmaxf(a_scale, b_scale);
      }
      if (p_.waits && *static_cast<volatile uint32_t*>(&shared_.failed)) scale = NAN;
      epilogue_.store(sums, scale, tile, ring_);
    } while (has_tile(++draw));
    while (epilogue_.due() >= 0) epilogue_.resume();
    epilogue_.finish();
  }

 private:
  __device__ bool has_tile(uint32_t draw) const { return int(warp_uniform(await_item(shared_, draw))) < p_.order.size; }

  __device__ uint32_t stage_descriptor() const {
    return wgmma::descriptor(ring_.base) + ring_.stage() * (sizeof(Stage) / 16);
  }

  // Starts one stage's product of kGroupRows rows of a and N rows of b.
  template <int N>
  __device__ void start(float* sums, uint32_t stage, Corner corner, bool add) {
    const uint32_t a = stage + corner.row * (kDepth / 16);
    const uint32_t b = stage + uint32_t(offsetof(Stage, b) / 16) + corner.column * (kDepth / 16);
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < kDepth / 32; ++k) wgmma::multiply<N, F>(sums, a + 2 * k, b + 2 * k, add || k > 0);
    wgmma::commit();
  }

  template <int N>
  __device__ void sum_fast(float* sums, int steps) {
    uint32_t previous = 0;
    wgmma::pin<N / 2>(sums);
    int step = 0;
#pragma unroll 1
    do {
      ring_.await();
      start<N>(sums, stage_descriptor(), corner_of<Mode>(warp_ / 4, 0, N > kHalf), step > 0);
      wgmma::wait<1>();
      if (step > 0) ring_.free(previous);
      if (step == epilogue_.due()) epilogue_.resume();
      previous = ring_.stage();
      ring_.advance();
    } while (++step < steps);
    wgmma::wait<0>();
    wgmma::pin<N / 2>(sums);
    ring_.free(previous);
  }

  // The tensor cores keep about 13 bits of a sum, so each stage's product is added in FP32. The other warpgroup
  // keeps them busy meanwhile, but only just: all else is done while a product runs.
  template <int Halves>
  __device__ void sum_promoted(float (&sums)[kSums], int steps) {
    uint32_t operands = stage_descriptor();
    Promotion<Mode, Halves> promotion(ring_, warp_, lane_);
    int step = 0;
#pragma unroll 1
    do {
      const uint32_t stage = ring_.stage();
#pragma unroll
      for (int half = 0; half < Halves; ++half) {
        float product[kHalfSums];
        start<kHalf>(product, operands, corner_of<Mode>(warp_ / 4, half, Halves == 2), false);
        // This branch also keeps the assembler from moving `prepare` ahead of the product.
        if (half == 0 && step == epilogue_.due()) epilogue_.resume();
        promotion.prepare(sums + half * kHalfSums, product, ring_, half);
        if (half == Halves - 1) {
          ring_.advance();
          if (step + 1 < steps) ring_.await();
          operands = stage_descriptor(), promotion.look_ahead(ring_);  // not used after the last step
        }
        await_product(product);
        promotion.add_extremes(sums + half * kHalfSums, product);
        if (half == Halves - 1) ring_.free(stage);
        promotion.add(sums + half * kHalfSums, product, ring_, half);
      }
    } while (++step < steps);
    keep_banks_apart<Halves * kHalfSums>(sums, p_.steps == 0);
  }

  const Job& p_;
  Shared& shared_;
  const int warp_, lane_;
  Ring ring_;
  Epilogue epilogue_;
};

// A product whose kernel also sends its gate's transfers, from some of its clusters. Those kernels are separate ones,
// since the mere branch costs the inner loops uniform registers.
struct PushingProblem : Problem {
  Push push;
};

static_assert(Push::kThreads <= kThreads && sizeof(Push::Progress) <= sizeof(Shared::boxes));
static_assert(Push::kCopyWarps * Push::kBufferBytes <= sizeof(Shared::stages));

template <Formats F, Sums Mode, class Epilogue>
__device__ void multiply(const typename Epilogue::Job& p, Shared& shared, int warp) {
  constexpr int kMathRegisters = Mode == Sums::scaled_columns ? 240 : 232;  // three warpgroups share 504
  if (warp >= kMathWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(504 - 2 * kMathRegisters));
    if (threadIdx.x == 32 * kMathWarps) load_tiles<Mode>(p, shared);
    if constexpr (Epilogue::Job::kGrouped) {
      if (warp == kMathWarps + 1) p.warm_table(threadIdx.x % 32);
    } else {
      if (threadIdx.x == 32 * (kMathWarps + 1) && p.waits) watch_flags(p, shared);
      if (threadIdx.x == 32 * (kMathWarps + 1) && p.counts) count_tiles(p, shared);
    }
    if constexpr (has_blocks(Mode)) {
      const uint32_t thread = threadIdx.x - 32 * (kMathWarps + 2);
      if (thread < 32 * copiers_of(Mode)) copy_scales<Mode>(p, shared, thread);
    }
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMathRegisters));
    MathWarp<F, Mode, Epilogue>(p, shared, warp).run();
  }
}

template <Formats F, Sums Mode, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ typename Epilogue::Job p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr bool kPushes = std::is_same_v<typename Epilogue::Job, PushingProblem>, kGrouped = Epilogue::Job::kGrouped;
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_uniform(threadIdx.x / 32);
  const bool draws = threadIdx.x == 32 * kMathWarps && cluster::rank() == 0;
  int pushers = 0;
  if constexpr (kPushes) pushers = p.push.blocks() / kCluster;
  int item = draws && !kGrouped ? first_item(p, pushers) : 0;
  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&p.a, &p.b, &p.out}) tma::prefetch(*map);
    if (p.addend_boxes) tma::prefetch(p.addend);
    for (int stage = 0; stage < kStages; ++stage) {
      mbarrier::init(shared_address(&shared.full[stage]), 1 + 32 * copiers_of(Mode));
      mbarrier::init(shared_address(&shared.empty[stage]), kCluster * kMathWarps);
    }
    for (uint64_t& drawn : shared.drawn) mbarrier::init(shared_address(&drawn), 1);
    shared.failed = shared.counting = 0;
    mbarrier::publish();
  }
  if (threadIdx.x < kMaxRanks) shared.arrived[threadIdx.x] = 0;
  if (threadIdx.x < kMathWarps) shared.stored[threadIdx.x] = 0;
  __syncwarp();
  cluster::sync();
  if (draws && !kGrouped) announce(shared, 0, item);
  item = kPushes ? warp_uniform(await_item(shared, 0)) : 0;
  await_previous_kernel();  // above, only this launch's own counters are touched in global memory
  if (p.early) admit_next_kernel();
  if (draws && kGrouped) announce(shared, 0, or_the_end(p, draw_item(p, p.items()), p.items()));
  if (item >= 0) {
    multiply<F, Mode, Epilogue>(p, shared, warp);
  } else if constexpr (kPushes) {
    p.push.run(~item * kCluster + cluster::rank(), reinterpret_cast<Push::Progress&>(shared.boxes),
               shared_address(shared.stages));
  }
  cluster::sync();  // the other block may still arrive on this one's barriers
#else
  __trap();
#endif
}

}  // namespace distfp8::matmul
