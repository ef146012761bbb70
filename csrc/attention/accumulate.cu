// Adds partial results of attention into their FP32 totals.
#include "attention/heads.cuh"

namespace distfp8 {

constexpr int kAccumulateThreads = 256;

// `lanes` threads of one warp share a head of a token.
template <class T>
__global__ void __launch_bounds__(kAccumulateThreads)
    accumulate_kernel(Heads total, Heads part, Reader<float> totals, Reader<T> parts, const int64_t* index,
                      int64_t first, float* total_lse, const float* part_lse, unsigned lanes) {
  const unsigned item = blockIdx.x * (kAccumulateThreads / lanes) + threadIdx.x / lanes, lane = threadIdx.x % lanes;
  const unsigned token = item / unsigned(part.heads), head = item % unsigned(part.heads), entry = blockIdx.y;
  if (token >= part.tokens) return;
  const int64_t row = index ? index[token] : first + token;
  totals.data += offset(total, entry, row, head);
  parts.data += offset(part, entry, token, head);
  float kept = 1, added = 1;
  if (total_lse) {
    float* ours = total_lse + (entry * total.heads + head) * total.tokens + row;
    const Merge merged(*ours, part_lse[(entry * part.heads + head) * part.tokens + token]);
    kept = merged.kept, added = merged.added;
    __syncwarp();  // every lane has read the old value
    if (lane == 0) *ours = merged.lse;
  }
  for (int channel = lane * kPack; channel < part.head_dim; channel += lanes * kPack) {
    const Pack<float> old = totals.clipped(0, channel);
    const Pack<T> extra = parts.clipped(0, channel);
    float sums[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums[i] = fmaf(extra[i], added, old[i] * kept);
    store_clipped(const_cast<float*>(totals.data), channel, part.head_dim, sums);
  }
}

void accumulate(Heads total, Heads part, Address index, int64_t first, Address total_lse, Address part_lse,
                Stream stream) {
  const OnStream on(stream);
  unsigned lanes = 1;
  while (lanes < 32 && lanes * kPack < part.head_dim) lanes *= 2;
  const dim3 grid(ceil_div(part.tokens * part.heads, kAccumulateThreads / lanes), part.batch);
  with_float_type(part.type, [&](auto element) {
    accumulate_kernel<<<grid, kAccumulateThreads, 0, on.stream>>>(
        total, part, head_reader<float>(total), head_reader<decltype(element)>(part),
        reinterpret_cast<const int64_t*>(index), first, reinterpret_cast<float*>(total_lse),
        reinterpret_cast<const float*>(part_lse), lanes);
  });
  check(cudaGetLastError(), "accumulate");
}

}  // namespace distfp8
