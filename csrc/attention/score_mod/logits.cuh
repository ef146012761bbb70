// From a thread's scores to its logits, in base 2, and from their gradients to the bias's.
#pragma once

#include "attention/score_mod/block.cuh"

namespace distfp8::with_score_mod {

template <class B>
class Logits {
 public:
  using Values = float[kValues];

  __device__ explicit Logits(const B& block)
      : b_(block), score_mod_(block.p.score_mod),
        entry_(score_mod_.by_document && block.has_places()
                   ? *block.place(true, kDocument, kKeys ? block.first_column : block.first_row)
                   : block.entry) {}

  __device__ void fetch(const Step& at) const {
    if (score_mod_.mask.data) b_.patches().mask.start_loading(by_token(score_mod_.mask, at));
    if (!score_mod_.bias.data) return;
    if (score_mod_.fp32_bias) b_.patches().fp32.start_loading(by_index(score_mod_.bias, at));
    else b_.patches().bias.start_loading(by_index(score_mod_.bias, at));
  }

  // Under a cap, `capped(i, derivative)` is called for each value.
  template <class Capped>
  __device__ void apply(Values& x, const Step& at, Capped capped) const {
    const float scale = score_mod_.scale * kLog2E, cap = score_mod_.cap * kLog2E;
#pragma unroll
    for (int i = 0; i < kValues; ++i) x[i] *= scale;
    if (score_mod_.bias.data && score_mod_.early) add_bias(x, scale);
    if (cap) {
      const float inverse = quick_reciprocal(cap);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const float bent = quick_tanh(x[i] * inverse);
        x[i] = cap * bent, capped(i, 1 - bent * bent);
      }
    }
    if (score_mod_.bias.data && !score_mod_.early) add_bias(x, kLog2E);
    if (const PerScore& s = score_mod_.slopes; s.data) {
      const float slope = in_global<const float>(s.data)[entry_ * s.entry + at.head * s.head] * kLog2E;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        x[i] -= slope * fabsf(float(b_.row_note(i).position) - float(b_.column_note(at, i).position));
      }
    }
    hide(x, at);
  }

  // Overwrites the bias's patch.
  __device__ void add_to_bias(const Values& gradients, const Step& at, float factor) const {
    auto& patch = b_.patches().fp32;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kValues; ++i) patch[i] = gradients[i] * factor;
    patch.add_to(by_index(score_mod_.bias_gradient, at));
  }

  __device__ attention::Lottery<B::kPass> lottery(const Step& at) const {
    const uint32_t key = attention::random_key(b_.p.dropout, b_.entry * b_.p.heads + at.head);
    return {b_.p.dropout, key, b_.row(0), at.first + b_.column()};
  }

 private:
  static constexpr bool kKeys = B::kKeys;

  __device__ auto by_index(const PerScore& term, const Step& at) const {
    const auto indices = [](const Note* notes) { return [=](int token) { return notes[token].index; }; };
    const auto rows = indices(b_.warp_notes()), columns = indices(b_.notes(at));
    return Source{term, entry_, at.head, kKeys ? columns : rows, kKeys ? rows : columns};
  }

  __device__ auto by_token(const PerScore& term, const Step& at) const {
    const auto tokens = [](int first, int end) { return [=](int token) { return min(first + token, end - 1); }; };
    const auto rows = tokens(b_.warp_row(), b_.end_row), columns = tokens(at.first, b_.end_column);
    return Source{term, b_.entry, at.head, kKeys ? columns : rows, kKeys ? rows : columns};
  }

  __device__ void add_bias(Values& x, float factor) const {
    const auto add = [&](auto& patch) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) x[i] += float(patch[i]) * factor;
    };
    if (score_mod_.fp32_bias) add(b_.patches().fp32);
    else add(b_.patches().bias);
  }

  __device__ void hide(Values& x, const Step& at) const {
    if (score_mod_.mask.data) {
      auto& mask = b_.patches().mask;
#pragma unroll
      for (int i = 0; i < kValues; ++i) x[i] = mask[i] ? -INFINITY : x[i];
    }
    const int lead = at.first - b_.warp_row();
    const bool whole = b_.warp_row() + kWarpRows <= b_.end_row && at.first + kSide <= b_.end_column;
    if (whole && b_.low <= lead - (kWarpRows - 1) && lead + (kSide - 1) <= b_.high) return;
    const int first = at.first + b_.column(), last_row = b_.end_row - 1, last_column = b_.end_column - 1;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int row = b_.row(row_of(i));
      const int from = row + b_.low - first, to = (row > last_row ? -1 : min(row + b_.high, last_column)) - first;
      if (column_of(i) < from || column_of(i) > to) x[i] = -INFINITY;
    }
  }

  const B& b_;
  const ScoreMod& score_mod_;
  const int entry_;
};

}  // namespace distfp8::with_score_mod
