// What the three passes of byte attention share: their shared memory, and the thread that takes work and feeds it.
#pragma once

#include "attention/extent.cuh"
#include "common/tma.cuh"

namespace distfp8::attention {

constexpr int kColumns = 128, kPlaneBytes = kColumns * 128;
constexpr int kOnes = 8;  // channels that the forward adds to V, whose product is the weights' total
constexpr int kScratchHeader = 128, kScratchFloats = 2 * 128 * 128;  // for each block

// A warpgroup takes 64 rows. Three hide each other's latencies better than two, but have fewer registers.
template <Pass P>
struct Shape {
  static constexpr int kGroups = P == Pass::forward ? 3 : 2;
  static constexpr int kRows = 64 * kGroups, kMathWarps = 4 * kGroups, kMathThreads = 32 * kMathWarps;
  static constexpr int kThreads = kMathThreads + 128, kMathRegisters = kGroups == 3 ? 160 : 240;
  static constexpr int kLoaderRegisters = kGroups == 3 ? 32 : 24;
};

struct Problem {
  CUtensorMap own[2], early[2], late[2];
  Heads results[2];
  bool adds;
  int heads, group;  // of the queries, and how many share a key head
  int tiles, items;
  Extent extent;
  Dropout dropout;
  const HeadScales* scales;
  const uint8_t* marks;  // whether any of 128 columns has a step of its own
  int marked_heads, marked_tiles;
  float* statistics;
  int64_t statistics_length;
  uint8_t* scratch;  // starts with the count of items taken
};

// One tile of rows of one head.
struct Work {
  int steps;  // -1 when no work is left
  int entry, head, first_row, end_row;
  int first_column, end_column, low, high;
};

// A warp leaves the plain path where a step's `flags` meet those that it heeds. The low bits are one for each warp that
// must hide some columns. Every warp heeds `kMarkedColumns`, and every step has `kMarkedRows`.
constexpr uint32_t kWarpFlags = 0xffff, kMarkedColumns = 1u << 30, kMarkedRows = 1u << 31;

// One tile of columns.
struct alignas(16) Step {
  int first_column;
  uint32_t flags;
  uint32_t slope;  // the `fixed_score` factor, for FP32's bits
  float weight_gradient, fixed_score, scores_per_bit;
  int widest_gap;  // between scores whose weights both fit E4M3
  uint32_t random_key;
  float score;
};

template <Pass P>
struct Shared {
  static constexpr int kRows = Shape<P>::kRows;
  static constexpr bool kKeys = P == Pass::keys;
  static constexpr int kPlanes = P == Pass::forward ? 1 : 2, kLatePlanes = kKeys ? 2 : 1;
  static constexpr int kOwnStages = kKeys ? 1 : 2, kEarlyStages = P == Pass::forward ? 4 : 3,
                       kLateStages = kKeys ? 2 : kEarlyStages;
  static constexpr int kLateBytes = kPlaneBytes + (P == Pass::forward ? kOnes * kColumns : 0);

  uint8_t own[kOwnStages][kPlanes][kRows * 128];
  uint8_t early[kEarlyStages][kPlanes][kPlaneBytes];
  uint8_t late[kLateStages][kLatePlanes][kLateBytes];
  float summaries[kEarlyStages][kSummaries][kColumns];  // where the columns are queries
  Step steps[kEarlyStages];
  Barriers<kOwnStages> own_barriers;
  Barriers<kEarlyStages> early_barriers;
  Barriers<kLateStages> late_barriers;
  Work work[kOwnStages];
};

// Items go by tile, the longest under a causal mask first, then by head. False for a number that no tile has.
template <Pass P>
__device__ bool decode(const Problem& p, int item, Work& work) {
  constexpr int kRows = Shape<P>::kRows;
  const int heads = P == Pass::keys ? p.heads / p.group : p.heads, each = p.items / p.tiles;
  int tile = P == Pass::keys ? item / each : p.tiles - 1 - item / each;
  work.entry = item % each / heads, work.head = item % heads;
  const auto [rows, columns, low, high] = p.extent.document_of<kRows>(tile);
  work.low = low, work.high = high;
  // The forward's tiles divide no usual length. Its short one comes first, where a causal mask leaves the least work.
  const int spare = P == Pass::forward ? (kRows - (rows.y - rows.x) % kRows) % kRows : 0;
  work.first_row = max(rows.x + tile * kRows - spare, rows.x);
  work.end_row = min(rows.x + (tile + 1) * kRows - spare, rows.y);
  work.first_column = max(columns.x, work.first_row + work.low),
  work.end_column = min(columns.y, work.end_row + work.high);
  const int tiles =
      work.first_column < work.end_column ? ceil_div(work.end_column - (work.first_column & ~15), kColumns) : 0;
  work.steps = P == Pass::keys ? tiles * p.group : tiles;
  return tile >= 0 && work.first_row < work.end_row;
}

template <Pass P, int D>
class Loader {
 public:
  using Memory = Shared<P>;

  __device__ Loader(const Problem& problem, Memory& shared) : p_(problem), shared_(shared) {}

  __device__ void run() {
    for (Cursor<Memory::kOwnStages> at;; at.advance()) {
      const uint32_t full = shared_.own_barriers.claim(at);
      Work& work = shared_.work[at.stage()];
      int item;
      do item = atomicAdd(reinterpret_cast<int*>(p_.scratch), 1);
      while (item < p_.items && !decode<P>(p_, item, work));
      if (item >= p_.items) work.steps = -1;
      // The arrival also releases `work`.
      mbarrier::arrive_expecting(full, work.steps > 0 ? sizeof(shared_.own[0]) : 0);
      if (work.steps < 0) return;
      if (work.steps == 0) continue;
#pragma unroll
      for (int i = 0; i < Memory::kPlanes; ++i) {
        tma::load(shared_address(shared_.own[at.stage()][i]), p_.own[i], 0, work.first_row, work.head, work.entry,
                  full);
      }
      for (int step = 0; step < work.steps; ++step) load_step(work, step);
    }
  }

 private:
  // Columns start at a multiple of 16, the unit of the transposed planes. Keys meet the last queries first, so
  // that under a causal mask all blocks start together and share what they read in L2.
  __device__ void load_step(const Work& work, int step) {
    const int tile = Memory::kKeys ? (work.steps - 1 - step) / p_.group : step;
    const int column = (work.first_column & ~15) + tile * kColumns;
    const int query_head = Memory::kKeys ? work.head * p_.group + step % p_.group : work.head;
    const int head = Memory::kKeys ? query_head : work.head / p_.group, flat_head = work.entry * p_.heads + query_head;
    const HeadScales& scales = p_.scales[query_head];
    const uint8_t* marks = p_.marks + (work.entry * p_.marked_heads + head) * p_.marked_tiles;
    const int last = column + kColumns - 1;
    const bool marked = marks[column / kColumns] | marks[min(last / kColumns, p_.marked_tiles - 1)];
    const float scores_per_bit = __fdividef(1, scales.fixed_score);
    const uint32_t flags = (masked_warps(work, column) & kWarpFlags) | marked * kMarkedColumns | kMarkedRows;
    const Step described = {
        column, flags, uint32_t(scales.fixed_score * kSlopeOfABit), scales.weight_gradient, scales.fixed_score,
        scores_per_bit, int(kForwardBits * scores_per_bit), random_key(p_.dropout, flat_head), scales.score};

    uint32_t full = shared_.early_barriers.claim(early_);
    shared_.steps[early_.stage()] = described;
    mbarrier::arrive_expecting(full, sizeof(shared_.early[0]) + (Memory::kKeys ? sizeof(shared_.summaries[0]) : 0));
#pragma unroll
    for (int i = 0; i < Memory::kPlanes; ++i) {
      tma::load(shared_address(shared_.early[early_.stage()][i]), p_.early[i], 0, column, head, work.entry, full);
    }
    if constexpr (Memory::kKeys) {
#pragma unroll
      for (int i = 0; i < kSummaries; ++i) {
        const float* summaries = p_.statistics + (kSummaries * flat_head + i) * p_.statistics_length + column;
        tma::load(shared_address(shared_.summaries[early_.stage()][i]), summaries, kColumns * sizeof(float), full);
      }
    }
    early_.advance();

    full = shared_.late_barriers.claim(late_);
    mbarrier::arrive_expecting(full, Memory::kLatePlanes * D * kColumns);
#pragma unroll
    for (int i = 0; i < Memory::kLatePlanes; ++i) {
      tma::load(shared_address(shared_.late[late_.stage()][i]), p_.late[i], column, 0, head, work.entry, full);
    }
    late_.advance();
  }

  // All but the warps whose 16 rows each see all of these columns.
  __device__ static uint32_t masked_warps(const Work& work, int column) {
    if (column < work.first_column || column + kColumns > work.end_column) return ~0u;
    const int first = (column + kColumns - 1 - work.high - work.first_row + 15) >> 4;
    const int end = (column - work.low - work.first_row + 1) >> 4;
    return ~(~0u << min(max(first, 0), 16)) | ~0u << min(max(end, 0), 16);
  }

  const Problem& p_;
  Memory& shared_;
  Cursor<Memory::kEarlyStages> early_;
  Cursor<Memory::kLateStages> late_;
};

}  // namespace distfp8::attention
