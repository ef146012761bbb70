// What the passes of byte attention share: their shared memory, and the thread that takes work and feeds it.
#pragma once

#include "attention/extent.cuh"
#include "common/tma.cuh"

namespace distfp8::attention {

constexpr int kSlab = 128;  // channels: the own and the early planes lie in slabs of so many
constexpr int kMarkedTokens = 128;
constexpr int kOnes = 8;  // channels that the forward adds to V, whose product is the weights' total
constexpr int kScratchHeader = 128, kScratchFloats = 2 * 128 * 128;  // for each block

// What a kernel makes. Wide heads leave no registers for two results, so dk and dv each have a kernel.
enum Result { kOutput = 0, kDq = 1, kDk = 2, kDv = 4, kDkAndDv = kDk | kDv };

template <Result Makes, int KeyChannels, int ValueChannels, bool Drops>
struct Shape {
  static constexpr bool kForward = Makes == kOutput, kKeys = Makes >= kDk, kDrops = Drops, kWide = KeyChannels > kSlab;
  static constexpr Pass kPass = kForward ? Pass::forward : kKeys ? Pass::keys : Pass::queries;
  // A warpgroup takes 64 rows. Three hide each other's latencies better than two, but have fewer registers.
  static constexpr int kGroups = kForward && ValueChannels <= kSlab ? 3 : 2;
  static constexpr int kRows = 64 * kGroups, kMathWarps = 4 * kGroups, kMathThreads = 32 * kMathWarps;
  static constexpr int kThreads = kMathThreads + 128, kMathRegisters = kGroups == 3 ? 160 : 240;
  static constexpr int kLoaderRegisters = kGroups == 3 ? 32 : 24;
  static constexpr int kColumns = kWide && !kForward ? 64 : 128;

  // The own and the early planes: Q and K, and for the scores' gradients also V and the output's gradient.
  static constexpr int kPlanes = Makes & (kDq | kDk) ? 2 : 1, kKeySlabs = ceil_div(KeyChannels, kSlab);
  static constexpr int kSlabs = kKeySlabs + (kPlanes - 1) * ceil_div(ValueChannels, kSlab);
  static constexpr int kKeyChannels = KeyChannels, kValueChannels = ValueChannels;
  // Each result has a late plane of its width. A pass's are numbered as in `AttentionPass`.
  static constexpr int kResults = Makes == kDkAndDv ? 2 : 1, kFirstResult = Makes == kDv;
  static constexpr int kChannels = kPlanes == 2 ? KeyChannels : ValueChannels;

  // As many as fit.
  static constexpr int kOwnStages = kResults == 2 || kSlabs == 4 ? 1 : 2;
  static constexpr int kEarlyStages = !kForward ? 3 : !kWide ? 4 : kGroups == 3 ? 2 : 3;
  static constexpr int kLateStages = kResults == 2 || (kForward && kGroups == 2) ? 2 : kForward && !kWide ? 4 : 3;
};

struct Problem {
  CUtensorMap own[2], early[2], late[2];
  Heads results[2];
  bool adds;
  int heads, group;  // of the queries, and how many share a key head
  Turns turns;
  Extent extent;
  Dropout dropout;
  Table scales;
  const uint8_t* marks;  // whether any of 128 columns has a step of its own
  int marked_heads, marked_tiles;
  float* statistics;
  int64_t statistics_length;
  uint8_t* scratch;  // starts with each kernel's count of the items taken
};

// One tile of rows of one head.
struct Work {
  int steps;  // -1 when no work is left
  int entry, sequence, head, first_row, end_row;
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

template <class S>
struct Shared {
  uint8_t own[S::kOwnStages][S::kSlabs][S::kRows * kSlab];
  uint8_t early[S::kEarlyStages][S::kSlabs][S::kColumns * kSlab];
  uint8_t late[S::kLateStages][S::kResults][(S::kChannels + S::kForward * kOnes) * S::kColumns];
  float summaries[S::kKeys ? S::kEarlyStages : 1][kSummaries][S::kKeys ? S::kColumns : 4];  // where those are queries
  Step steps[S::kEarlyStages];
  Barriers<S::kOwnStages> own_barriers;
  Barriers<S::kEarlyStages> early_barriers;
  Barriers<S::kLateStages> late_barriers;
  Work work[S::kOwnStages];
};

// False for a number that no tile has.
template <class S>
__device__ bool decode(const Problem& p, int item, Work& work) {
  constexpr int kRows = S::kRows;
  const unsigned heads = S::kKeys ? p.heads / p.group : p.heads;
  auto [flat_head, tile] = p.turns.at(item, S::kKeys);
  work.entry = flat_head / heads, work.head = flat_head % heads;
  const auto [rows, columns, low, high, document] = p.extent.document_of(kRows, tile);
  work.low = low, work.high = high, work.sequence = p.extent.sequence(work.entry, document);
  // The forward's tiles divide no usual length. Its short one comes first, where a causal mask leaves the least work.
  const int spare = S::kForward ? (kRows - (rows.y - rows.x) % kRows) % kRows : 0;
  work.first_row = max(rows.x + tile * kRows - spare, rows.x);
  work.end_row = min(rows.x + (tile + 1) * kRows - spare, rows.y);
  work.first_column = max(columns.x, work.first_row + work.low),
  work.end_column = min(columns.y, work.end_row + work.high);
  const int tiles =
      work.first_column < work.end_column ? ceil_div(work.end_column - (work.first_column & ~15), S::kColumns) : 0;
  work.steps = S::kKeys ? tiles * p.group : tiles;
  return tile >= 0 && work.first_row < work.end_row;
}

template <class S>
class Loader {
 public:
  __device__ Loader(const Problem& problem, Shared<S>& shared) : p_(problem), shared_(shared) {}

  __device__ void run() {
    for (Cursor<S::kOwnStages> at;; at.advance()) {
      const uint32_t full = shared_.own_barriers.claim(at);
      Work& work = shared_.work[at.stage()];
      int item;
      do item = atomicAdd(reinterpret_cast<int*>(p_.scratch) + S::kFirstResult, 1);
      while (item < p_.turns.items && !decode<S>(p_, item, work));
      if (item >= p_.turns.items) work.steps = -1;
      // The arrival also releases `work`.
      mbarrier::arrive_expecting(full, work.steps > 0 ? sizeof(shared_.own[0]) : 0);
      if (work.steps < 0) return;
      if (work.steps == 0) continue;
      load_slabs(shared_.own[at.stage()], p_.own, work.first_row, work.head, work.entry, full);
      for (int step = 0; step < work.steps; ++step) load_step(work, step);
    }
  }

 private:
  static constexpr int kColumns = S::kColumns;

  template <int Bytes>
  __device__ static void load_slabs(uint8_t (&slabs)[S::kSlabs][Bytes], const CUtensorMap* planes, int token, int head,
                                    int entry, uint32_t full) {
#pragma unroll
    for (int i = 0; i < S::kSlabs; ++i) {
      const int plane = i >= S::kKeySlabs;
      tma::load(shared_address(slabs[i]), planes[plane], (i - plane * S::kKeySlabs) * kSlab, token, head, entry, full);
    }
  }

  // Columns start at a multiple of 16, the unit of the transposed planes. Keys meet the last queries first, so
  // that under a causal mask all blocks start together and share what they read in L2.
  __device__ void load_step(const Work& work, int step) {
    const int tile = S::kKeys ? (work.steps - 1 - step) / p_.group : step;
    const int column = (work.first_column & ~15) + tile * kColumns;
    const int query_head = S::kKeys ? work.head * p_.group + step % p_.group : work.head;
    const int head = S::kKeys ? query_head : work.head / p_.group, flat_head = work.entry * p_.heads + query_head;
    const HeadScales& scales = HeadScales::of(p_.scales, work.sequence, query_head);
    const uint8_t* marks = p_.marks + (work.entry * p_.marked_heads + head) * p_.marked_tiles;
    const int last = column + kColumns - 1;
    const bool marked = marks[column / kMarkedTokens] | marks[min(last / kMarkedTokens, p_.marked_tiles - 1)];
    const float scores_per_bit = __fdividef(1, scales.fixed_score);
    const uint32_t flags = (masked_warps(work, column) & kWarpFlags) | marked * kMarkedColumns | kMarkedRows;
    const Step described = {
        column, flags, uint32_t(scales.fixed_score * kSlopeOfABit), scales.weight_gradient, scales.fixed_score,
        scores_per_bit, int(kForwardBits * scores_per_bit), random_key(p_.dropout, flat_head), scales.score};

    uint32_t full = shared_.early_barriers.claim(early_);
    shared_.steps[early_.stage()] = described;
    mbarrier::arrive_expecting(full, sizeof(shared_.early[0]) + (S::kKeys ? sizeof(shared_.summaries[0]) : 0));
    load_slabs(shared_.early[early_.stage()], p_.early, column, head, work.entry, full);
    if constexpr (S::kKeys) {
#pragma unroll
      for (int i = 0; i < kSummaries; ++i) {
        const float* summaries = p_.statistics + (kSummaries * flat_head + i) * p_.statistics_length + column;
        tma::load(shared_address(shared_.summaries[early_.stage()][i]), summaries, kColumns * sizeof(float), full);
      }
    }
    early_.advance();

    full = shared_.late_barriers.claim(late_);
    mbarrier::arrive_expecting(full, S::kResults * S::kChannels * kColumns);
#pragma unroll
    for (int i = 0; i < S::kResults; ++i) {
      const CUtensorMap& plane = p_.late[S::kFirstResult + i];
      tma::load(shared_address(shared_.late[late_.stage()][i]), plane, column, 0, head, work.entry, full);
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
  Shared<S>& shared_;
  Cursor<S::kEarlyStages> early_;
  Cursor<S::kLateStages> late_;
};

}  // namespace distfp8::attention
