// A stable counting sort of routes. A warp ranks each chunk of them, and a block scans each key's counts in the chunks.
// A route's row is its key's start, plus its chunk's start within that, plus its rank.
#include <cub/block/block_scan.cuh>

#include "common/grid.cuh"
#include "groups/api.h"

namespace distfp8 {
namespace {

constexpr int kAhead = 2;  // routes that each lane has in flight
constexpr int kThreads = 256;
using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// A key is a part of a group.
struct Keys {
  const void* index;
  bool wide, distinct;
  int routes, per_token, first, span, groups;
  int parts, slot_routes, slots, first_slot, part_ends[kMostParts];
  int count, chunk, chunks;

  explicit Keys(const Routes& r)
      : index(reinterpret_cast<const void*>(r.index)), wide(r.wide), distinct(r.distinct),
        routes(r.tokens * r.per_token), per_token(r.per_token), first(r.first), span(r.span), groups(r.groups),
        parts(r.part_ends.size()), slot_routes(r.slot_tokens * r.per_token), slots(r.part_ends.back()),
        first_slot(r.first_slot), count(groups * parts),
        chunk(round_up(std::max<int64_t>(1, ceil_div(routes, kMostChunks)), 32 * kAhead)),
        chunks(std::max<int64_t>(1, ceil_div(routes, chunk))) {
    if (parts > kMostParts) throw std::invalid_argument("routes are sorted in at most 4 parts");
    for (int i = 0; i < kMostParts; ++i) part_ends[i] = i < parts ? r.part_ends[i] : slots;
  }

  __device__ int group_of(int route) const {
    const uint64_t value = wide ? static_cast<const int64_t*>(index)[route] : static_cast<const int*>(index)[route];
    if (value - first >= uint64_t(groups) * span) return -1;
    return span == 1 ? value - first : uint32_t(value - first) / span;
  }

  // -1 for none.
  __device__ int operator()(int route) const {
    if (route >= routes) return -1;
    const int group = group_of(route);
    bool counts = group >= 0;
    if (distinct) {
#pragma unroll 4
      for (int other = route - route % per_token; other < route; ++other) counts &= group_of(other) != group;
    }
    int part = 0;
    if (parts > 1) {
      const int slot = (route / slot_routes + slots - first_slot) % slots;
#pragma unroll
      for (int end : part_ends) part += slot >= end;
    }
    return counts ? group * parts + part : -1;
  }
};

__global__ void __launch_bounds__(32) rank_kernel(const __grid_constant__ Keys keys, int* ranks, int* starts) {
  int* seen = reinterpret_cast<int*>(dynamic_shared());
  const int lane = threadIdx.x;
  for (int key = lane; key < keys.count; key += 32) seen[key] = 0;
  __syncwarp();
  follow_previous_kernel();
  for (int done = 0; done < keys.chunk; done += 32 * kAhead) {
    const int route = blockIdx.x * keys.chunk + done + lane;
    int found[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) found[i] = keys(route + 32 * i);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int key = found[i];
      const uint32_t alike = __match_any_sync(~0u, key);
      const int rank = key < 0 ? 0 : seen[key] + __popc(alike & ((1u << lane) - 1));
      __syncwarp();
      if (key >= 0) ranks[route + 32 * i] = rank;
      if (key >= 0 && alike >> lane == 1) seen[key] = rank + 1;
      __syncwarp();
    }
  }
  for (int key = lane; key < keys.count; key += 32) starts[key * keys.chunks + blockIdx.x] = seen[key];
}

// In place.
__global__ void __launch_bounds__(kThreads) scan_kernel(int* starts, int chunks, int* counts) {
  __shared__ Scan::TempStorage storage;
  constexpr int kEach = kMostChunks / kThreads;
  follow_previous_kernel();
  int* own = starts + blockIdx.x * chunks + threadIdx.x * kEach;
  int values[kEach], total;
#pragma unroll
  for (int i = 0; i < kEach; ++i) values[i] = threadIdx.x * kEach + i < chunks ? own[i] : 0;
  Scan(storage).ExclusiveSum(values, values, total);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (threadIdx.x * kEach + i < chunks) own[i] = values[i];
  }
  if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

// Thread i takes route i, and also row i if no route has that.
__global__ void __launch_bounds__(kThreads) place_kernel(const __grid_constant__ Keys keys, const int* ranks,
                                                         const int* starts, const int* counts, const Placement to) {
  __shared__ Scan::TempStorage storage;
  int* first_rows = reinterpret_cast<int*>(dynamic_shared());
  follow_previous_kernel();
  const int i = blockIdx.x * kThreads + threadIdx.x, key = keys(i);
  const int within = key < 0 ? 0 : starts[key * keys.chunks + i / keys.chunk] + ranks[i];
  int total = 0;
  for (int each = threadIdx.x; each - int(threadIdx.x) < keys.count; each += kThreads) {
    int before, more;
    Scan(storage).ExclusiveSum(each < keys.count ? counts[each] : 0, before, more);
    if (each < keys.count) first_rows[each] = to.pitch ? each * to.pitch : total + before;
    total += more;
    __syncthreads();  // the storage has been read, and after the last turn all first rows are written
  }
  const auto fill = [&](int row, int route) {
    in_global<int>(to.row_tokens)[row] = route < 0 ? -1 : route / keys.per_token;
    if (to.row_weights)
      in_global<float>(to.row_weights)[row] = route < 0 ? 0.f : in_global<const float>(to.weights)[route];
  };
  const bool placed = key >= 0 && first_rows[key] + within < to.rows && (to.pitch == 0 || within < to.pitch);
  if (i < keys.routes) in_global<int>(to.route_rows)[i] = placed ? first_rows[key] + within : -1;
  if (placed) fill(first_rows[key] + within, i);
  if (i < to.rows && (to.pitch ? i % to.pitch >= counts[i / to.pitch] : i >= total)) fill(i, -1);
}

}  // namespace

void count_routes(Routes routes, Address ranks, Address starts, Address counts, Stream stream) {
  const OnStream on(stream);
  const Keys keys(routes);
  int* table = reinterpret_cast<int*>(starts);
  FittedKernel(rank_kernel, 32, keys.count * sizeof(int), on)
      .launch(keys.chunks, keys, reinterpret_cast<int*>(ranks), table);
  FittedKernel(scan_kernel, kThreads, 0, on).launch(keys.count, table, keys.chunks, reinterpret_cast<int*>(counts));
}

void place_routes(Routes routes, Address ranks, Address starts, Address counts, Placement placement, Stream stream) {
  const OnStream on(stream);
  const Keys keys(routes);
  const auto ints = [](Address address) { return reinterpret_cast<const int*>(address); };
  FittedKernel(place_kernel, kThreads, keys.count * sizeof(int), on)
      .launch(ceil_div(std::max({keys.routes, placement.rows, 1}), kThreads), keys, ints(ranks), ints(starts),
              ints(counts), placement);
}

}  // namespace distfp8
