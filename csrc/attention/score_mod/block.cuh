// A block has rows of one head, 64 for each warpgroup. It walks over the columns that they see, 64 at a time.
// Heads lie in shared memory as slabs of 64 tokens by 64 channels, which wgmma reads in either direction.
#pragma once

#include "common/lanes.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "attention/score_mod/patch.cuh"

namespace distfp8::with_score_mod {

using attention::column_of, attention::Extent, attention::row_of;

constexpr int kSlabBytes = kSide * 128;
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
  ScoreMod score_mod;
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
  static constexpr int kProducts = P == Pass::forward ? 1 : 2, kResults = kKeys ? 2 : 1;
  // A backward has registers for two slabs of its results, so several blocks share wider heads.
  static constexpr int kHeld = P == Pass::forward || Slabs < 2 ? Slabs : 2, kParts = Slabs / kHeld;
  // Two warpgroups share the other side's planes. The widest heads leave shared memory for one only.
  static constexpr int kGroups = Slabs > 2 ? 1 : 2, kRows = kGroups * kSide, kThreads = kGroups * 128;

  using Plane = uint8_t[Slabs][kSlabBytes];
  using Values = float[kProducts][kValues];
  using Sums = float[kResults][kHeld][kValues];

  struct Patches {
    union {
      Patch<T, kKeys> bias;
      Patch<float, kKeys> fp32;  // the bias, and later its gradient
    };
    Patch<uint8_t, kKeys> mask;
  };

  struct Shared {
    Plane own[kProducts][kGroups], other[2][2];
    Note own_notes[kRows], notes[4][kSide];  // the latter come a step before their planes
    Patches patches[kThreads / 32];
  };

  const Problem& p;
  Shared& shared;
  const int warp = warp_uniform(int(threadIdx.x / 32));
  int part, entry, head, first_row, end_row, first_column, end_column, low, high, steps;

  // Under a causal mask, a section's longest tiles start first. Entries are neighbours, since they may share a bias.
  __device__ Block(const Problem& problem, Shared& memory) : p(problem), shared(memory) {
    const int item = blockIdx.x / kParts, batch = p.own[0].batch, turn = item % (kSection * p.tiles);
    const int before = (item - turn) / p.tiles, width = min(kSection, batch * int(p.own[0].heads) - before);
    const int sequence = before + turn % width;
    int tile = kKeys ? turn / width : p.tiles - 1 - turn / width;
    part = blockIdx.x % kParts, entry = sequence % batch, head = sequence / batch;
    const attention::Document in = p.extent.document_of<kRows>(tile);
    low = in.low, high = in.high;
    first_row = in.rows.x + tile * kRows, end_row = min(first_row + kRows, in.rows.y);
    first_column = max(in.columns.x, first_row + low), end_column = min(in.columns.y, end_row + high);
    steps = first_row < end_row && first_column < end_column ? int(ceil_div(end_column - first_column, kSide)) : 0;
    if (kKeys) steps *= p.group;
  }

  __device__ int warp_row() const { return first_row + warp * kWarpRows; }
  __device__ int row(int which) const { return warp_row() + threadIdx.x % 32 / 4 + 8 * which; }
  __device__ static int column() { return threadIdx.x % 4 * 2; }

  __device__ int64_t statistic(int query_head, int query) const {
    return (int64_t(entry) * p.heads + query_head) * (kKeys ? p.extent.columns : p.extent.rows) + query;
  }

  // Its lower word. Only a bias and slopes need places, and come with them.
  __device__ bool has_places() const { return p.score_mod.bias.data || p.score_mod.slopes.data; }
  __device__ const int* place(bool of_query, Place what, int token) const {
    const Places& places = of_query ? p.score_mod.queries : p.score_mod.keys;
    return in_global<const int>(places.data) + 2 * (what * places.stride + token);
  }

  __device__ bool has_patches() const { return p.score_mod.bias.data | p.score_mod.mask.data; }
  __device__ Patches& patches() const { return shared.patches[warp]; }
  __device__ const Note* warp_notes() const { return shared.own_notes + warp * kWarpRows; }
  __device__ Note* notes(const Step& at) const { return shared.notes[at.number & 3]; }
  __device__ const Note& row_note(int i) const { return warp_notes()[threadIdx.x % 32 / 4 + 8 * row_of(i)]; }
  __device__ const Note& column_note(const Step& at, int i) const { return notes(at)[column() + column_of(i)]; }

  // For each tile, the values become own @ other.T, with the scores last. `weigh` changes them, and they then multiply
  // the other side's planes into the sums. `fetch` starts a tile's copies into the patches, which `weigh` may read.
  // Groups of copies alternate between planes and patches, and each is started while a product runs.
  template <class Fetch, class Weigh>
  __device__ void walk(Sums& sums, Values& values, Fetch fetch, Weigh weigh) const {
    Step at = {first_column, kKeys ? head * p.group : head, 0};
    const int other_head = kKeys ? at.head : head / p.group;
    const T* sources[] = {source(p.other[0], other_head, at.first), source(p.other[1], other_head, at.first)};
    load_own(), load_notes(at), load(at, sources), close_copies();
    await_copies<0>(), __syncthreads();
    fetch(at), close_copies();
    while (at.number < steps) {
      const Step next = after(at);
      await_copies<1>();
      tma::fence_shared();  // orders this thread's copies before the tensor cores' reads
      __syncthreads();      // this stage is whole, and all have finished with the other
      multiply(values, at, [&] {
        if (next.number < steps) load(next, sources);
        close_copies();
      });
      await_copies<1>(), __syncwarp();
      weigh(at);
      accumulate(sums, values, at, [&] {
        if (next.number < steps && has_patches()) fetch(next);
        close_copies();
      });
      at = next;
    }
  }

  __device__ void store(const Sums& sums, int result, int which, float factor) const {
    const int token = row(which), first = part * kHeld * kSide + column();
    if (token >= end_row) return;
    const Heads& to = p.results[result];
    T* out = in_global<T>(to.data) + offset(to, entry, token, head) + first;
#pragma unroll
    for (int j = 0; j < 8 * kHeld; ++j) {
      const float* pair = sums[result][j / 8] + j % 8 * 4 + 2 * which;
      if (first + 8 * j >= to.head_dim) break;
      *reinterpret_cast<uint32_t*>(out + 8 * j) = pack_pair<T>(pair[0] * factor, pair[1] * factor);
    }
  }

 private:
  __device__ static uint32_t descriptor(const void* start) { return wgmma::descriptor(shared_address(start)); }
  __device__ Plane* stage(int number) const { return shared.other[number & 1]; }

  // The keys' pass takes each tile of queries in every head of its group.
  __device__ bool stays(const Step& at) const { return kKeys && at.head + 1 < (head + 1) * p.group; }
  __device__ Step after(const Step& at) const {
    if (stays(at)) return {at.first, at.head + 1, at.number + 1};
    return {at.first + kSide, kKeys ? head * p.group : head, at.number + 1};
  }

  template <class Meanwhile>
  __device__ void multiply(Values& values, const Step& at, Meanwhile meanwhile) const {
    const uint32_t a = descriptor(shared.own[0][warp / 4]), b = descriptor(stage(at.number));
    wgmma::begin();
#pragma unroll
    for (int n = 0; n < kProducts * 4 * Slabs; ++n) {
      const int plane = n / (4 * Slabs), k = n % (4 * Slabs), along = k / 4 * kSlabBytes + k % 4 * 32;
      wgmma::multiply_16_bits<T>(values[kProducts - 1 - plane], a + (plane * kGroups * sizeof(Plane) + along) / 16,
                                 b + (plane * sizeof(Plane) + along) / 16, k > 0);
    }
    wgmma::commit(), meanwhile(), wgmma::wait<0>(), wgmma::pin<kProducts * kValues>(*values);
  }

  // The forward's one result takes v, which is the second plane.
  template <class Meanwhile>
  __device__ void accumulate(Sums& sums, const Values& values, const Step& at, Meanwhile meanwhile) const {
    constexpr int kWords = kResults * kValues / 2;
    uint32_t operand[kWords];
#pragma unroll
    for (int i = 0; i < 2 * kWords; i += 2) {
      operand[i / 2] = pack_pair<T>(values[i / kValues][i % kValues], values[i / kValues][i % kValues + 1]);
    }
    const auto pin = [&] { wgmma::pin<kWords>(operand), wgmma::pin<kResults * kHeld * kValues>(**sums); };
    const uint32_t b = descriptor(stage(at.number)[P == Pass::forward][part * kHeld]);
    pin(), wgmma::begin();
#pragma unroll
    for (int n = 0; n < kResults * 4 * kHeld; ++n) {
      const int i = n / (4 * kHeld), k = n / kHeld % 4, slab = n % kHeld;
      const int along = (i * sizeof(Plane) + slab * kSlabBytes + k * 16 * 128) / 16;
      wgmma::multiply_16_bits<T>(sums[i][slab], operand + i * kValues / 2 + 4 * k, b + along, true);
    }
    wgmma::commit(), meanwhile(), wgmma::wait<0>(), pin();
  }

  // This thread's first pack of a plane.
  __device__ const T* source(const Heads& x, int of_head, int first) const {
    return in_global<const T>(x.data) + offset(x, entry, first + threadIdx.x / 8, of_head) + threadIdx.x % 8 * kPack;
  }

  // Under the 128-byte swizzle, with zeros past the last token and the last channel.
  __device__ void copy(Plane& plane, const Heads& x, const T* from, int tokens) const {
    const int token = threadIdx.x / 8, pack = threadIdx.x % 8;
    uint8_t* to = plane[0] + token * 128 + (pack ^ token % 8) * 16;
#pragma unroll
    for (int n = 0; n < kSlabBytes / 16 / kThreads * Slabs; ++n) {
      const int down = n / Slabs * (kThreads / 8), slab = n % Slabs;
      const bool real = token + down < tokens && slab * kSide + pack * kPack < int(x.head_dim);
      start_copy_or_clear(to + slab * kSlabBytes + down * 128, from + down * x.token_stride + slab * kSide, real);
    }
  }

  // Two threads for each token.
  template <int Tokens>
  __device__ void copy_places(Note* to, bool of_queries, int first, int end) const {
    if (!has_places() || threadIdx.x >= 2 * Tokens) return;
    const int token = threadIdx.x % Tokens;
    const bool early = threadIdx.x < Tokens;
    start_copy<4, true>(early ? &to[token].position : &to[token].index,
                        place(of_queries, early ? kPosition : kIndex, min(first + token, end - 1)));
  }

  __device__ void load_own() const {
#pragma unroll
    for (int n = 0; n < kProducts * kGroups; ++n) {
      const Heads& x = p.own[n / kGroups];
      const int first = first_row + n % kGroups * kSide;
      copy(shared.own[n / kGroups][n % kGroups], x, source(x, head, first), end_row - first);
    }
    copy_places<kRows>(shared.own_notes, !kKeys, first_row, end_row);
  }

  __device__ void load_notes(const Step& at) const {
    copy_places<kSide>(notes(at), kKeys, at.first, end_column);
    if (const int token = kThreads - 1 - threadIdx.x; kKeys && token < kSide) {
      const int query = min(at.first + token, end_column - 1);
      start_copy<8, true>(&notes(at)[token].statistics, p.statistics + statistic(at.head, query));
    }
  }

  // Moves the sources on to the next step's.
  __device__ void load(const Step& at, const T* (&sources)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Heads& x = p.other[i];
      copy(stage(at.number)[i], x, sources[i], end_column - at.first);
      sources[i] += stays(at) ? x.head_stride : kSide * x.token_stride - (kKeys ? p.group - 1 : 0) * x.head_stride;
    }
    if (at.number + 1 < steps) load_notes(after(at));
  }
};

}  // namespace distfp8::with_score_mod
