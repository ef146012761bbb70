// From a thread's scores to its logits, counted in `Problem::unit`, and from their gradients to the bias's.
#pragma once

#include "attention/half/warp.cuh"

namespace distfp8::half_attention {

template <class S>
class Logits {
  using T = typename S::T;

 public:
  __device__ Logits(const Warp<S>& warp, const Step& step)
      : warp_(warp), p_(warp.p), score_mod_(warp.p.score_mod), step_(step) {}

  // Under a cap, `capped(i, derivatives)` is called for each 8 values.
  template <class Capped>
  __device__ void apply(float* x, Capped capped) const {
    const bool biased = S::has(kBias, score_mod_.bias.data), early = S::has(kOthers, score_mod_.early);
    if (S::has(kCap, p_.early_scale != 1) || S::kFeatures == kBias) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) x[i] *= p_.early_scale;
    }
    if (biased && early) add_bias(x, p_.early_scale);
    if (S::has(kCap, score_mod_.cap)) {
#pragma unroll
      for (int i = 0; i < kValues; i += 8) {
        float derivatives[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) x[i + j] = quick_tanh(x[i + j]), derivatives[j] = fmaf(x[i + j], -x[i + j], 1);
        capped(i, derivatives);
      }
      if constexpr (S::kGeneral) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) x[i] *= p_.capped_scale;
      }
    }
    if (biased && !early) add_bias(x, per_nat());
    if (S::has(kAlibi, score_mod_.slopes.data)) add_alibi(x);
    if (S::has(kOthers, score_mod_.mask.data)) {
      each_score<const uint8_t>(
          score_mod_.mask, warp_.work().entry, [](bool, int token) { return token; },
          [&](int i, const uint8_t* hidden) { x[i] = __ldg(hidden) ? -INFINITY : x[i]; });
    }
    if (step_.masked >> warp_.place() & 1) hide(x);
  }

  __device__ void add_to_bias(const float* gradients) const {
    if (score_mod_.fp32_gradient) {
      return each_score<float>(score_mod_.bias_gradient, entry(), index(), [&](int i, float* sum) {
        if (gradients[i] != 0) add_to_global(sum, gradients[i]);
      });
    }
    T* upper;
    each_score<T>(score_mod_.bias_gradient, entry(), index(), [&](int i, T* sum) {
      if (row_of(i) == 0) upper = sum;
      else add_rows(upper, gradients[i - 2], sum, gradients[i]);
    });
  }

  __device__ auto lottery() const {
    using Lottery = attention::Lottery<S::kKeys ? Pass::keys : Pass::forward>;
    return Lottery(p_.dropout, step_.random_key, warp_.row(0), step_.column + warp_.column());
  }

 private:
  enum Place { kDocument, kPosition, kIndex };
  static constexpr int kValues = S::kValues, kNotes = S::kColumns / 32;
  static constexpr int kAhead = -S::kColumns;  // the next step's columns

  __device__ float per_nat() const { return kLog2E * quick_reciprocal(p_.unit); }

  // Its lower word.
  __device__ const int* place(bool of_row, Place what, int token) const {
    const Places& places = of_row == S::kKeys ? score_mod_.keys : score_mod_.queries;
    return in_global<const int>(places.data) + 2 * (what * places.stride + token);
  }

  __device__ auto reader(Place what) const {
    return [this, what](bool of_row, int token) {
      const int* at = place(of_row, what, token);
      if (!of_row) prefetch(at + 2 * kAhead);
      return __ldg(at);
    };
  }

  __device__ auto index() const { return reader(kIndex); }

  __device__ int entry() const {
    return score_mod_.by_document ? __ldg(place(!S::kKeys, kDocument, S::kKeys ? step_.column : warp_.work().first_row))
                                  : warp_.work().entry;
  }

  __device__ static void prefetch(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

  // What `note(of_row, token)` says of the thread's rows, and of every 32nd column from the lane's on. A token past
  // the end gets the last one's, so that its addresses are valid.
  template <class Value>
  struct TokenNotes {
    Value rows[2], columns[kNotes];

    // For value i.
    __device__ Value column(int i) const {
      return __shfl_sync(~0u, columns[column_of(i) / 32], column_of(i) % 32 + Warp<S>::column());
    }
  };

  template <class Note>
  __device__ auto notes_of(Note note) const {
    TokenNotes<decltype(note(true, 0))> notes;
#pragma unroll
    for (int which = 0; which < 2; ++which)
      notes.rows[which] = note(true, min(warp_.row(which), warp_.work().end_row - 1));
#pragma unroll
    for (int n = 0; n < kNotes; ++n)
      notes.columns[n] = note(false, min(step_.column + 32 * n + warp_.lane(), warp_.work().end_column - 1));
    return notes;
  }

  // Calls `use(i, address)` for each value. What is read for the next step is asked for first.
  template <class Element, class Note, class Use>
  __device__ void each_score(const PerScore& term, int entry, Note note, Use use) const {
    const auto notes = notes_of(note);
    const int down = S::kKeys ? term.key : term.query, across = S::kKeys ? term.query : term.key;
    Element* const start = in_global<Element>(term.data) + entry * term.entry + step_.head * term.head;
    Element* const rows[] = {start + int64_t(notes.rows[0]) * down, start + int64_t(notes.rows[1]) * down};
    const auto at = [&](int which, int column) {
      return reinterpret_cast<Element*>(Address(rows[which]) + int64_t(column) * int(across * sizeof(Element)));
    };
    if constexpr (std::is_const_v<Element> && S::kKeys) {
#pragma unroll
      for (int column : notes.columns) prefetch(at(0, column + kAhead));
    } else if constexpr (std::is_const_v<Element>) {
      const int column = __shfl_sync(~0u, notes.columns[0], 0) + kAhead + warp_.column() * (S::kColumns / 8);
      prefetch(at(0, column)), prefetch(at(1, column));
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (row_of(i)) continue;
      const int column = notes.column(i);
      use(i, at(0, column)), use(i + 2, at(1, column));
    }
  }

  // To a 16-bit sum, and to the other one in its word.
  __device__ static void add_in_word(T* sum, float own, float other) {
    const bool second = Address(sum) & 2;
    if (own == 0 && other == 0) return;
    add_pair_to_global(sum - second, pack_pair<T>(second ? other : own, second ? own : other));
  }

  // Of a thread's two rows. Where adjacent rows' sums share words, their threads take one word each.
  __device__ void add_rows(T* upper, float for_upper, T* lower, float for_lower) const {
    const bool odd = warp_.lane() & 4;
    T* const kept = odd ? lower : upper;
    const uint32_t beside = __shfl_xor_sync(~0u, uint32_t(Address(odd ? upper : lower)), 4);
    const float other = __shfl_xor_sync(~0u, odd ? for_upper : for_lower, 4);
    if (__all_sync(~0u, (uint32_t(Address(kept)) ^ beside) == 2)) add_in_word(kept, odd ? for_lower : for_upper, other);
    else add_in_word(upper, for_upper, 0), add_in_word(lower, for_lower, 0);
  }

  __device__ void add_bias(float* x, float factor) const {
    const auto add = [&](int i, const auto* bias) { x[i] = fmaf(float(__ldg(bias)), factor, x[i]); };
    if (S::has(kOthers, score_mod_.fp32_bias)) each_score<const float>(score_mod_.bias, entry(), index(), add);
    else each_score<const T>(score_mod_.bias, entry(), index(), add);
  }

  __device__ void add_alibi(float* x) const {
    const PerScore& slopes = score_mod_.slopes;
    const float slope = __ldg(in_global<const float>(slopes.data) + entry() * slopes.entry + step_.head * slopes.head);
    const float fall = -slope * per_nat();
    const auto notes = notes_of([&](bool of_row, int token) { return float(reader(kPosition)(of_row, token)); });
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (row_of(i)) continue;
      const float position = notes.column(i);
      x[i] = fmaf(fabsf(notes.rows[0] - position), fall, x[i]);
      x[i + 2] = fmaf(fabsf(notes.rows[1] - position), fall, x[i + 2]);
    }
  }

  // A bit for each of the thread's columns before this one.
  __device__ uint32_t before(int column) const {
    const int inside = min(max(column - step_.column, 0), S::kColumns);
    const int count = inside / 8 * 2 + min(max(inside % 8 - warp_.column(), 0), 2);
    return __funnelshift_lc(~0u, 0, count);
  }

  __device__ void hide(float* x) const {
    const Work& work = warp_.work();
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int row = warp_.row(which), end = row < work.end_row ? min(work.end_column, row + work.high + 1) : 0;
      const uint32_t seen = before(end) & ~before(row + work.low);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        if (row_of(i) == which && !(seen >> (i / 4 * 2 + i % 2) & 1)) x[i] = -INFINITY;
      }
    }
  }

  const Warp<S>& warp_;
  const Problem& p_;
  const ScoreMod& score_mod_;
  const Step& step_;
};

}  // namespace distfp8::half_attention
