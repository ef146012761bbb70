// Quantized attention for sm_90a: a persistent kernel in which one thread loads, and warpgroups take 64 rows each.
#include <algorithm>

#include "attention/backward.cuh"
#include "attention/forward.cuh"

namespace distfp8 {
namespace attention {

template <Pass P, int D, bool Drops>
__global__ void __launch_bounds__(Shape<P>::kThreads, 1) attention_kernel(const __grid_constant__ Problem p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kMathWarps = Shape<P>::kMathWarps;
  static_assert(sizeof(Shared<P>) <= 227 * 1024);
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared<P>& shared = *reinterpret_cast<Shared<P>*>(memory);
  const int index = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.own_barriers.init(kMathWarps), shared.early_barriers.init(kMathWarps), shared.late_barriers.init(kMathWarps);
    mbarrier::publish();
  }
  if constexpr (P == Pass::forward) {
    static_assert(kOnes * kColumns / 4 <= Shape<P>::kThreads);
    if (threadIdx.x < kOnes * kColumns / 4) {
      for (auto& stage : shared.late) reinterpret_cast<uint32_t*>(stage[0] + D * kColumns)[threadIdx.x] = 0x38383838;
    }
    tma::fence_shared();  // orders these writes of E4M3's 1 before the tensor cores' reads
  }
  __syncthreads();
  if (index >= kMathWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Shape<P>::kLoaderRegisters));
    if (threadIdx.x == 32 * kMathWarps) Loader<P, D>(p, shared).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Shape<P>::kMathRegisters));
    Warp<P, D> warp(p, shared, index);
    using Math = std::conditional_t<P == Pass::forward, Forward<D, Drops>, Backward<P, D, Drops>>;
    warp.for_each_work([&](int steps) { Math(warp).run(steps); });
  }
#else
  __trap();
#endif
}

namespace {

CUtensorMap map_of(const Heads& x, int box_rows) {
  return tensor_map<4>(x.data, x.type, {x.head_dim, x.tokens, x.heads, x.batch},
                       {x.token_stride, x.head_stride, x.batch_stride}, box_rows);
}

Heads transposed(const Heads& x, Address data) {
  const int64_t length = round_up(x.tokens, 16), head = x.head_dim * length;
  return {data, x.type, x.batch, x.head_dim, x.heads, length, x.heads * head, length, head};
}

template <Pass P>
Problem problem_of(const AttentionPass& t, const Visibility& v, Dropout dropout) {
  constexpr bool keys = P == Pass::keys;
  constexpr int kRows = Shape<P>::kRows;
  Problem p = {};
  const Heads &own = t.own.at(0), &other = t.early.at(0);
  for (size_t i = 0; i < t.own.size(); ++i)
    p.own[i] = map_of(t.own[i], kRows), p.early[i] = map_of(t.early.at(i), kColumns);
  for (size_t i = 0; i < t.late.size(); ++i) p.late[i] = map_of(transposed(other, t.late[i]), other.head_dim);
  std::copy(t.results.begin(), t.results.end(), p.results), p.adds = t.adds;
  p.heads = keys ? other.heads : own.heads, p.group = p.heads / (keys ? own.heads : other.heads);
  p.extent = Extent::of(P, own, other, v);
  p.tiles = p.extent.tiles(kRows), p.items = p.tiles * own.batch * own.heads;
  p.marks = reinterpret_cast<const uint8_t*>(t.marks);
  p.marked_heads = other.heads, p.marked_tiles = ceil_div(other.tokens, kColumns);
  p.dropout = dropout.without_host(), p.scales = reinterpret_cast<const HeadScales*>(t.scales);
  p.statistics = reinterpret_cast<float*>(t.statistics), p.statistics_length = t.statistics_length;
  p.scratch = reinterpret_cast<uint8_t*>(t.scratch);
  return p;
}

template <Pass P>
void launch(const AttentionPass& tensors, const Visibility& visibility, Dropout dropout, int sm_margin,
            const OnStream& on) {
  const Problem p = problem_of<P>(tensors, visibility, dropout);
  const int head_dim = tensors.own[0].head_dim;
  const bool drops = p.dropout.threshold != 0;
  const auto kernel = head_dim == 128 ? (drops ? attention_kernel<P, 128, true> : attention_kernel<P, 128, false>)
                                      : (drops ? attention_kernel<P, 64, true> : attention_kernel<P, 64, false>);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<P>)), "attention");
  const int blocks = std::clamp(on.attribute(cudaDevAttrMultiProcessorCount) - sm_margin, 1, p.items);
  kernel<<<blocks, Shape<P>::kThreads, sizeof(Shared<P>), on.stream>>>(p);
  check(cudaGetLastError(), "attention");
}

}  // namespace
}  // namespace attention

int64_t attention_scratch_bytes(int device) {
  return attention::kScratchHeader +
         OnStream({device, 0}).attribute(cudaDevAttrMultiProcessorCount) * attention::kScratchFloats * sizeof(float);
}

void attend(int pass, AttentionPass tensors, Visibility visibility, Dropout dropout, int sm_margin, Stream stream) {
  using namespace attention;
  const OnStream on(stream);
  check(cudaMemsetAsync(reinterpret_cast<void*>(tensors.scratch), 0, kScratchHeader, on.stream), "attention");
  const auto run = Pass(pass) == Pass::forward   ? launch<Pass::forward>
                   : Pass(pass) == Pass::queries ? launch<Pass::queries>
                                                 : launch<Pass::keys>;
  run(tensors, visibility, dropout, sm_margin, on);
}

}  // namespace distfp8
