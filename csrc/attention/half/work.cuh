// The tiles of 16-bit attention, their shared memory, and the thread that takes work and feeds it.
//
// A block keeps a tile of rows: of q in the forward, and of k and v in the backward. It walks over the columns that they
// see, each tile of which comes as two planes: of k and v, or of q and the output's gradient. A plane lies in slabs of
// 64 channels, which wgmma reads in either direction.
#pragma once

#include "attention/half/api.h"
#include "attention/loader.cuh"
#include "common/ptx.cuh"

namespace distfp8::sixteen {

using attention::Barriers, attention::column_of, attention::Document, attention::Extent, attention::row_of;

constexpr int kSlab = 64, kWarpRows = 16;

// What a kernel does besides multiplying the scores by a positive scale. Code that is only branched round costs a fifth of
// the speed, so the usual ones have a kernel each.
enum Feature { kPlain = 0, kCap = 1, kAlibi = 2, kDropout = 4, kOthers = 8, kAll = 15 };

template <class Element, bool Backward, int KeyChannels, int ValueChannels, Feature Features, int Variant = 0>
struct Shape {
  using T = Element;
  static constexpr bool kBackward = Backward, kGeneral = Features == kAll;
  static constexpr Feature kFeatures = Features;
  static constexpr int kVariant = Variant;
  static constexpr int kKeyChannels = KeyChannels, kValueChannels = ValueChannels;
  // The gradients of wide keys and values fill the registers of one warpgroup each, so both have the same rows.
  static constexpr bool kSharesRows = Backward && KeyChannels > 128;
  // Narrow heads leave the tensor cores waiting for the softmax, unless a third warpgroup has work for them.
  static constexpr int kGroups = !Backward && !kGeneral && KeyChannels == 64 ? 3 : 2;
  static constexpr int kRows = kSharesRows ? 64 : 64 * kGroups;
  static constexpr int kColumns = KeyChannels > (Backward ? 64 : 192) ? 64 : 128;
  static constexpr int kStages = !Backward && KeyChannels == 64 ? 4 : 2;
  static constexpr int kSecondStages = Backward && KeyChannels == 256 ? 1 : kStages;  // there is no room for more
  static constexpr int kMathWarps = 4 * kGroups, kThreads = 32 * kMathWarps + 128;
  static constexpr int kMathRegisters = kGroups == 3 ? 160 : 240, kLoaderRegisters = kGroups == 3 ? 32 : 24;
  static constexpr int kValues = kColumns / 2;  // a thread's scores in a step

  __device__ static bool has(Feature feature, bool wanted) { return kGeneral ? wanted : Features == feature; }
};

// Of a tile of queries in the backward. Within each 16 they lie so that a thread's four are adjacent.
template <int Queries>
struct alignas(16) Summary {
  float offsets[Queries];       // from a logit to a weight's, in base 2
  float expectations[Queries];  // minus the output times its gradient, times `Problem::gradient_scale`
};

template <int Queries>
struct QueryTile {
  Summary<Queries> summary;
  int turns[4];  // for each piece of its dq, how many tiles of keys are known to have landed
};

struct Problem {
  CUtensorMap own[2], planes[2], dq_boxes;
  Heads results[2], dq;
  Extent extent;
  int tokens[2];           // that the maps of rows and of columns hold
  int batch, heads, group;  // of the queries, and how many share a key head
  int own_heads;           // of the results
  int tiles, section, items;
  bool adds, repeatable;
  Dropout dropout;
  ScoreMod score_mod;
  // Scores are multiplied by the first if it is not 1. The second, which is positive, takes them to base-2 logits.
  float early_scale, unit;
  float dropout_gain, gradient_scale;
  float* lse;
  int64_t lse_stride;
  int* taken;  // of the items
  void* query_tiles;
  int tiles_of_queries;
};

// A tile of rows of one head of the results.
struct Work {
  int steps;  // -1 when no work is left
  int entry, head, first_row, end_row, end_column, low, high;
};

// A tile of columns.
struct alignas(16) Step {
  int column, head;  // the head is the queries'
  uint32_t masked;   // a bit for each 16 rows that must hide some of it
};

// Where a step's dq goes. These outlast their stages, since dq leaves up to four steps after its planes came.
struct alignas(16) Target {
  int row, head, entry, end;  // as `clipping_map` takes them. The head is -1 after the last step
  int tile, turn;             // its `QueryTile`, and how many earlier tiles of keys add to it
};
constexpr int kTargets = 8;

template <class S>
struct Stages {
  uint8_t own[S::kRows * 2 * (S::kKeyChannels + S::kBackward * S::kValueChannels)];
  uint8_t first[S::kStages][S::kColumns * 2 * S::kKeyChannels], second[S::kSecondStages][S::kColumns * 2 * S::kValueChannels];
};

template <class S>
struct Notes {
  Summary<S::kColumns> summaries[S::kBackward ? S::kStages : 1];
  Step steps[S::kStages];
  Target targets[S::kBackward ? kTargets : 1];
  Work work[2];
  Barriers<2> work_barriers;
  Barriers<1> own_barriers;
  Barriers<S::kStages> first_barriers;
  Barriers<S::kSecondStages> second_barriers;

  __device__ void init() {
    work_barriers.init(S::kMathWarps), own_barriers.init(S::kMathWarps);
    first_barriers.init(S::kMathWarps), second_barriers.init(S::kMathWarps);
  }
};

// A map whose tokens end wherever a copy says, so that a tile never reaches the next document or the padding. Its
// first row lies `tokens` before the tensor's, and a fifth coordinate, the end, moves that back within it.
inline CUtensorMap clipping_map(const Heads& x, int box_rows) {
  const Address start = x.data - x.tokens * x.token_stride * (x.type == Type::float32 ? 4 : 2);
  return tensor_map<5>(start, x.type, {x.head_dim, x.tokens, x.heads, x.batch, x.tokens + 1},
                       {x.token_stride, x.head_stride, x.batch_stride, x.token_stride}, box_rows);
}

template <class S>
class Loader {
 public:
  __device__ Loader(const Problem& problem, Stages<S>& stages, Notes<S>& notes)
      : p_(problem), stages_(stages), notes_(notes) {}

  __device__ void run() {
    int item = draw();
    for (Cursor<2> at;; at.advance()) {
      const uint32_t full = notes_.work_barriers.claim(at);
      Work& work = notes_.work[at.stage()];
      while (item < p_.items && !decode(item, work)) item = draw();
      if (item >= p_.items) work.steps = target().head = -1;
      mbarrier::arrive_expecting(full, 0);  // this releases `work`
      if (item >= p_.items) return;
      if (work.steps == 0) item = draw();
      for (int step = 0; step < work.steps; ++step) {
        if (step == work.steps - 1) item = draw();  // its answer comes while this waits for a stage
        load_step(work, step);
      }
    }
  }

 private:
  __device__ Target& target() const { return notes_.targets[S::kBackward ? steps_ % kTargets : 0]; }
  __device__ int draw() const { return atomicAdd(p_.taken, 1); }

  // Within a section, the tiles that are longest under a causal mask come first. Only the first section may be short.
  // Entries that share a bias are neighbours. False for a number that no tile has.
  __device__ bool decode(int item, Work& work) {
    const uint32_t each = p_.section * p_.tiles, from_end = p_.items - 1 - item, after = from_end / each * p_.section;
    const uint32_t width = min(p_.section, p_.batch * p_.own_heads - after), turn = from_end % each;
    const uint32_t sequence = after + turn % width;
    const bool by_head = S::kGeneral && p_.score_mod.bias.data;
    const uint32_t inner = by_head ? p_.batch : p_.own_heads, minor = sequence % inner, major = sequence / inner;
    work.entry = by_head ? minor : major, work.head = by_head ? major : minor;
    const int number = S::kBackward ? p_.tiles - 1 - turn / width : turn / width;
    int tile = number;
    const auto [rows, columns, low, high] = p_.extent.template document_of<S::kRows>(tile);
    work.low = low, work.high = high;
    work.first_row = rows.x + tile * S::kRows, work.end_row = min(work.first_row + S::kRows, rows.y);
    work.end_column = min(columns.y, work.end_row + high);
    const int first = max(columns.x, work.first_row + low);
    // Tiles of queries count from the start of their document, as their summaries do.
    first_column_ = S::kBackward ? first - (first - columns.x) % S::kColumns : first;
    first_tile_ = first_column_ / S::kColumns + (number - tile - rows.x / S::kRows), tiles_before_ = tile;
    end_of_document_ = columns.y;
    const int tiles = first < work.end_column ? (work.end_column - first_column_ + S::kColumns - 1) / S::kColumns : 0;
    work.steps = tiles * (p_.heads / p_.own_heads);
    return tile >= 0 && work.first_row < work.end_row;
  }

  template <int Channels, int Rows>
  __device__ void load(uint8_t* to, const CUtensorMap& map, int tokens, int first, int end, int head, int entry,
                       uint32_t full) const {
#pragma unroll
    for (int slab = 0; slab < Channels / kSlab; ++slab)
      tma::load(shared_address(to) + slab * Rows * 128, map, {slab * kSlab, tokens - end + first, head, entry, end}, full);
  }

  template <int Channels>
  __device__ void load_plane(uint8_t* to, int plane, const Work& work, const Step& step, uint32_t full) const {
    const int head = S::kBackward ? step.head : uint32_t(step.head) / p_.group;
    load<Channels, S::kColumns>(to, p_.planes[plane], p_.tokens[1], step.column, work.end_column, head, work.entry, full);
  }

  __device__ void load_own(const Work& work, int query_head) {
    const int head = S::kBackward ? uint32_t(query_head) / p_.group : query_head;
    const uint32_t full = notes_.own_barriers.claim(own_);
    mbarrier::arrive_expecting(full, sizeof(stages_.own));
    load<S::kKeyChannels, S::kRows>(stages_.own, p_.own[0], p_.tokens[0], work.first_row, work.end_row, head,
                                    work.entry, full);
    if constexpr (S::kBackward) {
      load<S::kValueChannels, S::kRows>(stages_.own + S::kRows * 2 * S::kKeyChannels, p_.own[1], p_.tokens[0],
                                        work.first_row, work.end_row, head, work.entry, full);
    }
    own_.advance();
  }

  // Keys meet the last queries first, so that under a causal mask blocks follow each other through L2.
  __device__ void load_step(const Work& work, int number) {
    const uint32_t heads = S::kBackward ? p_.heads / p_.own_heads : 1;
    const int tile = S::kBackward ? (work.steps - 1 - number) / heads : number;
    Step step = {first_column_ + tile * S::kColumns, int(work.head * heads + number % heads)};
    step.masked = masked_rows(work, step.column);
    const int stage = first_.stage();
    uint32_t full = notes_.first_barriers.claim(first_);
    notes_.steps[stage] = step;
    const int query_tile = (work.entry * p_.heads + step.head) * p_.tiles_of_queries + first_tile_ + tile;
    if constexpr (S::kBackward) {
      const int earlier = max(work.first_row + work.high - step.column + S::kRows - 1, 0) / S::kRows;
      target() = {p_.tokens[1] - end_of_document_ + step.column, step.head, work.entry, end_of_document_, query_tile,
                  min(earlier, tiles_before_)};
    }
    mbarrier::arrive_expecting(full, sizeof(stages_.first[0]) + S::kBackward * sizeof(notes_.summaries[0]));
    load_plane<S::kKeyChannels>(stages_.first[stage], 0, work, step, full);
    if constexpr (S::kBackward) {
      const auto* tiles = static_cast<const QueryTile<S::kColumns>*>(p_.query_tiles);
      tma::load(shared_address(notes_.summaries + stage), tiles + query_tile, sizeof(notes_.summaries[0]), full);
    }
    if (number == 0 && !S::kBackward) load_own(work, step.head);
    full = notes_.second_barriers.claim(second_);
    mbarrier::arrive_expecting(full, sizeof(stages_.second[0]));
    load_plane<S::kValueChannels>(stages_.second[second_.stage()], 1, work, step, full);
    if (number == 0 && S::kBackward) load_own(work, step.head);
    first_.advance(), second_.advance(), ++steps_;
  }

  // All but the groups of 16 rows that exist, and each see all of these columns.
  __device__ static uint32_t masked_rows(const Work& work, int column) {
    if (column + S::kColumns > work.end_column) return ~0u;
    const int first = (column + S::kColumns - 1 - work.high - work.first_row + 15) >> 4;
    const int end = (min(column - work.low + 1, work.end_row) - work.first_row) >> 4;
    return ~(~0u << min(max(first, 0), 16)) | ~0u << min(max(end, 0), 16);
  }

  const Problem& p_;
  Stages<S>& stages_;
  Notes<S>& notes_;
  Cursor<1> own_;
  Cursor<S::kStages> first_;
  Cursor<S::kSecondStages> second_;
  uint32_t steps_ = 0;
  int first_column_, first_tile_, tiles_before_, end_of_document_;
};

}  // namespace distfp8::sixteen
