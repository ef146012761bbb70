// A sink's share of finished results, and its gradient; distfp8/kernels/attention/sinks.py is the reference.
#include "attention/heads.cuh"
#include "common/grid.cuh"
#include "common/lanes.cuh"

namespace distfp8 {
namespace {

constexpr int kThreads = 256, kRowLanes = 8;

// The head of a token that a thread shares with its neighbours. Those past the end take the last, and write nothing.
struct Row {
  int64_t entry, token, head, statistic;
  bool exists;

  __device__ explicit Row(const Heads& x) {
    const unsigned rows = x.batch * x.tokens * x.heads,
                   own = blockIdx.x * (kThreads / kRowLanes) + threadIdx.x / kRowLanes;
    const unsigned row = min(own, rows - 1), heads = x.heads, tokens = x.tokens;
    exists = own < rows, head = row % heads, token = row / heads % tokens, entry = row / heads / tokens;
    statistic = (entry * x.heads + head) * x.tokens + token;
  }

  template <class T>
  __device__ Reader<T> of(const Heads& x) const {
    Reader<T> reader = head_reader<T>(x);
    reader.data += offset(x, entry, token, head);
    return reader;
  }

  __device__ static int first_channel() { return threadIdx.x % kRowLanes * kPack; }
};

template <class T>
__global__ void __launch_bounds__(kThreads) add_sinks_kernel(Heads out, float* lse, const float* sinks) {
  follow_previous_kernel();
  const Row row(out);
  const float before = lse[row.statistic];
  __syncwarp();  // every lane has read the old value
  if (!row.exists || before == -INFINITY) return;
  const Merge merged(before, sinks[row.head]);
  if (row.first_channel() == 0) lse[row.statistic] = merged.lse;
  const Reader<T> reader = row.of<T>(out);
  for (int channel = row.first_channel(); channel < out.head_dim; channel += kRowLanes * kPack) {
    const Pack<T> pack = reader.clipped(0, channel);
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = pack[i] * merged.kept;
    store_clipped(const_cast<T*>(reader.data), channel, out.head_dim, values);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    sink_gradients_kernel(Heads grad, Heads out, const float* lse, const float* sinks, float* shares) {
  follow_previous_kernel();
  const Row row(out);
  float expected = 0;
  for (int channel = row.first_channel(); channel < out.head_dim; channel += kRowLanes * kPack) {
    const Pack<T> a = row.of<T>(grad).clipped(0, channel), b = row.of<T>(out).clipped(0, channel);
#pragma unroll
    for (int i = 0; i < kPack; ++i) expected = fmaf(a[i], b[i], expected);
  }
  expected = sum_of_lanes<kRowLanes>(expected);
  if (!row.exists || row.first_channel() > 0) return;
  const float total = lse[row.statistic];
  shares[row.statistic] = total == -INFINITY ? 0 : -expf(sinks[row.head] - total) * expected;
}

unsigned blocks(const Heads& x) { return ceil_div(x.batch * x.tokens * x.heads, kThreads / kRowLanes); }

}  // namespace

void add_sinks(Heads out, Address lse, Address sinks, Stream stream) {
  const OnStream on(stream);
  with_float_type(out.type, [&](auto element) {
    FittedKernel(add_sinks_kernel<decltype(element)>, kThreads, 0, on)
        .launch(blocks(out), out, reinterpret_cast<float*>(lse), reinterpret_cast<const float*>(sinks));
  });
}

void sink_gradients(Heads grad, Heads out, Address lse, Address sinks, Address shares, Stream stream) {
  const OnStream on(stream);
  with_float_type(out.type, [&](auto element) {
    FittedKernel(sink_gradients_kernel<decltype(element)>, kThreads, 0, on)
        .launch(blocks(out), grad, out, reinterpret_cast<const float*>(lse), reinterpret_cast<const float*>(sinks),
                reinterpret_cast<float*>(shares));
  });
}

}  // namespace distfp8
