// The tiles of 16-bit attention, their shared memory, and the thread that takes work and feeds it.
//
// A block keeps a tile of rows: of q, in the backward with the output's gradient, or of k and v. It walks over the
// columns that they see, each tile of which comes as two planes of the other side. A plane lies in slabs of 64
// channels, which wgmma reads in either direction.
#pragma once

#include "attention/extent.cuh"
#include "attention/half/api.h"
#include "common/ptx.cuh"
#include "common/tma.cuh"

namespace distfp8::half_attention {

using attention::column_of, attention::Extent, attention::row_of;

constexpr int kSlab = 64, kWarpRows = 16;

// What a kernel does besides multiplying the scores by a positive scale. Code that is only branched round costs a fifth
// of the speed, so the usual ones have a kernel each.
// `kBias` alone comes after the scale, and has the inputs' type.
enum Feature { kPlain = 0, kCap = 1, kAlibi = 2, kDropout = 4, kBias = 8, kOthers = 16, kAll = 31 };

// The gradients of wider keys and values fill the registers of one warpgroup each, so both have the same rows. With so
// few keys, adding up dq would outrun L2, and it has a pass of its own.
constexpr int kWidestForOnePass = 128;

template <class Element, Pass P, int KeyChannels, int ValueChannels, Feature Features>
struct Shape {
  using T = Element;
  static constexpr bool kBackward = P != Pass::forward, kKeys = P == Pass::keys, kGeneral = Features == kAll;
  static constexpr Feature kFeatures = Features;
  static constexpr bool kTakesBias = Features & kBias;
  static constexpr int kKeyChannels = KeyChannels, kValueChannels = ValueChannels;
  static constexpr bool kSharesRows = kKeys && KeyChannels > kWidestForOnePass, kAddsDq = kKeys && !kSharesRows;
  // Narrow heads leave the tensor cores waiting for the softmax, unless a third warpgroup has work for them.
  static constexpr int kGroups = !kBackward && !kTakesBias && KeyChannels == 64 ? 3 : 2;
  static constexpr int kRows = kSharesRows ? 64 : 64 * kGroups;
  static constexpr int kColumns = KeyChannels > (kBackward ? 64 : 192) ? 64 : 128;
  static constexpr int kStages = KeyChannels == (kBackward ? 192 : 64) ? 3 : 2;
  static constexpr int kSecondStages = P == Pass::queries && KeyChannels == 256 ? 1 : kStages;  // for want of room
  static constexpr int kMathWarps = 4 * kGroups, kThreads = 32 * kMathWarps + 128;
  static constexpr int kMathRegisters = kGroups == 3 ? 160 : 240, kLoaderRegisters = kGroups == 3 ? 32 : 24;
  static constexpr int kValues = kColumns / 2;  // a thread's scores in a step
  // It costs nothing to scale the scores' gradients. But FP16 would lose small ones, and a bias needs them as they are.
  static constexpr bool kScalesResults = kTakesBias || std::is_same_v<T, __half>;

  __device__ static bool has(Feature feature, bool wanted) { return kGeneral ? wanted : Features == feature; }
};

// Where a query lies in a `Summary`: so that a thread's four of each 16 are adjacent.
__device__ inline int place_in_summary(int i) { return i / 16 * 16 + i % 8 / 2 * 4 + i / 8 % 2 * 2 + i % 2; }

// Of a tile of queries in the backward.
template <int Queries>
struct alignas(16) Summary {
  float offsets[Queries];       // from a logit to a weight's, in base 2
  float expectations[Queries];  // minus the output times its gradient, times `Problem::gradient_scale`
};

template <int Queries>
struct alignas(16) QueryTile {
  Summary<Queries> summary;
  int landed[2];  // for each piece of its dq, how many tiles of keys are known to have
};

struct Problem {
  CUtensorMap own[2], planes[2], dq_boxes;
  Heads results[2];
  Extent extent;
  int tokens[2];            // that the maps of rows and of columns hold
  int batch, heads, group;  // of the queries, and how many share a key head
  int own_heads;            // of the results
  attention::Turns turns;
  bool adds, repeatable;
  Dropout dropout;
  ScoreMod score_mod;
  // Scores are multiplied by the first, and after a cap by the second. The third, which is positive, takes them to
  // base-2 logits.
  float early_scale, capped_scale, unit;
  float dropout_gain;
  float gradient_scale, result_scale;  // the softmax's scale goes on the scores' gradients, or else on dq and dk
  float* lse;
  int64_t lse_stride;
  int* taken;  // of the items
  void* query_tiles;
  int tiles_of_queries;
  uint32_t zero;
};

// A tile of rows of one head of the results.
struct Work {
  int steps;  // -1 when no work is left
  int entry, head, first_row, end_row, end_column, low, high;
  int query_tile;  // the `QueryTile` of its first query, in its first head
};

// A tile of columns.
struct alignas(16) Step {
  int column, head;  // the head is the queries'
  uint32_t masked;   // a bit for each 16 rows that must hide some of it
  uint32_t random_key;
};

// Where a step's dq goes. These outlast their stages, since dq leaves up to four steps after its planes came.
struct alignas(32) Target {
  int row, head, entry, end;  // as `clipping_map` takes them. The head is -1 after the last step
  int tile, turn;             // its `QueryTile`, and how many earlier tiles of keys add to it
  bool followed;              // by another step of the same rows
};
constexpr int kTargets = 8;

template <class S>
struct Stages {
  uint8_t own[S::kRows * 2 * (S::kKeyChannels + S::kBackward * S::kValueChannels)];
  uint8_t first[S::kStages][S::kColumns * 2 * S::kKeyChannels],
      second[S::kSecondStages][S::kColumns * 2 * S::kValueChannels];
};

template <class S>
struct Notes {
  Summary<S::kColumns> summaries[S::kKeys ? S::kStages : 1];
  Step steps[S::kStages];
  Target targets[S::kAddsDq ? kTargets : 1];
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

// A kernel's shared memory, with any of its own between the stages and the notes, where it keeps their alignment.
template <class S, class Own = uint8_t>
struct Loaded {
  Stages<S> stages;
  Own own;
  Notes<S> notes;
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
      while (item < p_.turns.items && !decode(item, work)) item = draw();
      if (item >= p_.turns.items) work.steps = target().head = -1;
      mbarrier::arrive_expecting(full, 0);  // this releases `work`
      if (item >= p_.turns.items) return;
      if (work.steps == 0) item = draw();
      for (int step = 0; step < work.steps; ++step) {
        if (step == work.steps - 1) item = draw();  // its answer comes while this waits for a stage
        load_step(work, step);
      }
    }
  }

 private:
  __device__ Target& target() const { return notes_.targets[S::kAddsDq ? steps_ % kTargets : 0]; }
  __device__ int draw() const { return atomicAdd(p_.taken, 1); }

  // Entries that share a bias are neighbours. False for a number that no tile has.
  __device__ bool decode(int item, Work& work) {
    const int2 turn = p_.turns.at(item, S::kKeys);
    const uint32_t sequence = turn.x;
    const bool by_head = S::has(kBias, p_.score_mod.bias.data);
    const uint32_t inner = by_head ? p_.batch : p_.own_heads, minor = sequence % inner, major = sequence / inner;
    work.entry = by_head ? minor : major, work.head = by_head ? major : minor;
    int tile = turn.y;
    const auto [rows, columns, low, high, document] = p_.extent.document_of(S::kRows, tile);
    work.low = low, work.high = high;
    work.first_row = rows.x + tile * S::kRows, work.end_row = min(work.first_row + S::kRows, rows.y);
    work.end_column = min(columns.y, work.end_row + high);
    const int first = max(columns.x, work.first_row + low);
    // Tiles of queries count from the start of their document, as their summaries do.
    first_column_ = S::kKeys ? first - (first - columns.x) % S::kColumns : first;
    tiles_before_ = tile, end_of_document_ = columns.y;
    const int query_head = work.head * (p_.heads / p_.own_heads);
    work.query_tile = (work.entry * p_.heads + query_head) * p_.tiles_of_queries +
                      (S::kKeys ? first_column_ : work.first_row) / S::kColumns + document;
    const int tiles = first < work.end_column ? (work.end_column - first_column_ + S::kColumns - 1) / S::kColumns : 0;
    work.steps = tiles * (p_.heads / p_.own_heads);
    return tile >= 0 && work.first_row < work.end_row;
  }

  template <int Channels, int Rows>
  __device__ void load(uint8_t* to, const CUtensorMap& map, int tokens, int first, int end, int head, int entry,
                       uint32_t full) const {
#pragma unroll
    for (int slab = 0; slab < Channels / kSlab; ++slab)
      tma::load(shared_address(to) + slab * Rows * 128, map, {slab * kSlab, tokens - end + first, head, entry, end},
                full);
  }

  template <int Channels>
  __device__ void load_plane(uint8_t* to, int plane, const Work& work, const Step& step, uint32_t full) const {
    const int head = S::kKeys ? step.head : uint32_t(step.head) / p_.group;
    load<Channels, S::kColumns>(to, p_.planes[plane], p_.tokens[1], step.column, work.end_column, head, work.entry,
                                full);
  }

  __device__ void load_own(const Work& work, int query_head) {
    const int head = S::kKeys ? uint32_t(query_head) / p_.group : query_head;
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

  // The last columns come first. Under a causal mask, blocks of keys then follow each other through L2, and queries
  // meet the keys nearest to them, whose logits tend to be the largest.
  __device__ void load_step(const Work& work, int number) {
    const uint32_t heads = S::kKeys ? p_.heads / p_.own_heads : 1, member = number % heads;
    const int tile = (work.steps - 1 - number) / heads,
              query_tile = work.query_tile + member * p_.tiles_of_queries + tile;
    Step step = {first_column_ + tile * S::kColumns, int(work.head * heads + member)};
    step.masked = masked_rows(work, step.column);
    if (S::kFeatures & kDropout) step.random_key = attention::random_key(p_.dropout, work.entry * p_.heads + step.head);
    const int stage = first_.stage();
    uint32_t full = notes_.first_barriers.claim(first_);
    notes_.steps[stage] = step;
    if constexpr (S::kAddsDq) {
      const int earlier = max(work.first_row + work.high - step.column + S::kRows - 1, 0) / S::kRows;
      target() = {p_.tokens[1] - end_of_document_ + step.column,
                  step.head,
                  work.entry,
                  end_of_document_,
                  query_tile,
                  min(earlier, tiles_before_),
                  number + 1 < work.steps};
    }
    mbarrier::arrive_expecting(full, sizeof(stages_.first[0]) + S::kKeys * sizeof(notes_.summaries[0]));
    load_plane<S::kKeyChannels>(stages_.first[stage], 0, work, step, full);
    if constexpr (S::kKeys) {
      const auto* tiles = static_cast<const QueryTile<S::kColumns>*>(p_.query_tiles);
      tma::load(shared_address(notes_.summaries + stage), tiles + query_tile, sizeof(notes_.summaries[0]), full);
    }
    if (number == 0 && !S::kKeys) load_own(work, step.head);
    full = notes_.second_barriers.claim(second_);
    mbarrier::arrive_expecting(full, sizeof(stages_.second[0]));
    load_plane<S::kValueChannels>(stages_.second[second_.stage()], 1, work, step, full);
    if (number == 0 && S::kKeys) load_own(work, step.head);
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
  int first_column_, tiles_before_, end_of_document_;
};

}  // namespace distfp8::half_attention
