// The forward, and the backward's two passes, for sm_90a. Only the bias's gradient is summed atomically.
#include "common/grid.cuh"
#include "common/lanes.cuh"
#include "attention/score_mod/logits.cuh"

namespace distfp8 {
namespace with_score_mod {

__device__ inline float dropout_gain(const Problem& p) { return 0x1p32f / (0x1p32f - p.dropout.threshold); }

// A NaN wins. Negative floats fall as their bits rise.
__device__ inline void raise_peak(float* peak, float value) {
  if (value < 0) atomicMin(reinterpret_cast<uint32_t*>(peak), __float_as_uint(value));
  else atomicMax(reinterpret_cast<int*>(peak), __float_as_int(fabsf(value)));
}

template <class B>
__device__ void forward(const B& b) {
  const Problem& p = b.p;
  const auto larger = [](float x, float y) { return max_keeping_nan(x, y); };
  typename B::Sums sums = {};
  typename B::Values values;
  auto& x = values[0];
  float tops[2] = {-INFINITY, -INFINITY}, totals[2] = {};
  if (b.steps) {
    const Logits<B> logits(b);
    const auto weigh = [&](const Step& at) {
      logits.apply(x, at, [](int, float) {});
      float raised[2] = {tops[0], tops[1]}, shifts[2], decays[2];
#pragma unroll
      for (int i = 0; i < kValues; ++i) raised[row_of(i)] = larger(raised[row_of(i)], x[i]);
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const float top = across_lanes<4>(raised[which], larger);
        shifts[which] = top == -INFINITY ? 0 : top;
        decays[which] = quick_exp2(tops[which] - shifts[which]);
        tops[which] = top, totals[which] *= decays[which];
      }
#pragma unroll
      for (int i = 0; i < kValues; ++i) totals[row_of(i)] += x[i] = quick_exp2(x[i] - shifts[row_of(i)]);
#pragma unroll
      for (int i = 0; i < B::kHeld * kValues; ++i) sums[0][i / kValues][i % kValues] *= decays[row_of(i)];
      if (p.dropout.threshold) {
        const auto lottery = logits.lottery(at);
#pragma unroll
        for (int i = 0; i < kValues; ++i) x[i] = lottery.keeps(i) ? x[i] : 0;
      }
    };
    b.walk(sums, values, [&](const Step& at) { logits.fetch(at); }, weigh);
  }
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const float total = sum_of_lanes<4>(totals[which]);
    b.store(sums, 0, which, total == 0 ? 0 : dropout_gain(p) * quick_reciprocal(total));
    const float lse = (tops[which] + log2f(total)) * (1 / kLog2E);
    if (b.row(which) < b.end_row) p.lse[b.statistic(b.head, b.row(which))] = lse;
  }
  if (p.score_mod.peaks) {
    const float peak = across_lanes<32>(larger(tops[0], tops[1]), larger) * (1 / kLog2E);
    if (threadIdx.x % 32 == 0) raise_peak(in_global<float>(p.score_mod.peaks) + b.head, peak);
  }
}

// They are also stored, for the keys' pass.
template <class B>
__device__ Statistics statistics_of_row(const B& b, int which) {
  using T = typename B::T;
  const int row = min(b.row(which), b.end_row - 1);
  float sum = 0;
  for (int channel = threadIdx.x % 4 * kPack; channel < b.p.own[0].head_dim; channel += 4 * kPack) {
    const auto read = [&](const Heads& x) {
      return *reinterpret_cast<const Pack<T>*>(in_global<const T>(x.data) + offset(x, b.entry, row, b.head) + channel);
    };
    const Pack<T> gradient = read(b.p.own[1]), out = read(b.p.own[2]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum += gradient[i] * out[i];
  }
  const int64_t at = b.statistic(b.head, row);
  const float lse = b.p.lse[at] == -INFINITY ? INFINITY : b.p.lse[at] * kLog2E;  // gives an empty row weights of 0
  return b.p.statistics[at] = {lse, sum_of_lanes<4>(sum)};
}

template <class B>
__device__ void backward(const B& b) {
  const Problem& p = b.p;
  const float gain = dropout_gain(p);
  typename B::Sums sums = {};
  typename B::Values values;
  auto &x = values[1], &gradients = values[0];  // the scores, then the weights; their gradients, then the scores'
  if (b.steps) {
    const Logits<B> logits(b);
    Statistics rows[2];
#pragma unroll
    for (int which = 0; which < 2 && !B::kKeys; ++which) rows[which] = statistics_of_row(b, which);
    const auto weigh = [&](const Step& at) {
      const auto query = [&](int i) { return B::kKeys ? b.column_note(at, i).statistics : rows[row_of(i)]; };
      uint32_t dropped = 0;
      if (p.dropout.threshold) {
        const auto lottery = logits.lottery(at);
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          if (lottery.keeps(i)) continue;
          dropped |= 1u << i, gradients[i] = 0;
        }
      }
#pragma unroll
      for (int i = 0; i < kValues; ++i) gradients[i] = gradients[i] * gain - query(i).expected;
      // A late bias is added after the cap, so its gradient lacks the cap's derivative.
      const bool trains_bias = !B::kKeys && p.score_mod.bias_gradient.data && b.part == 0;
      float derivatives[kValues];
      logits.apply(x, at, [&](int i, float derivative) {
        if constexpr (B::kKeys) gradients[i] *= derivative;
        else derivatives[i] = derivative;
      });
#pragma unroll
      for (int i = 0; i < kValues; ++i) gradients[i] *= x[i] = quick_exp2(x[i] - query(i).lse);
      if (trains_bias && !p.score_mod.early) logits.add_to_bias(gradients, at, 1);
      if (!B::kKeys && p.score_mod.cap) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) gradients[i] *= derivatives[i];
      }
      if (trains_bias && p.score_mod.early) logits.add_to_bias(gradients, at, p.score_mod.scale);
      if (B::kKeys && p.dropout.threshold) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) x[i] = dropped >> i & 1 ? 0 : x[i];
      }
    };
    b.walk(sums, values, [&](const Step& at) { logits.fetch(at); }, weigh);
  }
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    b.store(sums, 0, which, p.score_mod.scale);
    if constexpr (B::kKeys) b.store(sums, 1, which, gain);
  }
}

template <class B>
__global__ void __launch_bounds__(B::kThreads) score_mod_kernel(const __grid_constant__ Problem p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  follow_previous_kernel();
  const B block(p, *reinterpret_cast<typename B::Shared*>(memory));
  if constexpr (B::kPass == Pass::forward) forward(block);
  else backward(block);
#else
  __trap();
#endif
}

template <class B>
void launch(Problem p, const OnStream& on) {
  static_assert(sizeof(typename B::Shared) <= 227 * 1024);
  p.tiles = p.extent.tiles(B::kRows);
  FittedKernel(score_mod_kernel<B>, B::kThreads, sizeof(typename B::Shared), on)
      .launch(p.tiles * p.own[0].batch * p.own[0].heads * B::kParts, p);
}

template <class T, Pass P>
void launch(const Problem& p, const OnStream& on) {
  const int head_dim = p.own[0].head_dim;
  (head_dim <= 64 ? launch<Block<T, P, 1>> : head_dim <= 128 ? launch<Block<T, P, 2>> : launch<Block<T, P, 4>>)(p, on);
}

template <Pass P>
void launch(const ScoreModPass& t, const Visibility& visibility, Dropout dropout, const ScoreMod& score_mod,
            const OnStream& on) {
  const Heads &own = t.own.at(0), &other = t.other.at(0);
  Problem p = {};
  std::copy(t.own.begin(), t.own.end(), p.own), std::copy(t.other.begin(), t.other.end(), p.other);
  std::copy(t.results.begin(), t.results.end(), p.results);
  p.extent = Extent::of(P, own, other, visibility);
  p.heads = std::max(own.heads, other.heads), p.group = p.heads / std::min(own.heads, other.heads);
  p.dropout = dropout, p.score_mod = score_mod;
  p.lse = reinterpret_cast<float*>(t.lse), p.statistics = reinterpret_cast<Statistics*>(t.statistics);
  own.type == Type::float16 ? launch<__half, P>(p, on) : launch<__nv_bfloat16, P>(p, on);
}

}  // namespace with_score_mod

void attend_score_mod(int pass, ScoreModPass tensors, Visibility visibility, Dropout dropout, ScoreMod score_mod,
                      Stream stream) {
  const OnStream on(stream);
  switch (Pass(pass)) {
    case Pass::forward: return with_score_mod::launch<Pass::forward>(tensors, visibility, dropout, score_mod, on);
    case Pass::queries: return with_score_mod::launch<Pass::queries>(tensors, visibility, dropout, score_mod, on);
    case Pass::keys: return with_score_mod::launch<Pass::keys>(tensors, visibility, dropout, score_mod, on);
  }
}

}  // namespace distfp8
