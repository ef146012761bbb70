// Checks and finds packed documents' bounds, which the host cannot read without waiting.
#undef NDEBUG
#include <cassert>

#include "attention/api.h"
#include "common/grid.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads)
    check_documents_kernel(const int* bounds, int documents, int longest, int tokens) {
  follow_previous_kernel();
  bool fits = bounds[0] == 0 && bounds[documents] <= tokens;
  for (int i = threadIdx.x; i < documents; i += kThreads)
    fits &= bounds[i] <= bounds[i + 1] && bounds[i + 1] - bounds[i] <= longest;
  fits = __syncthreads_and(fits);
  if (threadIdx.x == 0)
    assert(fits && "cu_seqlens must start at 0, rise by at most max_seqlen, and end within the tokens.");
}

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

}  // namespace

void pack_tokens(Address padding, int batch, int tokens, bool sequence_first, Address cu_seqlens, Address order,
                 Address places, Stream stream) {
  const OnStream on(stream);
  FittedKernel(pack_tokens_kernel, kThreads, 0, on)
      .launch(ceil_div(int64_t(batch) * tokens, kThreads), reinterpret_cast<const bool*>(padding), batch, tokens,
              sequence_first, reinterpret_cast<int*>(cu_seqlens), reinterpret_cast<int64_t*>(order),
              reinterpret_cast<int64_t*>(places));
}

void check_documents(Address cu_seqlens, int documents, int longest, int tokens, Stream stream) {
  const OnStream on(stream);
  FittedKernel(check_documents_kernel, kThreads, 0, on)
      .launch(1, reinterpret_cast<const int*>(cu_seqlens), documents, longest, tokens);
}

}  // namespace distfp8
