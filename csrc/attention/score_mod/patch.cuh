// A warp's part of a bias or a mask for one tile, in shared memory with the keys innermost.
// It travels 16 bytes at a time where its keys are aligned neighbours, and otherwise value by value.
#pragma once

#include "attention/extent.cuh"
#include "common/ptx.cuh"
#include "attention/score_mod/api.h"

namespace distfp8::with_score_mod {

constexpr int kSide = 64, kWarpRows = 16, kValues = kSide * kWarpRows / 32;

// Where a patch lies in global memory. `query` and `key` give the index there of each of its own.
template <class Query, class Key>
struct Source {
  const PerScore& term;
  int entry, head;
  Query query;
  Key key;
};

template <class Query, class Key>
__device__ Source(const PerScore&, int, int, Query, Key) -> Source<Query, Key>;

template <class E, bool RowsAreKeys>
class alignas(16) Patch {
 public:
  // That of the thread's value i.
  __device__ E& operator[](int i) {
    const int row = lane() / 4 + 8 * attention::row_of(i), column = lane() % 4 * 2 + attention::column_of(i);
    return RowsAreKeys ? cells_[column][row] : cells_[row][column];
  }

  // It may be read once the warp has awaited its copies, and synchronized.
  template <class S>
  __device__ void start_loading(const S& from) {
    __syncwarp();
    if (is_dense(from)) {
#pragma unroll
      for (int n = 0; n < kValues / kRun; ++n) start_copy<16, false>(cell<kRun>(n), address<kRun>(from, n));
      return;
    }
#pragma unroll 1
    for (int first = 0; first < kValues; first += kBatch) {
      E values[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) values[n] = *address<1>(from, first + n);
#pragma unroll
      for (int n = 0; n < kBatch; ++n) *cell<1>(first + n) = values[n];
    }
  }

  template <class S>
  __device__ void add_to(const S& to) {
    __syncwarp();
    if (is_dense(to)) {
#pragma unroll
      for (int n = 0; n < kValues / kRun; ++n) {
        add_to_global(reinterpret_cast<float4*>(address<kRun>(to, n)), *reinterpret_cast<float4*>(cell<kRun>(n)));
      }
      return;
    }
#pragma unroll 4
    for (int n = 0; n < kValues; ++n) {
      if (*cell<1>(n) != 0) atomicAdd(address<1>(to, n), *cell<1>(n));
    }
  }

 private:
  static constexpr int kQueries = RowsAreKeys ? kSide : kWarpRows, kKeys = RowsAreKeys ? kWarpRows : kSide;
  static constexpr int kRun = 16 / sizeof(E), kBatch = 16;

  __device__ static int lane() { return threadIdx.x % 32; }

  // The lanes take runs of `Width` keys in turn. These are of a lane's nth.
  template <int Width>
  __device__ static int2 query_and_key(int n) {
    const unsigned run = lane() + 32 * n;
    return {int(run / (kKeys / Width)), int(run % (kKeys / Width) * Width)};
  }

  template <int Width>
  __device__ E* cell(int n) {
    const auto [query, key] = query_and_key<Width>(n);
    return &cells_[query][key];
  }

  template <int Width, class S>
  __device__ static E* address(const S& s, int n) {
    const auto [query, key] = query_and_key<Width>(n);
    return origin(s) + uint32_t(s.key(key)) * (Width > 1 ? 1 : s.term.key) + uint32_t(s.query(query)) * s.term.query;
  }

  template <class S>
  __device__ static E* origin(const S& s) {
    return in_global<E>(s.term.data) + s.entry * s.term.entry + s.head * s.term.head;
  }

  template <class S>
  __device__ static bool is_dense(const S& s) {
    const int first = s.key(0);
    bool dense = s.term.key == 1 && (Address(origin(s) + first) | s.term.query * sizeof(E)) % 16 == 0;
#pragma unroll
    for (int n = 0; n < (kKeys + 31) / 32; ++n) {
      const int key = lane() % kKeys + 32 * n;
      dense &= s.key(key) == first + key;
    }
    return __all_sync(~0u, dense);
  }

  E cells_[kQueries][kKeys + kRun];  // padded against bank conflicts
};

}  // namespace distfp8::with_score_mod
