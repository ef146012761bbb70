// A stable counting sort of routes. A warp ranks each chunk of them, one block scans the chunks' counts, and a route's
// row is its rank plus its chunk's start.
#include <cub/block/block_scan.cuh>

#include "common/grid.cuh"
#include "groups/api.h"

namespace distfp8 {
namespace {

constexpr int kAhead = 8;  // routes that each lane has in flight
constexpr int kScanThreads = 1024, kPlaceThreads = 256;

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
    return value - first < uint64_t(groups) * span ? int(value - first) / span : -1;
  }

  // -1 for none.
  __device__ int operator()(int route) const {
    if (route >= routes) return -1;
    const int group = group_of(route);
    bool counts = group >= 0;
    for (int other = route - route % per_token; distinct && other < route; ++other) counts &= group_of(other) != group;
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

// In place, from [keys, chunks] of counts. One more entry gets the total.
__global__ void __launch_bounds__(kScanThreads) scan_kernel(int* starts, int keys, int chunks, int* counts) {
  using Scan = cub::BlockScan<int, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  constexpr int kEach = 8;
  follow_previous_kernel();
  const int size = keys * chunks;
  for (int base = 0, before = 0; base <= size; base += kScanThreads * kEach) {
    const int first = base + threadIdx.x * kEach;
    int values[kEach], total;
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = first + i < size ? starts[first + i] : 0;
    Scan(storage).ExclusiveSum(values, values, total);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first + i <= size) starts[first + i] = before + values[i];
    }
    before += total;
    __syncthreads();  // the storage has been read, and after the last turn all starts are written
  }
  for (int key = threadIdx.x; key < keys; key += kScanThreads)
    counts[key] = starts[(key + 1) * chunks] - starts[key * chunks];
}

// Thread i takes route i, and also row i if no route has that.
__global__ void __launch_bounds__(kPlaceThreads)
    place_kernel(const __grid_constant__ Keys keys, const int* ranks, const int* starts, const Placement to) {
  follow_previous_kernel();
  const int i = blockIdx.x * kPlaceThreads + threadIdx.x;
  const auto start_of = [&](int key) { return starts[key * keys.chunks]; };
  const auto fill = [&](int row, int route) {
    in_global<int>(to.row_tokens)[row] = route < 0 ? -1 : route / keys.per_token;
    if (to.row_weights)
      in_global<float>(to.row_weights)[row] = route < 0 ? 0.f : in_global<const float>(to.weights)[route];
  };
  if (i < keys.routes) {
    const int key = keys(i);
    int row = key < 0 ? -1 : starts[key * keys.chunks + i / keys.chunk] + ranks[i];
    if (key >= 0 && to.pitch) row += key * to.pitch - start_of(key);
    if (row >= to.rows) row = -1;
    in_global<int>(to.route_rows)[i] = row;
    if (row >= 0) fill(row, i);
  }
  if (i >= to.rows) return;
  if (to.pitch ? i % to.pitch >= start_of(i / to.pitch + 1) - start_of(i / to.pitch) : i >= start_of(keys.count))
    fill(i, -1);
}

}  // namespace

void count_routes(Routes routes, Address ranks, Address starts, Address counts, Stream stream) {
  const OnStream on(stream);
  const Keys keys(routes);
  int* table = reinterpret_cast<int*>(starts);
  FittedKernel(rank_kernel, 32, keys.count * sizeof(int), on)
      .launch(keys.chunks, keys, reinterpret_cast<int*>(ranks), table);
  FittedKernel(scan_kernel, kScanThreads, 0, on)
      .launch(1, table, keys.count, keys.chunks, reinterpret_cast<int*>(counts));
}

void place_routes(Routes routes, Address ranks, Address starts, Placement placement, Stream stream) {
  const OnStream on(stream);
  const Keys keys(routes);
  FittedKernel(place_kernel, kPlaceThreads, 0, on)
      .launch(ceil_div(std::max({keys.routes, placement.rows, 1}), kPlaceThreads), keys,
              reinterpret_cast<const int*>(ranks), reinterpret_cast<const int*>(starts), placement);
}

}  // namespace distfp8
