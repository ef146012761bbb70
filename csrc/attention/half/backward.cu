#include "attention/half/keys.cuh"
#include "attention/half/launch.cuh"
#include "attention/half/queries.cuh"
#include "common/lanes.cuh"

namespace distfp8 {
namespace half_attention {
namespace {

constexpr int kSummaryThreads = 256, kRowLanes = 8, kScratchHeader = 128;

// A block makes a `QueryTile` of one head, and clears its dq if no tile of keys will store that. A query that saw no
// key, or lies past the end of its document, gets weights of 0.
template <class T, int Height>
__global__ void __launch_bounds__(kSummaryThreads)
    summarize_kernel(const __grid_constant__ Problem p, Extent queries, Heads grad, Heads out, Heads dq, bool may_clear,
                     bool summarized) {
  follow_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x < 2) p.taken[threadIdx.x] = 0;
  const int head = blockIdx.x % p.heads, number = blockIdx.x / p.heads % p.tiles_of_queries;
  const int entry = blockIdx.x / p.heads / p.tiles_of_queries, channel = threadIdx.x % kRowLanes * kPack;
  int tile = number;
  const auto [rows, columns, low, high, document] = queries.document_of(Height, tile);
  const int first = rows.x + tile * Height, end = min(first + Height, rows.y);
  if (tile < 0 || first >= end) return;
  const bool clears = may_clear && max(columns.x, first + low) >= min(columns.y, end + high);
  const int64_t sequence = int64_t(entry) * p.heads + head;
  auto& made = static_cast<QueryTile<Height>*>(p.query_tiles)[sequence * p.tiles_of_queries + number];
  if (threadIdx.x < 2) made.landed[threadIdx.x] = 0;
  if (summarized) return;
#pragma unroll
  for (int turn = 0; turn < Height * kRowLanes / kSummaryThreads; ++turn) {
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
      float* const sums = in_global<float>(dq.data) + offset(dq, entry, row, head);
      for (int at = channel / 2; at < int(dq.head_dim) && clears; at += kRowLanes * 4)
        *reinterpret_cast<float4*>(sums + at) = {};
    }
    sum = sum_of_lanes<kRowLanes>(sum);
    if (channel > 0) continue;
    const int place = place_in_summary(i);
    made.summary.offsets[place] = lse == -INFINITY ? -INFINITY : lse * -kLog2E;
    made.summary.expectations[place] = lse == -INFINITY ? 0 : sum * -p.gradient_scale;
  }
}

}  // namespace
}  // namespace half_attention

int64_t half_scratch_bytes(Heads q, int documents) {
  using namespace half_attention;
  return kScratchHeader + q.batch * q.heads * (ceil_div(q.tokens, 128) + documents) * 2 * sizeof(QueryTile<64>);
}

void attend_half_backward(HalfPass pass, Heads grad, Heads dq, Heads dk, Heads dv, bool summarized,
                          Visibility visibility, Dropout dropout, ScoreMod score_mod, WorkOrder order, Stream stream) {
  using namespace half_attention;
  const OnStream on(stream);
  Problem p = problem_of(pass, dropout, score_mod, order);
  p.results[0] = dk, p.results[1] = dv;
  p.query_tiles = reinterpret_cast<void*>(pass.scratch + kScratchHeader);
  const Extent queries = Extent::of(Pass::forward, pass.q, pass.k, visibility);
  with_shape<Pass::keys>(pass, p, [&](auto shape) {
    using S = decltype(shape);
    p.gradient_scale = score_mod.scale, p.result_scale = 1;
    if (S::kScalesResults && !(score_mod.bias_gradient.data && score_mod.early))
      std::swap(p.gradient_scale, p.result_scale);
    if (S::kAddsDq && dq.type != Type::float32) throw std::invalid_argument("attention adds up dq in FP32");
    if (S::kAddsDq) p.dq_boxes = clipping_map(dq, kSlab);
    p.tiles_of_queries = queries.tiles(S::kColumns);
    FittedKernel(summarize_kernel<typename S::T, S::kColumns>, kSummaryThreads, 0, on)
        .launch(p.tiles_of_queries * p.heads * p.batch, p, queries, grad, pass.out, dq, S::kAddsDq && !p.adds,
                summarized);
    launch<S, Keys>(p, {pass.k, pass.v}, {pass.q, grad}, visibility, order, on);
    if constexpr (!S::kAddsDq) {
      using ForQueries = Shape<typename S::T, Pass::queries, S::kKeyChannels, S::kValueChannels, S::kFeatures>;
      static_assert(ForQueries::kColumns == S::kColumns);
      p.results[0] = dq, p.taken += 1, order.section *= p.group, order.last_section *= p.heads / dk.heads;
      launch<ForQueries, Queries>(p, {pass.q, grad}, {pass.k, pass.v}, visibility, order, on);
    }
  });
}

}  // namespace distfp8
