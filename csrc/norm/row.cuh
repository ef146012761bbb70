// What the norm's kernels share: its arithmetic, and a block's passage through rows.
#pragma once

#include <algorithm>

#include "common/lanes.cuh"
#include "norm/api.h"
#include "quantize/cast.cuh"
#include "quantize/slots.cuh"

namespace distfp8 {

constexpr int kMostRowThreads = 512;

// Roundings are spelled out, so that every kernel gets the same bits. Only LayerNorm is `Centered`.
template <bool Centered>
__device__ float to_unit(float x, float mean, float rstd) {
  return __fmul_rn(Centered ? __fsub_rn(x, mean) : x, rstd);
}

template <bool Centered>
__device__ float from_unit(float unit, float weight, float bias) {
  return Centered ? __fmaf_rn(unit, weight, bias) : __fmul_rn(unit, weight);
}

__device__ inline float rstd_of(float squares, float per_column, float eps) {
  return rsqrtf(squares * per_column + eps);
}

// The correction makes the mean of a constant row exact.
__device__ inline float mean_of(float total, float width, float per_column) {
  const float mean = total * per_column, corrected = fmaf(fmaf(-mean, width, total), per_column, mean);
  return corrected == corrected ? corrected : mean;
}

// Zeros past the end. Out of line, since it is long and rare.
static __device__ __noinline__ Pack<float> widened(Address data, Type type, int64_t width, int64_t column) {
  Values values;
  const auto load = [&](auto element) {
    unpack(Reader<decltype(element)>(Matrix{data, type, 1, width, 0}).clipped(0, column), values);
  };
  type == Type::bfloat16 ? load(__nv_bfloat16{}) : type == Type::float16 ? load(__half{}) : load(float{});
  Pack<float> pack;
  memcpy(pack.words, values, sizeof(values));
  return pack;
}

// A thread's packs of a weight or a bias. If they are whole and of x's type, as is usual, their loads start here and
// are in flight together with whatever comes before `finish`.
template <class T, int Packs>
class ParameterLoad {
  static constexpr Type kType =
      sizeof(T) == 4 ? Type::float32 : std::is_same_v<T, __half> ? Type::float16 : Type::bfloat16;

 public:
  __device__ ParameterLoad(Address data, Type type, int64_t width, int64_t first, int step)
      : data_(data), type_(type), width_(width), first_(first), step_(step),
        started_(data && type == kType && data % alignof(Pack<T>) == 0 && first + (Packs - 1) * step + kPack <= width) {
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      if (started_) packs_[p] = *in_global<Pack<T>>(data + (first + p * step) * sizeof(T));
    }
  }

  // Adding -0 changes nothing.
  __device__ void finish(Values (&values)[Packs], float offset = -0.f) const {
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      started_ ? unpack(packs_[p], values[p]) : unpack(widened(data_, type_, width_, first_ + p * step_), values[p]);
#pragma unroll
      for (int j = 0; j < kPack; ++j) values[p][j] = __fadd_rn(values[p][j], offset);
    }
  }

 private:
  const Address data_;
  const Type type_;
  const int64_t width_, first_;
  const int step_;
  const bool started_;
  Pack<T> packs_[Packs] = {};
};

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
      const float sum = sum_of_lanes<32>(values[k]);
      if (threadIdx.x % 32 == 0) of_warp[turn_][k][threadIdx.x / 32] = sum;
    }
    __syncthreads();
    const unsigned warp = threadIdx.x % kWarps;
#pragma unroll
    for (int k = 0; k < Count; ++k) {
      values[k] = sum_of_lanes<kWarps>(warp < blockDim.x / 32 ? of_warp[turn_][k][warp] : 0.f);
    }
  }

  __device__ float operator()(float value) {
    float values[] = {value};
    (*this)(values);
    return values[0];
  }

 private:
  static constexpr int kWarps = kMostRowThreads / 32;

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
};

// The part of every row that is a thread's.
template <int Packs>
class RowShare {
  using Shape = RowShape<Packs>;

 public:
  __device__ explicit RowShare(int64_t width)
      : width_(width), left_(held(width - Shape::first() < Shape::kChunk ? width - Shape::first() : Shape::kChunk)) {}

  __device__ bool has(int p) const { return Shape::offset(p) < left_; }
  __device__ int count(int p) const { return min(left_ - Shape::offset(p), kPack); }

  __device__ void zero_outside(Values (&values)[Packs]) const {
    if (count(Packs - 1) == kPack) return;
#pragma unroll
    for (int p = 0; p < Packs; ++p) zero_from(count(p), values[p]);
  }

  // Rounds and writes it, in a dense matrix.
  template <class T>
  __device__ void store(T* out, int64_t row, const Values (&values)[Packs]) const {
    out += row * width_ + Shape::first();
#pragma unroll
    for (int p = 0; p < Packs; ++p) store_values(out + Shape::offset(p), count(p), values[p]);
  }

 private:
  const int64_t width_;
  const int left_;  // of the row from the thread's first column on, as far as it matters
};

// A block's next rows, on their way into shared memory. Each is one group of copies.
template <class T, int Packs, int Inputs>
class RowRing {
  using Shape = RowShape<Packs>;
  static constexpr int kDepth = sizeof(T) == 4 ? 1 : 2;
  using Store = Slots<T, kDepth * Inputs * Packs>;

 public:
  static constexpr int kBytesPerThread = Store::kBytesPerThread;

  // An input without data reads as zeros.
  __device__ RowRing(const Reader<T> (&inputs)[Inputs], const RowShare<Packs>& share, bool backwards)
      : inputs_(inputs), share_(share), slots_(threadIdx.x), step_(held(backwards ? -gridDim.x : gridDim.x)),
        row_(backwards ? inputs[0].rows - 1 - blockIdx.x : blockIdx.x) {
    bool regular = inputs[0].columns % kPack == 0;
#pragma unroll
    for (int n = 0; n < Inputs; ++n) regular &= inputs[n].aligned;
    regular_ = held(regular);
#pragma unroll
    for (int slot = 0; slot < kDepth * Inputs * Packs; ++slot) {
      if (!share.has(slot % Packs) || !inputs[slot / Packs % Inputs].data) slots_.put(slot, {});
    }
#pragma unroll 1
    for (int stage = 0; stage < kDepth; ++stage) fetch(stage, stage);
  }

  __device__ int64_t rows() const { return inputs_[0].rows; }
  __device__ int64_t row(int ahead = 0) const { return row_ + ahead * step_; }
  __device__ bool has_row(int ahead = 0) const { return uint64_t(row(ahead)) < uint64_t(rows()); }
  __device__ void await() const { await_copies<kDepth - 1>(); }
  __device__ void get(int n, int p, Values& values) const { unpack(slots_.get(slot(stage_, n, p)), values); }

  // The current row has been read.
  __device__ void advance() {
    fetch(stage_, kDepth);
    row_ += step_, stage_ ^= kDepth - 1;
  }

 private:
  __device__ static int slot(int stage, int n, int p) { return (stage * Inputs + n) * Packs + p; }

  __device__ void fetch(int stage, int ahead) const {
#pragma unroll
    for (int n = 0; n < Inputs; ++n) {
      const Reader<T>& input = inputs_[n];
      if (!has_row(ahead) || !input.data) continue;
      if (regular_) {
        const T* from = input.data + row(ahead) * input.stride + Shape::first();
#pragma unroll
        for (int p = 0; p < Packs; ++p) {
          if (share_.has(p)) slots_.fetch(slot(stage, n, p), from + Shape::offset(p));
        }
      } else {
#pragma unroll 1
        for (int p = 0; p < Packs && share_.has(p); ++p) {
          // As a matrix of its own, the pack is read without 64-bit comparisons, which would cost the loop registers.
          Reader<T> pack = input;
          pack.data += row(ahead) * input.stride + Shape::column(p), pack.rows = 1, pack.columns = share_.count(p);
          slots_.fetch_clipped(slot(stage, n, p), pack, 0, 0);
        }
      }
    }
    close_copies();
  }

  const Reader<T> (&inputs_)[Inputs];
  const RowShare<Packs>& share_;
  const Store slots_;
  const int step_;
  int64_t row_;
  int regular_;  // whether every pack is aligned, and whole or absent
  int stage_ = 0;
};

// Finds the statistics if they are missing. Then writes the values to `out`, or else does the job, which is to measure
// or to cast rows alone. Returns the number of blocks. A `second_pass` directly follows a first over the same rows.
int launch_norm_rows(const Matrix& x, const NormSpec& norm, Address out, const CastJob& job, bool second_pass,
                     const OnStream& on);

// For rows too wide for a block's registers.
void launch_wide_statistics(const Matrix& x, const NormSpec& norm, const OnStream& on);

// Whether a warp can take one row or more, in whole packs.
bool is_narrow(const Matrix& x);

void launch_narrow_norm(const Matrix& x, const NormSpec& norm, Address out, const OnStream& on);

// Returns the number of blocks, each of which leaves a row of `partial_sums`, and another if it is `centered`.
int64_t launch_narrow_norm_backward(const Matrix& x, const Matrix& grad, const NormSpec& norm, bool centered,
                                    Address dx, Address partial_sums, int64_t most_blocks, const OnStream& on);

constexpr int kForwardPacks = 4;

}  // namespace distfp8
