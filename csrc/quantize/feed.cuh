// Running a prologue over the tiles of a matrix.
#pragma once

#include "quantize/cast.cuh"
#include "quantize/slots.cuh"
#include "quantize/tile.cuh"

namespace distfp8 {

struct TileOrder {
  // Tiles are taken down bands of this many, so that those in flight write long runs of the transpose.
  static constexpr unsigned kBand = 8;
  int64_t rows, columns;
  unsigned down, across, count, band;
  uint64_t per_two_bands;  // 2^64 / their tiles, rounded up: a division would hold up every block's first load
  bool backwards;

  // An empty matrix still gets a tile, whose block writes the scale.
  TileOrder(int64_t rows, int64_t columns, bool transposes, bool backwards)
      : rows(rows), columns(columns),
        down(std::max<int64_t>(1, ceil_div(rows, kTile))), across(std::max<int64_t>(1, ceil_div(columns, kTile))),
        count(down * across), band(transposes ? kBand : 1),
        per_two_bands(UINT64_MAX / (2 * band * across) + 1), backwards(backwards) {}

  __device__ Tile operator[](unsigned turn) const {
    const unsigned index = backwards ? count - 1 - turn : turn;
    const unsigned first = unsigned(__umul64hi(2 * index, per_two_bands)) * band, within = index - first * across;
    const unsigned tall = min(band, down - first);
    const unsigned right = tall == 1 ? within : tall == kBand ? within / kBand : within / tall;
    return Tile(rows, columns, first + within - right * tall, right);
  }
};

// A prologue makes `Outputs` matrices from `Inputs`, all of one shape. The first `Parts` outputs lie side by side in
// the result, and one more is the recomputed one.
//
// Its `at(tile)` gives a function of (a row among the thread's 8, a pack of each input, the Values of each output),
// which all lanes call together. Outside the matrix the inputs are zeros, and the outputs must be too.
template <class T, int Inputs, int Outputs = 1, int Parts = 1>
struct PrologueOf {
  using Element = T;
  static constexpr int kInputs = Inputs, kOutputs = Outputs, kParts = Parts;
  static constexpr bool kYieldsSms = false;  // whether a cast's blocks can take several tiles, to honour a margin
  static constexpr bool kShort = false;      // whether its code is short enough to be repeated for each row
  static constexpr bool kGrouped = false;    // see grouped.cuh
  static constexpr bool kMeasuresApart = false;  // whether a pass that only measures calls `measured_at`
  static constexpr int kMostBlocksPerSm = 4;
  Reader<T> inputs[Inputs];

  TileOrder order(bool transposes, bool backwards) const {
    return TileOrder(inputs[0].rows, inputs[0].columns, transposes, backwards);
  }

  __device__ const TileOrder& in_use(const TileOrder& order) const { return order; }
  __device__ Tile placed(const Tile& tile) const { return tile; }

  // Matrices that one launch casts, each by its own row of blocks, and the job of this block's.
  unsigned layers() const { return 1; }
  __device__ const CastJob& job_of(const CastJob& job) const { return job; }

  void add_up(const CastJob& job, int64_t width, const OnStream& on) const {
    add_up_rows(job.partial_sums, ceil_div(inputs[0].rows, kTile), width, job.sums, 0, Type::float32, on);
  }

  // As a tile reads it.
  __device__ const Reader<T>& input(int n, const Tile&) const { return inputs[n]; }
};

// A tile's inputs. Once a row of them has been read for the last time, its slots can hold the row's FP8 bytes.
template <class Prologue>
class Feed {
  using T = typename Prologue::Element;
  static constexpr int kInputs = Prologue::kInputs;
  // Several FP32 tiles would not fit every GPU's shared memory, so those are read where they lie.
  static constexpr bool kStaged = kInputs * sizeof(T) <= 6;
  using Store = Slots<std::conditional_t<kStaged, T, uint8_t>, kInputs * kPack>;
  static_assert(Prologue::kOutputs <= kInputs);

 public:
  static constexpr int kSharedBytes = Store::kBytesPerThread * kTileThreads;
  static constexpr int kBlocksPerSm = std::min(Prologue::kMostBlocksPerSm, kStaged ? 200 * 1024 / kSharedBytes : 2);

  // Starts all the loads, as one group for each row.
  __device__ Feed(const Prologue& prologue, const Tile& tile)
      : prologue_(prologue), tile_(tile), slots_(place(tile.x, tile.y)) {
    if constexpr (kStaged) {
      bool whole = true;
#pragma unroll
      for (int n = 0; n < kInputs; ++n) whole &= prologue.input(n, tile).covers(tile.top + kTile, tile.left + kTile);
      whole ? fetch_whole() : fetch_clipped();
    }
  }

  // Calls `use` with the index and the outputs of each of the thread's rows.
  template <bool Unrolled = false, class Produce, class Use>
  __device__ void each_row(const Produce& produce, Use use) const {
#pragma unroll(Unrolled ? kPack : 1)
    for (int i = 0; i < kPack; ++i) {
      Pack<T> packs[kInputs];
      await_copies<kPack - 1>();
#pragma unroll
      for (int n = 0; n < kInputs; ++n) {
        if constexpr (kStaged) packs[n] = slots_.get(n * kPack + i);
        else packs[n] = prologue_.input(n, tile_).clipped(tile_.row(i), tile_.column());
      }
      close_copies();  // makes the next row the one awaited, and keeps these reads ahead of `keep`
      Values outputs[Prologue::kOutputs];
      produce(i, packs, outputs);
      use(i, outputs);
    }
  }

  __device__ void keep(int output, int i, uint2 bytes) const { *kept(tile_.x, tile_.y, output, i) = bytes; }

  // What the thread across the diagonal kept. A barrier must come between.
  __device__ uint2 mirrored(int output, int i) const { return *kept(tile_.y, tile_.x, output, i); }

 private:
  // The XOR, and the choice of a slot's half, spread a half-warp over all banks on both sides of the diagonal.
  __device__ static unsigned place(unsigned x, unsigned y) { return y * kLanes + (x ^ y); }

  __device__ static uint2* kept(unsigned x, unsigned y, int output, int i) {
    return reinterpret_cast<uint2*>(Store(place(x, y)).piece(output * kPack + i)) + (x ^ y) / 8;
  }

  __device__ void fetch_whole() const {
    const T* from[kInputs];
#pragma unroll
    for (int n = 0; n < kInputs; ++n)
      from[n] = prologue_.input(n, tile_).data + tile_.row(0) * prologue_.inputs[n].stride + tile_.column();
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
#pragma unroll
      for (int n = 0; n < kInputs; ++n) slots_.fetch(n * kPack + i, from[n]), from[n] += prologue_.inputs[n].stride;
      close_copies();
    }
  }

  __device__ void fetch_clipped() const {
#pragma unroll 1
    for (int i = 0; i < kPack; ++i) {
#pragma unroll
      for (int n = 0; n < kInputs; ++n)
        slots_.fetch_clipped(n * kPack + i, prologue_.input(n, tile_), tile_.row(i), tile_.column());
      close_copies();
    }
  }

  const Prologue& prologue_;
  const Tile& tile_;
  const Store slots_;
};

}  // namespace distfp8
