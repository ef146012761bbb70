// What the passes of byte attention share: their tiles, their work and their shared memory.
#pragma once

#include "attention/extent.cuh"
#include "common/tma.cuh"

namespace distfp8::attention {

constexpr int kSlab = 128;  // channels: the own and the early planes lie in slabs of so many
constexpr int kMarkedTokens = 128;
constexpr int kCluster = 2;  // blocks, which walk over the same columns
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
  bool pairs_heads;  // the blocks of a cluster take the same rows of two heads, and not adjacent rows of one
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

// One tile of rows of one head. It may be empty, where the other block's is not.
struct Work {
  int steps;  // -1 when no work is left
  int entry, sequence, head, first_row, end_row;
  int first_column, end_column, low, high;
  int first_step, column_head;  // its first column, and its head on that side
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
  Barriers<2> item_barriers, work_barriers;
  int items[2];
  Work work[2];

  __device__ void init() {
    own_barriers.init(S::kMathWarps), late_barriers.init(kCluster * S::kMathWarps);
    early_barriers.init(kCluster * S::kMathWarps, 2);  // the planes' loader and the steps'
    item_barriers.init(kCluster), work_barriers.init(S::kMathWarps + 2);
  }

  // Calls `body` with the steps of each `Work`, which lasts until that returns. All of a warp calls this.
  template <class Body>
  __device__ void for_each_work(Cursor<2>& at, Body body) {
    for (;; at.advance()) {
      work_barriers.await(at);
      const int steps = warp_uniform(work[at.stage()].steps);
      if (steps < 0) return;
      body(steps);
      work_barriers.free(at);
    }
  }
};

}  // namespace distfp8::attention
