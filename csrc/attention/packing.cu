// Brings a padded batch's real tokens to the front, and back again.
#include <algorithm>

#include "attention/api.h"
#include "common/grid.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 1024, kMovingThreads = 256, kPacksInFlight = 4;

struct Count {
  int before, total;  // this thread's value, and in the block
};

__device__ Count counted(int value) {
  __shared__ int of_warp[kThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int through = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, through, distance);
    through += lane >= distance ? earlier : 0;
  }
  if (lane == 31) of_warp[warp] = through;
  __syncthreads();
  Count count = {through - value, 0};
  for (int other = 0; other < kThreads / 32; ++other)
    count.before += other < warp ? of_warp[other] : 0, count.total += of_warp[other];
  __syncthreads();
  return count;
}

// A thread places one token. Each block counts the whole mask for itself, which costs less than a second launch.
__global__ void __launch_bounds__(kThreads) pack_tokens_kernel(const bool* padding, int batch, int tokens,
                                                               bool sequence_first, int* bounds, int64_t* order,
                                                               int64_t* places) {
  follow_previous_kernel();
  const int rows = batch * tokens, first = blockIdx.x * kThreads, row = first + threadIdx.x;
  int early = 0, late = 0;
  for (int i = threadIdx.x; i < rows; i += kThreads) (i < first ? early : late) += !padding[i];
  const bool real = row < rows && !padding[row];
  early = counted(early).total;
  const int total = early + counted(late).total, before = early + counted(real).before;
  if (row >= rows) return;
  const int entry = row / tokens, token = row % tokens;
  const int place = real ? before : total + row - before, stored = sequence_first ? token * batch + entry : row;
  order[place] = stored, places[stored] = place;
  if (token == 0) bounds[entry] = before;
  if (row == 0) bounds[batch] = total;
}

struct Moves {
  MovedRows each[3];
};

__global__ void __launch_bounds__(kMovingThreads)
    move_rows_kernel(const __grid_constant__ Moves moves, const int64_t* index, unsigned rows, const int* real,
                     bool packs) {
  follow_previous_kernel();
  const MovedRows& move = moves.each[blockIdx.y];
  const unsigned first = blockIdx.x * kMovingThreads * kPacksInFlight + threadIdx.x, width = move.bytes / sizeof(uint4);
  const unsigned total = *real, end = rows * width;
  uint4 values[kPacksInFlight] = {};
#pragma unroll
  for (int i = 0; i < kPacksInFlight; ++i) {
    const unsigned item = first + i * kMovingThreads;
    if (item >= end) continue;
    const int64_t from = index[item / width];
    if ((packs ? item / width : from) >= total) continue;
    values[i] = in_global<const uint4>(move.from + from * move.stride)[item % width];
  }
#pragma unroll
  for (int i = 0; i < kPacksInFlight; ++i) {
    if (const unsigned item = first + i * kMovingThreads; item < end) in_global<uint4>(move.to)[item] = values[i];
  }
}

}  // namespace

void pack_tokens(Address padding, int batch, int tokens, bool sequence_first, Address cu_seqlens, Address order,
                 Address places, Stream stream) {
  const OnStream on(stream);
  FittedKernel(pack_tokens_kernel, kThreads, 0, on)
      .launch(ceil_div(int64_t(batch) * tokens, kThreads), reinterpret_cast<const bool*>(padding), batch, tokens,
              sequence_first, reinterpret_cast<int*>(cu_seqlens), reinterpret_cast<int64_t*>(order),
              reinterpret_cast<int64_t*>(places));
}

void move_rows(std::vector<MovedRows> tensors, Address index, int rows, Address real, bool packs, Stream stream) {
  const OnStream on(stream);
  Moves moves = {};
  int64_t widest = 0;
  for (size_t i = 0; i < tensors.size() && i < 3; ++i)
    moves.each[i] = tensors[i], widest = std::max<int64_t>(widest, tensors[i].bytes / sizeof(uint4));
  const dim3 grid(ceil_div(rows * widest, kMovingThreads * kPacksInFlight), tensors.size());
  FittedKernel(move_rows_kernel, kMovingThreads, 0, on)
      .launch(grid, moves, reinterpret_cast<const int64_t*>(index), rows, reinterpret_cast<const int*>(real), packs);
}

}  // namespace distfp8
