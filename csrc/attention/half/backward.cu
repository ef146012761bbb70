#include "attention/half/backward.cuh"
#include "attention/half/launch.cuh"
#include "common/lanes.cuh"

namespace distfp8 {
namespace sixteen {
namespace {

constexpr int kSummaryThreads = 256, kRowLanes = 8, kScratchHeader = 128;

// A block makes a `QueryTile` of one head, and clears its dq if no tile of keys will store that. A query that saw no
// key, or lies past the end of its document, gets weights of 0.
template <class T, int Queries>
__global__ void __launch_bounds__(kSummaryThreads)
    summarize_kernel(const __grid_constant__ Problem p, Extent queries, Heads grad, Heads out) {
  follow_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.taken = 0;
  const int head = blockIdx.x % p.heads, number = blockIdx.x / p.heads % p.tiles_of_queries;
  const int entry = blockIdx.x / p.heads / p.tiles_of_queries, channel = threadIdx.x % kRowLanes * kPack;
  int tile = number;
  const auto [rows, columns, low, high] = queries.document_of<Queries>(tile);
  const int first = rows.x + tile * Queries, end = min(first + Queries, rows.y);
  if (tile < 0 || first >= end) return;
  const bool clears = !p.adds && max(columns.x, first + low) >= min(columns.y, end + high);
  const int64_t sequence = int64_t(entry) * p.heads + head;
  auto& made = static_cast<QueryTile<Queries>*>(p.query_tiles)[sequence * p.tiles_of_queries + number];
  if (threadIdx.x < std::extent_v<decltype(made.turns)>) made.turns[threadIdx.x] = 0;
#pragma unroll
  for (int turn = 0; turn < Queries * kRowLanes / kSummaryThreads; ++turn) {
    const int i = turn * (kSummaryThreads / kRowLanes) + threadIdx.x / kRowLanes, row = first + i;
    float sum = 0, lse = -INFINITY;
    if (row < end) {
      lse = p.lse[sequence * p.lse_stride + row];
      const auto packs = [&](const Heads& x) {
        return reinterpret_cast<const Pack<T>*>(in_global<const T>(x.data) + offset(x, entry, row, head));
      };
#pragma unroll 2
      for (int at = channel; at < int(grad.head_dim); at += kRowLanes * kPack) {
        const Pack<T> a = packs(grad)[at / kPack], b = packs(out)[at / kPack];
#pragma unroll
        for (int j = 0; j < kPack; ++j) sum = fmaf(a[j], b[j], sum);
      }
      float* const dq = in_global<float>(p.dq.data) + offset(p.dq, entry, row, head);
      for (int at = channel / 2; at < int(p.dq.head_dim) && clears; at += kRowLanes * 4)
        *reinterpret_cast<float4*>(dq + at) = {};
    }
    sum = sum_of_lanes<kRowLanes>(sum);
    if (channel > 0) continue;
    const int place = i / 16 * 16 + i % 8 / 2 * 4 + i / 8 % 2 * 2 + i % 2;
    made.summary.offsets[place] = lse == -INFINITY ? -INFINITY : lse * -kLog2E;
    made.summary.expectations[place] = lse == -INFINITY ? 0 : sum * -p.gradient_scale;
  }
}

}  // namespace
}  // namespace sixteen

int64_t half_scratch_bytes(Heads q, int documents) {
  using namespace sixteen;
  return kScratchHeader + q.batch * q.heads * (ceil_div(q.tokens, 128) + documents) * 2 * sizeof(QueryTile<64>);
}

void attend_half_backward(HalfPass pass, Heads grad, Heads dq, Heads dk, Heads dv, Visibility visibility,
                          Dropout dropout, ScoreMod score_mod, WorkOrder order, Stream stream) {
  using namespace sixteen;
  const OnStream on(stream);
  Problem p = problem_of(pass, dropout, score_mod, order);
  p.results[0] = dk, p.results[1] = dv, p.dq = dq, p.dq_boxes = clipping_map(dq, kSlab);
  // The scores' gradients take the softmax's scale at once, unless a bias needs them without it.
  p.gradient_scale = score_mod.bias_gradient.data && !score_mod.early ? 1 : score_mod.scale;
  p.query_tiles = reinterpret_cast<void*>(pass.scratch + kScratchHeader);
  const Extent queries = Extent::of(Pass::forward, pass.q, pass.k, visibility);
  with_shape<true>(pass, p, order.variant, [&](auto shape) {
    using S = decltype(shape);
    p.tiles_of_queries = queries.tiles(S::kColumns);
    FittedKernel(summarize_kernel<typename S::T, S::kColumns>, kSummaryThreads, 0, on)
        .launch(p.tiles_of_queries * p.heads * p.batch, p, queries, grad, pass.out);
    launch<S, Backward>(p, {pass.k, pass.v}, {pass.q, grad}, visibility, order.sm_margin, on);
  });
}

}  // namespace distfp8
