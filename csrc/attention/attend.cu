// Quantized attention for sm_90a: a persistent kernel in which spare warps load, and warpgroups take 64 rows each.
#include <algorithm>

#include "attention/backward.cuh"
#include "attention/forward.cuh"
#include "attention/loader.cuh"
#include "common/grid.cuh"

namespace distfp8 {
namespace attention {

template <class S>
__global__ void __launch_bounds__(S::kThreads, 1) attention_kernel(const __grid_constant__ Problem p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kMathWarps = S::kMathWarps;
  static_assert(sizeof(Shared<S>) <= 227 * 1024);
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared<S>& shared = *reinterpret_cast<Shared<S>*>(memory);
  const int index = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.init(), mbarrier::publish();
  if constexpr (S::kForward) {
    static_assert(kOnes * S::kColumns / 4 <= S::kThreads);
    if (threadIdx.x < kOnes * S::kColumns / 4) {
      for (auto& stage : shared.late)
        reinterpret_cast<uint32_t*>(stage[0] + S::kChannels * S::kColumns)[threadIdx.x] = 0x38383838;
    }
    tma::fence_shared();  // orders these writes of E4M3's 1 before the tensor cores' reads
  }
  __syncwarp(), cluster::sync();
  await_previous_kernel();
  if (index >= kMathWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kLoaderRegisters));
    Loader<S>(p, shared).run(index - kMathWarps);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kMathRegisters));
    Warp<S> warp(p, shared, index);
    using Math = std::conditional_t<S::kForward, Forward<S>, Backward<S>>;
    warp.for_each_work([&](int steps) { Math(warp).run(steps); });
  }
  __syncwarp(), cluster::sync();  // the other block may still arrive on this one's barriers
#else
  __trap();
#endif
}

namespace {

CUtensorMap map_of(const Heads& x, int box_rows, int box_bytes = kSlab) {
  return tensor_map<4>(x.data, x.type, {x.head_dim, x.tokens, x.heads, x.batch},
                       {x.token_stride, x.head_stride, x.batch_stride}, box_rows, box_bytes);
}

// With the tokens and heads of `x`.
Heads transposed(const Heads& x, int channels, Address data) {
  const int64_t length = round_up(x.tokens, 16), head = channels * length;
  return {data, x.type, x.batch, channels, x.heads, length, x.heads * head, length, head};
}

template <class S>
Problem problem_of(const AttentionPass& t, const Visibility& v, Dropout dropout, WorkOrder order) {
  Problem p = {};
  const Heads &own = t.own.at(0), &other = t.early.at(0);
  for (int i = 0; i < S::kPlanes; ++i)
    p.own[i] = map_of(t.own.at(i), S::kRows), p.early[i] = map_of(t.early.at(i), S::kColumns / kCluster);
  for (int i = S::kFirstResult; i < S::kFirstResult + S::kResults; ++i)
    p.late[i] = map_of(transposed(other, S::kChannels, t.late.at(i)), S::kChannels / kCluster, S::kColumns);
  std::copy(t.results.begin(), t.results.end(), p.results), p.adds = t.adds;
  p.heads = S::kKeys ? other.heads : own.heads, p.group = p.heads / (S::kKeys ? own.heads : other.heads);
  p.extent = Extent::of(S::kPass, own, other, v);
  p.pairs_heads = !S::kKeys && p.group % kCluster == 0;
  const int heads = p.pairs_heads ? kCluster : 1;  // of an item
  order.section = ceil_div(order.section, heads), order.last_section = ceil_div(order.last_section, heads);
  p.turns = Turns::of(p.extent.tiles(kCluster / heads * S::kRows), own.batch * own.heads / heads, order);
  p.marks = reinterpret_cast<const uint8_t*>(t.marks);
  p.marked_heads = other.heads, p.marked_tiles = ceil_div(other.tokens, kMarkedTokens);
  p.dropout = dropout.without_host(), p.scales = t.scales;
  p.statistics = reinterpret_cast<float*>(t.statistics), p.statistics_length = t.statistics_length;
  p.scratch = reinterpret_cast<uint8_t*>(t.scratch);
  return p;
}

template <class S>
void launch(const AttentionPass& tensors, const Visibility& visibility, Dropout dropout, const WorkOrder& order,
            const OnStream& on) {
  const Problem p = problem_of<S>(tensors, visibility, dropout, order);
  const FittedKernel kernel(attention_kernel<S>, S::kThreads, sizeof(Shared<S>), on);
  const int clusters = std::clamp<int64_t>(kernel.resident(order.sm_margin) / kCluster, 1, p.turns.items);
  kernel.launch_clusters(kCluster, kCluster * clusters, p);
}

template <int KeyChannels, int ValueChannels, bool Drops, class... Arguments>
void launch_pass(Pass pass, const Arguments&... arguments) {
  if (pass == Pass::forward) return launch<Shape<kOutput, KeyChannels, ValueChannels, Drops>>(arguments...);
  if (pass == Pass::queries) return launch<Shape<kDq, KeyChannels, ValueChannels, Drops>>(arguments...);
  if constexpr (KeyChannels <= kSlab) {
    launch<Shape<kDkAndDv, KeyChannels, ValueChannels, Drops>>(arguments...);
  } else {
    launch<Shape<kDk, KeyChannels, ValueChannels, Drops>>(arguments...);
    launch<Shape<kDv, KeyChannels, ValueChannels, Drops>>(arguments...);
  }
}

template <bool Drops, class... Arguments>
void launch_width(int key_channels, const Arguments&... arguments) {
  switch (key_channels) {
    case 64: return launch_pass<64, 64, Drops>(arguments...);
    case 128: return launch_pass<128, 128, Drops>(arguments...);
    case 192: return launch_pass<192, 128, Drops>(arguments...);
    default: return launch_pass<256, 256, Drops>(arguments...);
  }
}

}  // namespace
}  // namespace attention

int64_t attention_scratch_bytes(int device) {
  return attention::kScratchHeader +
         OnStream({device, 0}).attribute(cudaDevAttrMultiProcessorCount) * attention::kScratchFloats * sizeof(float);
}

void attend(int pass, AttentionPass tensors, Visibility visibility, Dropout dropout, WorkOrder order, Stream stream) {
  using namespace attention;
  const OnStream on(stream);
  check(cudaMemsetAsync(reinterpret_cast<void*>(tensors.scratch), 0, kScratchHeader, on.stream), "attention");
  const int channels = tensors.own.at(0).head_dim;
  if (dropout.threshold) launch_width<true>(channels, Pass(pass), tensors, visibility, dropout, order, on);
  else launch_width<false>(channels, Pass(pass), tensors, visibility, dropout, order, on);
}

}  // namespace distfp8
