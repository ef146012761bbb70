// Rounds the backward's partial results to the gradients.
#include "attention/half/api.h"
#include "attention/heads.cuh"
#include "common/grid.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 256;

struct Sum {
  Heads parts, total;
  unsigned first_block;
};

struct Sums {
  Sum each[3];
};

template <class Part, class T>
__device__ void sum_pack(const Sum& sum) {
  const Heads &parts = sum.parts, &total = sum.total;
  const unsigned packs = total.head_dim / kPack, heads = total.heads, count = unsigned(parts.heads) / heads;
  const unsigned item = (blockIdx.x - sum.first_block) * kThreads + threadIdx.x, channel = item % packs * kPack;
  const unsigned head = item / packs % heads, token = item / packs / heads;
  if (token >= total.tokens) return;
  float values[kPack] = {};
  for (unsigned entry = blockIdx.y; entry < total.batch; entry += gridDim.y) {
    const Part* from = in_global<const Part>(parts.data) + offset(parts, entry, token, head * count) + channel;
#pragma unroll 4
    for (unsigned i = 0; i < count; ++i) {
      const Pack<Part> part = *reinterpret_cast<const Pack<Part>*>(from + i * parts.head_stride);
#pragma unroll
      for (int j = 0; j < kPack; ++j) values[j] = i ? values[j] + part[j] : part[j];
    }
    const auto pair = [&](int j) { return pack_pair<T>(values[j], values[j + 1]); };
    store_16_bytes(in_global<T>(total.data) + offset(total, entry, token, head) + channel, pair(0), pair(2), pair(4),
                   pair(6));
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) sum_heads_kernel(const __grid_constant__ Sums sums) {
  follow_previous_kernel();
  const Sum& sum = sums.each[(blockIdx.x >= sums.each[1].first_block) + (blockIdx.x >= sums.each[2].first_block)];
  sum.parts.type == Type::float32 ? sum_pack<float, T>(sum) : sum_pack<T, T>(sum);
}

}  // namespace

void sum_heads(std::vector<Heads> parts, std::vector<Heads> totals, Stream stream) {
  const OnStream on(stream);
  Sums sums = {};
  unsigned blocks = 0;
  for (size_t i = 0; i < 3; ++i) {
    sums.each[i].first_block = blocks;
    if (i >= totals.size()) continue;
    sums.each[i].parts = parts.at(i), sums.each[i].total = totals[i];
    blocks += ceil_div(totals[i].tokens * totals[i].heads * totals[i].head_dim / kPack, kThreads);
  }
  const auto kernel = totals.at(0).type == Type::float16 ? sum_heads_kernel<__half> : sum_heads_kernel<__nv_bfloat16>;
  FittedKernel(kernel, kThreads, 0, on).launch(dim3(blocks, std::min<int64_t>(totals[0].batch, 65535)), sums);
}

}  // namespace distfp8
