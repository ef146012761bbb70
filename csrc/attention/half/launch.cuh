// From a pass of 16-bit attention to its kernel, for sm_90a: a persistent one, in which one thread loads.
#pragma once

#include "attention/half/warp.cuh"
#include "common/grid.cuh"

namespace distfp8::half_attention {

template <class S, template <class> class Math>
__global__ void __launch_bounds__(S::kThreads, 1) half_attention_kernel(const __grid_constant__ Problem p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename Math<S>::Shared*>(memory);
  const int index = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.notes.init(), mbarrier::publish();
  if (threadIdx.x == 32) tma::prefetch(p.own[0]), tma::prefetch(p.planes[0]), tma::prefetch(p.planes[1]);
  __syncthreads();
  await_previous_kernel();
  if (index >= S::kMathWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kLoaderRegisters));
    if (threadIdx.x == 32 * S::kMathWarps) Loader<S>(p, shared.stages, shared.notes).run();
    if (index > S::kMathWarps) Math<S>::assist(p, shared, index - S::kMathWarps - 1);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kMathRegisters));
    Warp<S> warp(p, shared.stages, shared.notes, index);
    Math<S>::run(warp, shared);
  }
#else
  __trap();
#endif
}

// All but what depends on the tiles, and the results.
inline Problem problem_of(const HalfPass& pass, Dropout dropout, const ScoreMod& score_mod, const WorkOrder& order) {
  Problem p = {};
  p.batch = pass.q.batch, p.heads = pass.q.heads, p.group = pass.q.heads / pass.k.heads;
  p.adds = pass.adds, p.repeatable = order.repeatable;
  p.dropout = dropout.without_host(), p.dropout_gain = 0x1p32 / (0x1p32 - dropout.threshold), p.score_mod = score_mod;
  const float scale = score_mod.scale, cap = score_mod.cap;
  // A bias may be so large that only a logit's own bits cancel it.
  const bool deferred = scale > 0 && !score_mod.bias.data;
  const float to_logits = (cap ? cap : scale) * kLog2E;
  p.unit = deferred ? to_logits : 1, p.capped_scale = deferred ? 1 : to_logits;
  p.early_scale = cap ? scale / cap : p.capped_scale;
  p.lse = reinterpret_cast<float*>(pass.lse), p.lse_stride = pass.lse_stride;
  p.taken = reinterpret_cast<int*>(pass.scratch);
  return p;
}

// Calls `body` with a value of the narrowest `Shape` that serves.
template <Pass P, class Body>
void with_shape(const HalfPass& pass, const Problem& p, Body body) {
  const ScoreMod& s = p.score_mod;
  const bool others = s.mask.data || (s.bias.data && (s.early || s.fp32_bias)) || s.peaks || s.scale <= 0;
  const int features = (s.cap ? kCap : 0) | (s.slopes.data ? kAlibi : 0) | (p.dropout.threshold ? kDropout : 0) |
                       (s.bias.data ? kBias : 0) | (others ? kOthers : 0);
  const int keys = pass.k.head_dim, values = pass.v.head_dim, widest = std::max(keys, values);
  const auto by_width = [&](auto element, auto kind) {
    using T = decltype(element);
    constexpr Feature kKind = decltype(kind)::value;
    if (widest <= 64) body(Shape<T, P, 64, 64, kKind>{});
    else if (widest <= 128) body(Shape<T, P, 128, 128, kKind>{});
    else if (keys <= 192 && values <= 128) body(Shape<T, P, 192, 128, kKind>{});
    else body(Shape<T, P, 256, 256, kKind>{});
  };
  const auto by_kind = [&](auto element) {
    switch (features) {
      case kPlain:
        return by_width(element, std::integral_constant<Feature, kPlain>{});
      case kCap:
        return by_width(element, std::integral_constant<Feature, kCap>{});
      case kAlibi:
        return by_width(element, std::integral_constant<Feature, kAlibi>{});
      case kDropout:
        return by_width(element, std::integral_constant<Feature, kDropout>{});
      case kBias:
        return by_width(element, std::integral_constant<Feature, kBias>{});
      default:
        return by_width(element, std::integral_constant<Feature, kAll>{});
    }
  };
  pass.q.type == Type::float16 ? by_kind(__half{}) : by_kind(__nv_bfloat16{});
}

// `own` and `other` are the tensors of its rows and of its columns.
template <class S, template <class> class Math>
void launch(Problem p, const std::vector<Heads>& own, const std::vector<Heads>& other, const Visibility& visibility,
            const WorkOrder& order, const OnStream& on) {
  static_assert(sizeof(typename Math<S>::Shared) <= 227 * 1024);
  for (size_t i = 0; i < own.size(); ++i) p.own[i] = clipping_map(own[i], S::kRows);
  for (size_t i = 0; i < other.size(); ++i) p.planes[i] = clipping_map(other[i], S::kColumns);
  p.tokens[0] = own[0].tokens, p.tokens[1] = other[0].tokens;
  p.extent = Extent::of(S::kKeys ? Pass::keys : Pass::forward, own[0], other[0], visibility);
  p.own_heads = p.results[0].heads;
  p.turns = attention::Turns::of(p.extent.tiles(S::kRows), p.batch * p.own_heads, order);
  const FittedKernel kernel(half_attention_kernel<S, Math>, S::kThreads, sizeof(typename Math<S>::Shared), on);
  kernel.launch(std::min<int64_t>(kernel.resident(order.sm_margin), p.turns.items), p);
}

}  // namespace distfp8::half_attention
