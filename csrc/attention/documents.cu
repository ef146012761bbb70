// Checks packed documents' bounds, which the host cannot read without waiting.
#undef NDEBUG
#include <cassert>

#include "attention/api.h"
#include "common/grid.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 256;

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

}  // namespace

void check_documents(Address cu_seqlens, int documents, int longest, int tokens, Stream stream) {
  const OnStream on(stream);
  FittedKernel(check_documents_kernel, kThreads, 0, on)
      .launch(1, reinterpret_cast<const int*>(cu_seqlens), documents, longest, tokens);
}

}  // namespace distfp8
