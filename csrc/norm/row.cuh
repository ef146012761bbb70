// What the norm's kernels share: its arithmetic, and a block's passage through rows.
#pragma once

#include <algorithm>

#include "norm/api.h"
#include "quantize/cast.cuh"
#include "quantize/slots.cuh"

namespace distfp8 {

constexpr int kMostRowThreads = 512;

// Roundings are spelled out, so that every kernel gets the same bits. RMSNorm is a mean of 0 and a bias of -0.
__device__ inline float to_unit(float x, float mean, float rstd) { return __fmul_rn(__fsub_rn(x, mean), rstd); }
__device__ inline float from_unit(float unit, float weight, float bias) { return __fmaf_rn(unit, weight, bias); }

// Zeros past the end.
__device__ inline void load_parameter(Address data, Type type, int64_t width, int64_t column, Values& values) {
  const auto load = [&](auto element) {
    Reader<decltype(element)> reader(Matrix{data, type, 1, width, 0});
    reader.data = in_global<const decltype(element)>(data);
    unpack(reader.clipped(0, column), values);
  };
  type == Type::bfloat16 ? load(__nv_bfloat16{}) : type == Type::float16 ? load(__half{}) : load(float{});
}

__device__ inline void load_weight(const NormSpec& norm, int64_t width, int64_t column, Values& weight) {
  load_parameter(norm.weight, norm.weight_type, width, column, weight);
#pragma unroll
  for (int j = 0; j < kPack; ++j) weight[j] = __fadd_rn(weight[j], norm.zero_centered);
}

// Sums over the block in a fixed order. All threads call it, and all get the results.
class RowSums {
 public:
  template <int Count>
  __device__ void operator()(float (&values)[Count]) {
    // Calls alternate between two tables, so that one barrier orders a call's reads before the writes after next.
    __shared__ float of_warp[2][Count][kWarps];
    turn_ ^= 1;
#pragma unroll
    for (int k = 0; k < Count; ++k) {
      const float sum = across<32>(values[k]);
      if (threadIdx.x % 32 == 0) of_warp[turn_][k][threadIdx.x / 32] = sum;
    }
    __syncthreads();
    const unsigned warp = threadIdx.x % kWarps;
#pragma unroll
    for (int k = 0; k < Count; ++k) values[k] = across<kWarps>(warp < blockDim.x / 32 ? of_warp[turn_][k][warp] : 0.f);
  }

  __device__ float operator()(float value) {
    float values[] = {value};
    (*this)(values);
    return values[0];
  }

 private:
  static constexpr int kWarps = kMostRowThreads / 32;

  template <int Lanes>
  __device__ static float across(float value) {
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
  }

  int turn_ = 0;
};

// A block takes whole rows, or a chunk of each if they are too wide. A thread has `Packs` packs of every row, and
// always the same columns, so their weights stay in its registers.
template <int Packs>
struct RowShape {
  static constexpr int kChunk = kMostRowThreads * Packs * kPack;
  int threads, chunks;

  explicit RowShape(int64_t width)
      : threads(std::clamp<int64_t>(round_up(ceil_div(width, Packs * kPack), 32), 32, kMostRowThreads)),
        chunks(std::max<int64_t>(1, ceil_div(width, kChunk))) {}

  __device__ static int64_t first() { return int64_t(blockIdx.y) * kChunk + threadIdx.x * kPack; }
  __device__ static int offset(int p) { return p * blockDim.x * kPack; }
  __device__ static int64_t column(int p) { return first() + offset(p); }

  // Whether every pack of the block lies within a row.
  __device__ static bool filled(int64_t width) { return int64_t(blockIdx.y) * kChunk + offset(Packs) <= width; }
};

// A block's next rows, on their way into shared memory. Each turn is one group of copies.
template <class T, int Packs, int Inputs>
class RowRing {
  using Shape = RowShape<Packs>;
  static constexpr int kDepth = sizeof(T) == 4 ? 1 : 2;
  using Store = Slots<T, kDepth * Inputs * Packs>;

 public:
  static constexpr int kBytesPerThread = Store::kBytesPerThread;

  // An input without data reads as zeros.
  __device__ RowRing(const Reader<T> (&inputs)[Inputs], bool backwards)
      : inputs_(inputs), slots_(threadIdx.x), backwards_(backwards) {
    const int64_t width = inputs[0].columns;
    regular_ = width % kPack == 0;
#pragma unroll
    for (int n = 0; n < Inputs; ++n) regular_ &= inputs[n].aligned;
#pragma unroll
    for (int p = 0; p < Packs; ++p) packs_ += Shape::column(p) < width;
#pragma unroll
    for (int slot = 0; slot < kDepth * Inputs * Packs; ++slot) {
      if (slot % Packs >= packs_ || !inputs[slot / Packs % Inputs].data) slots_.put(slot, {});
    }
#pragma unroll 1
    for (int stage = 0; stage < kDepth; ++stage) fetch(stage, turn_ + stage * gridDim.x);
  }

  __device__ int64_t rows() const { return inputs_[0].rows; }
  __device__ bool has_row(int ahead = 0) const { return turn_ + ahead * gridDim.x < rows(); }
  __device__ int64_t row(int ahead = 0) const { return row_at(turn_ + ahead * gridDim.x); }
  __device__ void await() const { await_copies<kDepth - 1>(); }
  __device__ void get(int n, int p, Values& values) const { unpack(slots_.get(slot(stage_, n, p)), values); }

  // The current row has been read.
  __device__ void advance() {
    fetch(stage_, turn_ + kDepth * gridDim.x);
    turn_ += gridDim.x, stage_ ^= kDepth - 1;
  }

 private:
  __device__ static int slot(int stage, int n, int p) { return (stage * Inputs + n) * Packs + p; }
  __device__ int64_t row_at(int64_t turn) const { return backwards_ ? rows() - 1 - turn : turn; }

  __device__ void fetch(int stage, int64_t turn) const {
#pragma unroll
    for (int n = 0; n < Inputs; ++n) {
      const Reader<T>& input = inputs_[n];
      if (turn >= rows() || !input.data) continue;
      if (regular_) {
        const T* from = input.data + row_at(turn) * input.stride + Shape::first();
#pragma unroll
        for (int p = 0; p < Packs; ++p) {
          if (p < packs_) slots_.fetch(slot(stage, n, p), from + Shape::offset(p));
        }
      } else {
#pragma unroll 1
        for (int p = 0; p < packs_; ++p) slots_.fetch_clipped(slot(stage, n, p), input, row_at(turn), Shape::column(p));
      }
    }
    close_copies();
  }

  const Reader<T> (&inputs_)[Inputs];
  const Store slots_;
  const bool backwards_;
  bool regular_;   // whether every pack is aligned, and whole or absent
  int packs_ = 0;  // of this thread's that begin within a row
  int stage_ = 0;
  int64_t turn_ = blockIdx.x;
};

// Rounds and writes a thread's packs of a dense row.
template <class T, int Packs>
__device__ void store_row(T* out, int64_t row, int64_t width, const Values (&values)[Packs]) {
#pragma unroll
  for (int p = 0; p < Packs; ++p) store_clipped(out + row * width, RowShape<Packs>::column(p), width, values[p]);
}

template <int Packs>
__device__ void zero_outside(int64_t width, Values (&values)[Packs]) {
  if (RowShape<Packs>::filled(width)) return;
#pragma unroll
  for (int p = 0; p < Packs; ++p) zero_from(columns_within(RowShape<Packs>::column(p), width), values[p]);
}

// Finds the statistics if they are missing. Then writes the values to `out`, or else does the job, which is to measure
// or to cast rows alone. Returns the number of blocks. `early` is as for `launch_cast`.
int launch_norm_rows(const Matrix& x, const NormSpec& norm, Address out, const CastJob& job, bool early,
                     const OnQueue& on);

// For rows too wide for a block's registers.
void launch_wide_statistics(const Matrix& x, const NormSpec& norm, const OnQueue& on);

constexpr int kForwardPacks = 4;

}  // namespace distfp8
