// The spare warps of byte attention, which take its work and feed it. One alone would not keep up with short steps.
//
// A block's columns would take most of L2's bandwidth, and a tenth of the card's power. So each block of a cluster
// fetches half of every plane for both.
#pragma once

#include "attention/shape.cuh"

namespace distfp8::attention {

template <class S>
class Loader {
 public:
  __device__ Loader(const Problem& problem, Shared<S>& shared) : p_(problem), shared_(shared) {}

  __device__ void run(int spare) {
    if (spare == 0) load_own_and_early();
    if (spare == 1) describe_steps();
    if (spare == 2) load_late();
  }

 private:
  static constexpr int kColumns = S::kColumns, kRows = S::kRows;

  // The first block draws for both.
  __device__ int draw(Cursor<2>& at) const {
    if (cluster::rank() == 0) {
      const uint32_t full = shared_.item_barriers.claim(at);
      if (elected()) {
        const int item = atomicAdd(reinterpret_cast<int*>(p_.scratch) + S::kFirstResult, 1);
        for (int block = 0; block < kCluster; ++block)
          cluster::send(block, shared_address(shared_.items + at.stage()), item, full);
      }
    }
    shared_.item_barriers.await(at);
    const int item = warp_uniform(shared_.items[at.stage()]);
    shared_.item_barriers.free_for_pair(at), at.advance();
    return item;
  }

  // False, in both blocks, for a number that no tile has.
  __device__ bool decode(int item, Work& work) const {
    const bool by_heads = !S::kKeys && p_.pairs_heads;
    const unsigned heads = S::kKeys ? p_.heads / p_.group : p_.heads;
    auto [flat_head, tile] = p_.turns.at(item, S::kKeys);
    flat_head = by_heads ? kCluster * flat_head + cluster::rank() : flat_head;
    work.entry = flat_head / heads, work.head = flat_head % heads;
    work.column_head = S::kKeys ? work.head * p_.group : work.head / p_.group;
    const int height = by_heads ? kRows : kCluster * kRows;
    const auto [rows, columns, low, high, document] = p_.extent.document_of(height, tile);
    work.low = low, work.high = high, work.sequence = p_.extent.sequence(work.entry, document);
    // The forward's tiles divide no usual length. Its short one comes first, where a causal mask leaves the least work.
    const int top = rows.x + tile * height - (S::kForward ? (height - (rows.y - rows.x) % height) % height : 0);
    const int first = max(top, rows.x), end = min(top + height, rows.y);
    const int own = by_heads ? top : top + cluster::rank() * kRows;
    work.first_row = min(max(own, first), end), work.end_row = min(own + kRows, end);
    const int left = max(columns.x, first + low), right = min(columns.y, end + high);
    work.first_column = left, work.end_column = right;
    // Columns start at a multiple of 16, the unit of the transposed planes. Keys meet the last queries first, so that
    // under a causal mask all blocks start together and share what they read in L2.
    const int tiles = left < right ? (right - (left & ~15) + kColumns - 1) / kColumns : 0;
    work.steps = S::kKeys ? tiles * p_.group : tiles;
    work.first_step = (left & ~15) + (S::kKeys ? (tiles - 1) * kColumns : 0);
    return tile >= 0 && first < end;
  }

  // Calls `body` with the steps that are left, and each one's first column and its head on that side.
  template <class Body>
  __device__ void each_step(const Work& work, int steps, Body body) const {
    const int first_head = warp_uniform(work.column_head);
#pragma unroll 1
    for (int column = warp_uniform(work.first_step), member = 0; steps > 0; --steps) {
      body(steps, column, first_head + member);
      if (!S::kKeys) column += kColumns;
      else if (++member == p_.group) member = 0, column -= kColumns;
    }
  }

  // Calls `load` with each slab's number, its plane and its first channel there.
  template <class Load>
  __device__ static void each_slab(Load load) {
#pragma unroll
    for (int i = 0; i < S::kSlabs; ++i) {
      const int plane = i >= S::kKeySlabs;
      load(i, plane, (i - plane * S::kKeySlabs) * kSlab);
    }
  }

  __device__ void load_own(const Work& work, const Cursor<S::kOwnStages>& at) const {
    const uint32_t full = shared_.own_barriers.claim(at);
    if (elected()) {
      mbarrier::arrive_expecting(full, sizeof(shared_.own[0]));
      each_slab([&](int i, int plane, int channel) {
        const uint32_t to = shared_address(shared_.own[at.stage()][i]);
        tma::load(to, p_.own[plane], {channel, work.first_row, work.head, work.entry}, full);
      });
    }
  }

  __device__ void load_own_and_early() const {
    Cursor<2> drawn;
    Cursor<S::kEarlyStages> early;
    for (Cursor<2> at;; at.advance()) {
      const uint32_t published = shared_.work_barriers.claim(at);
      Work& work = shared_.work[at.stage()];
      for (bool found = false; !found;) {
        const int item = draw(drawn);
        if (threadIdx.x % 32 == 0) {
          if (item >= p_.turns.items) work.steps = -1;
          found = item >= p_.turns.items || decode(item, work);
          if (found) mbarrier::arrive_expecting(published, 0);  // this releases `work`
        }
        found = __any_sync(~0u, found);
      }
      __syncwarp();
      const int steps = warp_uniform(work.steps), entry = warp_uniform(work.entry);
      if (steps < 0) return;
      const auto own = at.among<S::kOwnStages>();
      if (steps == 0) load_own(work, own);
      each_step(work, steps, [&](int left, int column, int head) {
        const uint32_t full = shared_.early_barriers.claim(early), half = cluster::rank() * (kColumns / kCluster);
        if (elected()) {
          mbarrier::arrive_expecting(full, sizeof(shared_.early[0]));
          each_slab([&](int i, int plane, int channel) {
            const uint32_t to = shared_address(shared_.early[early.stage()][i]) + half * kSlab;
            tma::multicast(to, p_.early[plane], {channel, column + int(half), head, entry}, full, 3);
          });
        }
        early.advance();
        if (left == steps) load_own(work, own);
      });
    }
  }

  __device__ void load_late() const {
    Cursor<2> at;
    Cursor<S::kLateStages> late;
    shared_.for_each_work(at, [&](int steps) {
      const int entry = warp_uniform(shared_.work[at.stage()].entry);
      each_step(shared_.work[at.stage()], steps, [&](int, int column, int head) {
        const uint32_t full = shared_.late_barriers.claim(late), half = cluster::rank() * (S::kChannels / kCluster);
        if (elected()) {
          mbarrier::arrive_expecting(full, S::kResults * S::kChannels * kColumns);
#pragma unroll
          for (int i = 0; i < S::kResults; ++i) {
            const uint32_t to = shared_address(shared_.late[late.stage()][i]) + half * kColumns;
            tma::multicast(to, p_.late[S::kFirstResult + i], {column, int(half), head, entry}, full, 3);
          }
        }
        late.advance();
      });
    });
  }

  __device__ void describe_steps() const {
    Cursor<2> at;
    Cursor<S::kEarlyStages> early;
    shared_.for_each_work(at, [&](int steps) {
      const Work& work = shared_.work[at.stage()];
      each_step(work, steps, [&](int, int column, int head) {
        const Step described = step_of(work, column, head);
        const uint32_t full = shared_.early_barriers.claim(early);
        if (elected()) {
          shared_.steps[early.stage()] = described;  // the arrival releases this
          mbarrier::arrive_expecting(full, S::kKeys ? sizeof(shared_.summaries[0]) : 0);
          if constexpr (S::kKeys) {
            const float* from = p_.statistics + kSummaries * (work.entry * p_.heads + head) * p_.statistics_length;
#pragma unroll
            for (int i = 0; i < kSummaries; ++i, from += p_.statistics_length)
              tma::load(shared_address(shared_.summaries[early.stage()][i]), from + column, 4 * kColumns, full);
          }
        }
        early.advance();
      });
    });
  }

  __device__ Step step_of(const Work& work, int column, int head) const {
    const int query_head = S::kKeys ? head : work.head;
    const HeadScales& scales = HeadScales::of(p_.scales, work.sequence, query_head);
    const uint8_t* marks = p_.marks + (work.entry * p_.marked_heads + head) * p_.marked_tiles;
    const unsigned first = column, last = column + kColumns - 1;
    const bool marked = marks[first / kMarkedTokens] | marks[min(last / kMarkedTokens, p_.marked_tiles - 1)];
    const float scores_per_bit = __fdividef(1, scales.fixed_score);
    const uint32_t flags = (masked_warps(work, column) & kWarpFlags) | marked * kMarkedColumns | kMarkedRows;
    const uint32_t key = S::kDrops ? random_key(p_.dropout, work.entry * p_.heads + query_head) : 0;
    return {column, flags, uint32_t(scales.fixed_score * kSlopeOfABit), scales.weight_gradient, scales.fixed_score,
            scores_per_bit, int(kForwardBits * scores_per_bit), key, scales.score};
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
};

}  // namespace distfp8::attention
