// A block is one warpgroup with 64 rows of one head. It walks over the columns that they see, 64 at a time.
// Heads lie in shared memory as slabs of 64 tokens by 64 channels, which wgmma reads in either direction.
#pragma once

#include "attention/extent.cuh"
#include "common/ptx.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "scored/api.h"

namespace distfp8::scored {

using attention::column_of, attention::Extent, attention::row_of;

constexpr int kSide = 64, kThreads = 128, kValues = kSide * kSide / kThreads, kSlabBytes = kSide * 128;
constexpr int kSection = 8;  // of the heads whose tiles take turns, and so share the L2 cache
enum Place { kDocument, kPosition, kIndex };

// Of a query in the backward.
struct alignas(8) Statistics {
  float lse, expected;  // in base 2, and its output times its gradient
};

struct Problem {
  Heads own[3], other[2], results[2];
  Extent extent;
  int tiles, heads, group;  // the query heads, and how many share a key head
  Dropout dropout;
  Terms terms;
  float* lse;
  Statistics* statistics;
};

// What the scores need to know of a token. A token past the end gets the last one's, so its addresses are valid.
struct alignas(16) Note {
  int position, index;
  Statistics statistics;
};

// One tile of columns.
struct Step {
  int first, head, number;  // the head is the queries'
};

template <class Element, Pass P, int Slabs>
struct Block {
  using T = Element;
  static constexpr Pass kPass = P;
  static constexpr bool kKeys = P == Pass::keys;
  // A backward has registers for two slabs of its results, so several blocks share wider heads.
  static constexpr int kHeld = P == Pass::forward || Slabs < 2 ? Slabs : 2, kParts = Slabs / kHeld;

  using Plane = uint8_t[Slabs][kSlabBytes];
  struct Shared {
    Plane own[P == Pass::forward ? 1 : 2], other[2][2];
    Note notes[4][kSide];  // which come a step before their planes
  };

  const Problem& p;
  Shared& shared;
  int part, entry, head, first_row, end_row, first_column, end_column, low, high, steps;

  // Under a causal mask, a section's longest tiles start first. Entries are neighbours, since they may share a bias.
  __device__ Block(const Problem& problem, Shared& memory) : p(problem), shared(memory) {
    const int item = blockIdx.x / kParts, batch = p.own[0].batch, turn = item % (kSection * p.tiles);
    const int before = (item - turn) / p.tiles, width = min(kSection, batch * int(p.own[0].heads) - before);
    const int sequence = before + turn % width;
    int tile = kKeys ? turn / width : p.tiles - 1 - turn / width;
    part = blockIdx.x % kParts, entry = sequence % batch, head = sequence / batch;
    const attention::Document in = p.extent.document_of<kSide>(tile);
    low = in.low, high = in.high;
    first_row = in.rows.x + tile * kSide, end_row = min(first_row + kSide, in.rows.y);
    first_column = max(in.columns.x, first_row + low), end_column = min(in.columns.y, end_row + high);
    steps = first_row < end_row && first_column < end_column ? int(ceil_div(end_column - first_column, kSide)) : 0;
    if (kKeys) steps *= p.group;
  }

  __device__ int row(int which) const { return first_row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * which; }
  __device__ static int column() { return threadIdx.x % 4 * 2; }

  __device__ int64_t statistic(int query_head, int query) const {
    return (int64_t(entry) * p.heads + query_head) * (kKeys ? p.extent.columns : p.extent.rows) + query;
  }

  // Its lower word. Only a bias and slopes need places, and come with them.
  __device__ bool has_places() const { return p.terms.bias.data || p.terms.slopes.data; }
  __device__ const int* place(bool of_query, Place what, int token) const {
    const Places& places = of_query ? p.terms.queries : p.terms.keys;
    return in_global<const int>(places.data) + 2 * (what * places.stride + token);
  }

  __device__ int real_row(int which) const { return min(row(which), end_row - 1); }
  __device__ Note row_note(int which) const {
    if (!has_places()) return {};
    return {*place(!kKeys, kPosition, real_row(which)), *place(!kKeys, kIndex, real_row(which))};
  }

  __device__ Note* notes(const Step& at) const { return shared.notes[at.number & 3]; }
  __device__ const Note& column_note(const Step& at, int i) const { return notes(at)[column() + column_of(i)]; }

  // For each tile, `start` begins products of the planes. `finish` follows when they are ready, and waits for its own.
  template <class Start, class Ahead, class Finish>
  __device__ void walk(Start start, Ahead ahead, Finish finish) const {
#pragma unroll
    for (int i = 0; i < sizeof(shared.own) / sizeof(Plane); ++i) {
      copy(shared.own[i], p.own[i], head, first_row, end_row);
    }
    load_notes(0), load(0);
    for (int number = 0; number < steps; ++number) {
      await_copies<0>();
      tma::fence_shared();  // orders this thread's copies before the tensor cores' reads
      __syncthreads();      // this stage is whole, and all have finished with the other
      wgmma::begin(), start(step(number)), wgmma::commit();
      if (number + 1 < steps) load(number + 1), ahead(step(number + 1));
      wgmma::wait<0>();
      finish(step(number));
    }
  }

  // values = own[plane] @ other[plane].T
  __device__ void start_scores(float (&values)[kValues], const Step& at, int plane) const {
    const uint32_t a = descriptor(shared.own[plane]), b = descriptor(shared.other[at.number & 1][plane]);
#pragma unroll
    for (int k = 0; k < 4 * Slabs; ++k) {
      const int along = (k / 4 * kSlabBytes + k % 4 * 32) / 16;
      wgmma::multiply_16_bits<T>(values, a + along, b + along, k > 0);
    }
  }

  using Sums = float[kHeld][kValues];

  // sums[i] += values[i] @ other[first_plane + i]
  template <int Count>
  __device__ void accumulate(Sums* sums, const float (*values)[kValues], const Step& at, int first_plane) const {
    uint32_t operand[Count * kValues / 2];
#pragma unroll
    for (int i = 0; i < Count * kValues; i += 2) {
      operand[i / 2] = pack_pair<T>(values[i / kValues][i % kValues], values[i / kValues][i % kValues + 1]);
    }
    const auto pin = [&] { wgmma::pin<Count * kValues / 2>(operand), wgmma::pin<Count * kHeld * kValues>(**sums); };
    const uint32_t b = descriptor(shared.other[at.number & 1][first_plane][part * kHeld]);
    pin(), wgmma::begin();
#pragma unroll
    for (int n = 0; n < Count * 4 * kHeld; ++n) {
      const int i = n / (4 * kHeld), k = n / kHeld % 4, slab = n % kHeld;
      const int along = (i * sizeof(Plane) + slab * kSlabBytes + k * 16 * 128) / 16;
      wgmma::multiply_16_bits<T>(sums[i][slab], operand + i * kValues / 2 + 4 * k, b + along, true);
    }
    wgmma::commit(), wgmma::wait<0>(), pin();
  }

  __device__ void store(const Heads& result, const Sums& sums, int which, float factor) const {
    if (row(which) >= end_row) return;
    const int first = part * kHeld * kSide + column();
    T* out = in_global<T>(result.data) + offset(result, entry, row(which), head) + first;
#pragma unroll
    for (int j = 0; j < 8 * kHeld; ++j) {
      const float* pair = sums[j / 8] + j % 8 * 4 + 2 * which;
      if (first + 8 * j >= result.channels) break;
      *reinterpret_cast<uint32_t*>(out + 8 * j) = pack_pair<T>(pair[0] * factor, pair[1] * factor);
    }
  }

 private:
  __device__ static uint32_t descriptor(const void* start) { return wgmma::descriptor(shared_address(start)); }

  __device__ Step step(int number) const {
    if (!kKeys) return {first_column + number * kSide, head, number};
    return {first_column + number / p.group * kSide, head * p.group + number % p.group, number};
  }

  // Under the 128-byte swizzle, with zeros past the last token and the last channel.
  __device__ void copy(Plane& plane, const Heads& x, int of_head, int first, int end) const {
    const int token = threadIdx.x / 8, pack = threadIdx.x % 8;
    const T* from = in_global<const T>(x.data) + offset(x, entry, first + token, of_head) + pack * kPack;
    uint8_t* to = plane[0] + token * 128 + (pack ^ token % 8) * 16;
#pragma unroll
    for (int n = 0; n < 4 * Slabs; ++n) {
      const int down = n / Slabs * 16, slab = n % Slabs;
      const bool real = first + token + down < end && slab * kSide + pack * kPack < int(x.channels);
      start_copy_or_clear(to + slab * kSlabBytes + down * 128, from + down * x.token_stride + slab * kSide, real);
    }
  }

  __device__ void load_notes(int number) const {
    const Step at = step(number);
    const int token = min(at.first + int(threadIdx.x % kSide), end_column - 1);
    const bool first = threadIdx.x < kSide;
    Note& note = notes(at)[threadIdx.x % kSide];
    if (has_places()) {
      start_copy<4, true>(first ? &note.position : &note.index, place(kKeys, first ? kPosition : kIndex, token));
    }
    if (kKeys && first) start_copy<8, true>(&note.statistics, p.statistics + statistic(at.head, token));
  }

  __device__ void load(int number) const {
    const Step at = step(number);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      copy(shared.other[number & 1][i], p.other[i], kKeys ? at.head : head / p.group, at.first, end_column);
    }
    if (number + 1 < steps) load_notes(number + 1);
    close_copies();
  }
};

}  // namespace distfp8::scored
