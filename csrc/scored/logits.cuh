// From a thread's scores to its logits, in base 2, and from their gradients to the bias's.
#pragma once

#include "scored/block.cuh"

namespace distfp8::scored {

template <class B>
class Logits {
 public:
  using Values = float[kValues];
  Note rows[2];

  __device__ explicit Logits(const B& block)
      : rows{block.row_note(0), block.row_note(1)}, b_(block), terms_(block.p.terms),
        entry_(terms_.by_document && block.has_places()
                   ? *block.place(true, kDocument, kKeys ? block.first_column : block.first_row)
                   : block.entry) {}

  // Under a cap, `capped(i, derivative)` is called for each value.
  template <class Capped>
  __device__ void apply(Values& x, const Step& at, Capped capped) const {
    const float scale = terms_.scale * kLog2E, cap = terms_.cap * kLog2E;
#pragma unroll
    for (int i = 0; i < kValues; ++i) x[i] *= scale;
    if (terms_.bias.data && terms_.early) add_bias(x, at, scale);
    if (cap) {
      const float inverse = quick_reciprocal(cap);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const float bent = quick_tanh(x[i] * inverse);
        x[i] = cap * bent, capped(i, 1 - bent * bent);
      }
    }
    if (terms_.bias.data && !terms_.early) add_bias(x, at, kLog2E);
    if (terms_.slopes.data) {
      const float slope = *start<const float>(terms_.slopes, entry_, at) * kLog2E;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        x[i] -= slope * fabsf(float(rows[row_of(i)].position) - float(b_.column_note(at, i).position));
      }
    }
    hide(x, at);
  }

  __device__ void add_to_bias(const Values& gradients, const Step& at, float factor) const {
    by_index<float>(terms_.bias_gradient, at, [&](int i, float* sum) {
      if (gradients[i] != 0) atomicAdd(sum, gradients[i] * factor);
    });
  }

  // The bias and the mask are read straight into registers, so they are brought near a step before.
  __device__ void fetch(const Step& at) const {
    const auto place = [](const PerScore& s, int row, int column) {
      return kKeys ? row * s.key + column * s.query : row * s.query + column * s.key;
    };
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int column = kKeys ? threadIdx.x % 32 + 32 * which : threadIdx.x % 4 * 16;  // every 16th key of each query
      if (const PerScore& s = terms_.hidden; s.data) {
        const int token = min(at.first + column, b_.end_column - 1);
        prefetch(start<bool>(s, b_.entry, at) + place(s, b_.real_row(which), token));
      }
      if (const PerScore& s = terms_.bias; s.data) {
        const int64_t along = place(s, rows[which].index, b_.notes(at)[column].index);
        if (terms_.wide_bias) prefetch(start<float>(s, entry_, at) + along);
        else prefetch(start<typename B::T>(s, entry_, at) + along);
      }
    }
  }

  __device__ attention::Lottery<B::kPass> lottery(const Step& at) const {
    const uint32_t key = attention::random_key(b_.p.dropout, b_.entry * b_.p.heads + at.head);
    return {b_.p.dropout, key, b_.row(0), at.first + b_.column()};
  }

 private:
  static constexpr bool kKeys = B::kKeys;

  template <class E>
  __device__ static E* start(const PerScore& s, int entry, const Step& at) {
    return in_global<E>(s.data) + entry * s.entry + at.head * s.head;
  }

  // Calls `visit(i, address)` for each value, given the two rows' indices and each value's column's.
  template <class E, class Column, class Visit>
  __device__ static void each(const PerScore& s, E* first, int2 rows, Column column, Visit visit) {
    const int64_t down = kKeys ? s.key : s.query;
    const uint32_t across = (kKeys ? s.query : s.key) * sizeof(E);  // in 32 bits, an address takes one instruction
    const Address of_row[] = {Address(first + rows.x * down), Address(first + rows.y * down)};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      visit(i, in_global<E>(of_row[row_of(i)] + uint64_t(uint32_t(column(i))) * across));
    }
  }

  template <class E, class Visit>
  __device__ void by_index(const PerScore& s, const Step& at, Visit visit) const {
    const auto index = [&](int i) { return b_.column_note(at, i).index; };
    each(s, start<E>(s, entry_, at), {rows[0].index, rows[1].index}, index, visit);
  }

  __device__ void add_bias(Values& x, const Step& at, float factor) const {
    const auto add = [&](int i, const auto* bias) { x[i] += float(*bias) * factor; };
    if (terms_.wide_bias) by_index<const float>(terms_.bias, at, add);
    else by_index<const typename B::T>(terms_.bias, at, add);
  }

  __device__ void hide(Values& x, const Step& at) const {
    const int first = at.first + b_.column(), last_row = b_.end_row - 1, last_column = b_.end_column - 1;
    if (const PerScore& s = terms_.hidden; s.data) {
      each(s, start<const uint8_t>(s, b_.entry, at), {b_.real_row(0), b_.real_row(1)},
           [&](int i) { return min(first + column_of(i), last_column); },
           [&](int i, const uint8_t* hidden) { x[i] = *hidden ? -INFINITY : x[i]; });
    }
    const int lead = at.first - b_.first_row;
    const bool whole = b_.first_row + kSide <= b_.end_row && at.first + kSide <= b_.end_column;
    if (whole && b_.low <= lead - (kSide - 1) && lead + (kSide - 1) <= b_.high) return;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int row = b_.row(row_of(i));
      const int from = row + b_.low - first, to = (row > last_row ? -1 : min(row + b_.high, last_column)) - first;
      if (column_of(i) < from || column_of(i) > to) x[i] = -INFINITY;
    }
  }

  const B& b_;
  const Terms& terms_;
  const int entry_;
};

}  // namespace distfp8::scored
