// The quantizer: cast, transpose, amax and column sums in one pass over whatever a prologue makes (see feed.cuh).
#pragma once

#include "common/grid.cuh"
#include "quantize/feed.cuh"
#include "quantize/sums.cuh"

namespace distfp8 {

// The choices that a tile's loop over its rows branches on.
struct CastChoices {
  bool rows, columns, recomputed, sums, record, strips, power_of_two;
  Type type, recomputed_type;

  __device__ static CastChoices of(const CastJob& job, const CastTarget& again) {
    const CastTarget& to = job.target;
    return {to.rows != 0, to.columns != 0, again.columns != 0, job.sums != 0, job.record != 0,
            to.rule == ScaleRule::strips, to.power_of_two, to.type, again.type};
  }

  __device__ static CastChoices busiest(Type type) {
    return {true, true, true, false, false, true, true, type, Type::float8_e4m3fn};
  }

  __device__ static CastChoices only_columns() {
    return {false, true, false, false, false, true, false, Type::float8_e4m3fn, Type::float8_e4m3fn};
  }
};

// The backward casts saved inputs in this way. It moves so few bytes that a kernel with any choice left to make would
// be bound by its instructions.
inline bool wants_only_columns(const CastJob& job) {
  const CastTarget& to = job.target;
  return to.columns && !to.rows && !job.sums && !job.record && to.type == Type::float8_e4m3fn &&
         to.rule != ScaleRule::squares;
}

// What a block does with one tile. With blocks of scales, the prologue runs twice: three tiles of FP32 results fit
// nowhere, and the columns' scales need all of the tile first.
template <class Prologue, bool Blocked, bool OnlyColumns>
class TileCast {
  static constexpr int kOutputs = Prologue::kOutputs, kParts = Prologue::kParts;
  using Outputs = Values[kOutputs];

 public:
  __device__ TileCast(const Prologue& prologue, const CastJob& job, const CastTarget& recomputed, const Tile& tile)
      : prologue_(prologue), job_(job), recomputed_(recomputed), tile_(tile), feed_(prologue, tile) {}

  // Raises `largest` to this thread's amax, if that is recorded.
  __device__ void run(float& largest) {
    const auto produce = prologue_.at(tile_);
    if constexpr (Blocked) find_block_scales(produce);
    else find_whole_scales();

    // Both planes in strips come close to the issue rate, so they get loops in which the choices are constants.
    constexpr Type e4m3 = Type::float8_e4m3fn, e5m2 = Type::float8_e5m2;
    constexpr bool kRecomputes = kOutputs > kParts;
    const CastChoices asked = choices();
    const bool busiest = Blocked && asked.rows && asked.columns && asked.strips && asked.power_of_two && !asked.sums &&
                         !asked.record && (!kRecomputes || (asked.recomputed && asked.recomputed_type == e4m3));
    Values sums[kParts] = {};
    if (!busiest) cast_rows(produce, asked, sums, largest);
    else if (asked.type == e4m3) cast_rows(produce, CastChoices::busiest(e4m3), sums, largest);
    else cast_rows(produce, CastChoices::busiest(e5m2), sums, largest);
    if constexpr (Blocked) store_strip_scales();
    if (asked.columns || asked.recomputed) store_columns();
    if (asked.sums) store_sums(sums);
  }

 private:
  __device__ const CastTarget& target(int o) const { return o < kParts ? job_.target : recomputed_; }
  __device__ int64_t width(int o) const { return (o < kParts ? kParts : 1) * tile_.columns; }
  __device__ int64_t left(int o) const { return (o < kParts ? o : 0) * tile_.columns + tile_.left; }
  __device__ int rows_within() const { return count_within(tile_.row(0), tile_.rows); }
  __device__ bool has_sums_and_scales() const { return Prologue::kGrouped || tile_.top < tile_.rows; }
  __device__ bool in_strips(int o) const { return OnlyColumns || target(o).rule == ScaleRule::strips; }

  __device__ CastChoices choices() const {
    return OnlyColumns ? CastChoices::only_columns() : CastChoices::of(job_, recomputed_);
  }

  __device__ static void add(const Outputs& outputs, Values (&sums)[kParts]) {
#pragma unroll
    for (int k = 0; k < kParts * kPack; ++k) sums[k / kPack][k % kPack] += outputs[k / kPack][k % kPack];
  }

  template <class Produce>
  __device__ __forceinline__ void cast_rows(const Produce& produce, const CastChoices choices, Values (&sums)[kParts],
                                            float& largest) {
    const int64_t stride = padded(width(0));
    const int height = choices.rows && tile_.column() < padded(tile_.columns) ? rows_within() : 0;
    uint8_t* row = in_global<uint8_t>(job_.target.rows + tile_.row(0) * stride + tile_.column());
    feed_.template each_row<OnlyColumns>(produce, [&](int i, Outputs& outputs) {
      if (choices.sums) add(outputs, sums);
#pragma unroll
      for (int o = 0; o < kParts; ++o) {
        if (choices.record) largest = largest_of(outputs[o], largest);
        const uint2 bytes = cast_part(choices, o, i, outputs[o]);
        if (i < height) *reinterpret_cast<uint2*>(row + o * tile_.columns) = bytes;
      }
      if (kOutputs > kParts && choices.recomputed) {
        constexpr int o = kOutputs - 1;
        turn_inf_to_nan(outputs[o]);
        feed_.keep(o, i, to_bytes(outputs[o], scales_[o], choices.recomputed_type));
      }
      row += stride;
    });
  }

  // Keeps the bytes of the columns, and returns those of the rows.
  __device__ __forceinline__ uint2 cast_part(const CastChoices& choices, int o, int i, Values& values) {
    const bool strips = Blocked && choices.strips;
    turn_inf_to_nan(values);
    uint2 bytes = {};
    if (!strips || choices.columns) bytes = to_bytes(values, scales_[o], choices.type);
    if (choices.columns) feed_.keep(o, i, bytes);
    if (!strips || !choices.rows) return bytes;
    const float amax = largest_in_strip(largest_of(values));
    const ScalePair pair = scale_from_amax(amax, choices.type, job_.target.epsilon, choices.power_of_two);
    if (tile_.x == i) strip_inverses_[o] = pair.inverse;
    return to_bytes(values, {pair.scale}, choices.type);
  }

  __device__ void find_whole_scales() {
    const float scale = whole_scale(job_.target);
#pragma unroll
    for (int o = 0; o < kOutputs; ++o)
      scales_[o][0] = o < kParts ? scale : recomputed_.columns ? whole_scale(recomputed_) : 0.f;
  }

  // A square's scale is that of each of its columns.
  template <class Produce>
  __device__ void find_block_scales(const Produce& produce) {
    if (in_strips(0) && !choices().columns && !choices().recomputed) return;
    __shared__ uint32_t table[kOutputs][kPack][kLanes];  // of column 8 x + j at [j][x]: its amax, and then its scale
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      if (tile_.y < kPack) table[o][tile_.y][tile_.x] = 0;
    }
    __syncthreads();
    Outputs largest = {};
    feed_.template each_row<OnlyColumns>(produce, [&](int, const Outputs& outputs) {
#pragma unroll
      for (int k = 0; k < kOutputs * kPack; ++k) {
        float& most = largest[k / kPack][k % kPack];
        most = max_keeping_nan(most, fabsf(outputs[k / kPack][k % kPack]));
      }
    });
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) pool_columns(tile_, largest[o], !in_strips(o), table[o]);
    __syncthreads();
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      const int column = threadIdx.x % kTile;
      if (threadIdx.x / kTile != o % 2) continue;
      uint32_t& entry = table[o][column % kPack][column / kPack];
      const ScalePair pair = scale_from_amax(__uint_as_float(entry), target(o));
      entry = __float_as_uint(pair.scale);
      store_block_scale(o, column, pair.inverse);
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kOutputs * kPack; ++k)
      scales_[k / kPack][k % kPack] = __uint_as_float(table[k / kPack][k % kPack][tile_.x]);
  }

  __device__ void store_block_scale(int o, int column, float inverse) const {
    const CastTarget& to = target(o);
    if (!has_sums_and_scales() || tile_.left + column >= tile_.columns) return;
    const int64_t down = tile_.down, across = left(o) / kTile;
    if (in_strips(o)) {
      if (to.columns) in_global<float>(to.column_scales)[down * width(o) + left(o) + column] = inverse;
    } else if (column == 0) {
      if (to.rows) in_global<float>(to.scale_inv)[across * ceil_div(tile_.rows, kTile) + down] = inverse;
      if (to.columns) in_global<float>(to.column_scales)[down * ceil_div(width(o), kTile) + across] = inverse;
    }
  }

  __device__ void store_strip_scales() const {
    if (!in_strips(0) || !choices().rows || tile_.x >= rows_within() || tile_.left >= tile_.columns) return;
#pragma unroll
    for (int o = 0; o < kParts; ++o)
      in_global<float>(job_.target.scale_inv)[left(o) / kTile * tile_.height + tile_.row(tile_.x)] = strip_inverses_[o];
  }

  // Each thread transposes the 8 x 8 from across the diagonal, so that 16 threads write 128 adjacent bytes.
  __device__ void store_columns() const {
    __syncthreads();  // every `keep` comes before `mirrored`
    constexpr bool kByTile = Prologue::kGrouped;
    const int64_t stride = kByTile ? kTile : padded(tile_.rows), offset = (kByTile ? 0 : tile_.top) + tile_.x * kPack;
    const int lines = offset < stride ? count_within(tile_.left + tile_.y * kPack, tile_.columns) : 0;
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      if (!target(o).columns) continue;
      uint2 bytes[kPack], turned[kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i) bytes[i] = feed_.mirrored(o, i);
      transpose_8x8(bytes, turned);
      const int64_t first = (kByTile ? tile_.down * width(o) : 0) + left(o) + tile_.y * kPack;
      uint8_t* line = in_global<uint8_t>(target(o).columns) + first * stride + offset;
#pragma unroll
      for (int j = 0; j < kPack; ++j, line += stride) {
        if (j < lines) *reinterpret_cast<uint2*>(line) = turned[j];
      }
    }
  }

  __device__ void store_sums(const Values (&sums)[kParts]) const {
    static_assert(kParts * kTile <= kTileThreads);
    float* table = reinterpret_cast<float*>(dynamic_shared());  // [kParts][kLanes][kTile]
    __syncthreads();                                            // the slots have been read
#pragma unroll
    for (int k = 0; k < kParts * kPack; ++k)
      table[(k / kPack * kLanes + tile_.y) * kTile + tile_.x * kPack + k % kPack] = sums[k / kPack][k % kPack];
    __syncthreads();
    const int o = threadIdx.x / kTile, column = threadIdx.x % kTile;
    if (o >= kParts || !has_sums_and_scales() || tile_.left + column >= tile_.columns) return;
    float sum = 0;
#pragma unroll
    for (int y = 0; y < kLanes; ++y) sum += table[(o * kLanes + y) * kTile + column];
    in_global<float>(job_.partial_sums)[tile_.down * width(0) + left(o) + column] = sum;
  }

  const Prologue& prologue_;
  const CastJob& job_;
  const CastTarget& recomputed_;
  const Tile& tile_;
  const Feed<Prologue> feed_;
  float scales_[kOutputs][Blocked ? kPack : 1] = {};
  float strip_inverses_[kParts] = {};  // lane x has that of the thread's row x
};

// This thread's amax, in every `step`th tile.
template <class Prologue>
__device__ float measure_tiles(const Prologue& prologue, const TileOrder& order, unsigned first, unsigned step) {
  float largest[Prologue::kParts] = {};
#pragma unroll 1
  for (unsigned turn = first; turn < order.count; turn += step) {
    const Tile tile = prologue.placed(order[turn]);
    const Feed<Prologue> feed(prologue, tile);
    const auto raise = [&](int, const auto& outputs) {
#pragma unroll
      for (int o = 0; o < Prologue::kParts; ++o) largest[o] = largest_of(outputs[o], largest[o]);
    };
    if constexpr (Prologue::kMeasuresApart) feed.each_row(prologue.measured_at(tile), raise);
    else feed.each_row(prologue.at(tile), raise);
  }
  return max_keeping_nan(largest[0], largest[Prologue::kParts - 1]);
}

template <class Prologue>
__global__ void __launch_bounds__(kTileThreads, Feed<Prologue>::kBlocksPerSm)
    measure_kernel(const __grid_constant__ Prologue prologue, const __grid_constant__ CastJob job,
                   const TileOrder order) {
  follow_previous_kernel();
  report_amax(prologue.job_of(job), measure_tiles(prologue, prologue.in_use(order), blockIdx.x, gridDim.x));
}

// Where a cast's source is measured. The kernel just `before` does not write the source, so loads need not await it.
enum class Measured { nowhere, before, in_each_block };

constexpr unsigned kFewTiles = 4;  // a block measures so many in the time of a launch

template <class Prologue, bool Blocked, bool OnlyColumns>
__global__ void __launch_bounds__(kTileThreads, Feed<Prologue>::kBlocksPerSm)
    cast_kernel(const __grid_constant__ Prologue prologue, const __grid_constant__ CastJob jobs,
                const __grid_constant__ CastTarget recomputed, const TileOrder at_most, const Measured measured) {
  if (measured != Measured::before) await_previous_kernel();
  const CastJob& job = prologue.job_of(jobs);
  const TileOrder& order = prologue.in_use(at_most);
  if (Prologue::kGrouped && blockIdx.x >= order.count) return await_previous_kernel();
  if (!Blocked && measured == Measured::in_each_block) {
    // Every block writes the same bits, to the only share.
    const uint32_t bits = __float_as_uint(largest_in_block(measure_tiles(prologue, order, 0, 1)));
    if (threadIdx.x == 0) *in_global<uint32_t>(job.target.value) = min(bits, kInfinityBits);
    __syncthreads();  // that write comes before `whole_scale`
  }
  float largest = 0;
  for (unsigned turn = blockIdx.x;; turn += gridDim.x) {
    const Tile tile = prologue.placed(order[turn]);
    const bool last = !Prologue::kYieldsSms || turn + gridDim.x >= order.count;
    TileCast<Prologue, Blocked, OnlyColumns> cast(prologue, job, recomputed, tile);
    await_previous_kernel();
    if (last) admit_next_kernel();  // any sooner, and it would fill the margin
    cast.run(largest);
    if (last) break;
    __syncthreads();  // this tile's shared memory has been read
  }
  if (!OnlyColumns) report_amax(job, largest);
}

template <class Prologue, bool Blocked>
auto cast_kernel_for(const CastJob& job) {
  constexpr bool kUnrolls = Prologue::kShort && sizeof(typename Prologue::Element) <= 2;
  return wants_only_columns(job) ? cast_kernel<Prologue, Blocked, kUnrolls> : cast_kernel<Prologue, Blocked, false>;
}

template <class Prologue>
void launch_cast(const Prologue& prologue, const CastJob& job, const CastTarget& recomputed, Measured measured,
                 int margin, const OnStream& on) {
  const bool blocked = in_blocks(job.target.rule);
  const auto chosen = blocked ? cast_kernel_for<Prologue, true>(job) : cast_kernel_for<Prologue, false>(job);
  const FittedKernel kernel(chosen, kTileThreads, Feed<Prologue>::kSharedBytes, on);
  const bool backwards = measured == Measured::nowhere && runs_backwards(job.target.rule);
  const TileOrder order = prologue.order(job.target.columns || recomputed.columns, backwards);
  const bool yields = Prologue::kYieldsSms && margin;
  const int64_t blocks = yields ? std::min<int64_t>(order.count, kernel.resident(margin)) : order.count;
  kernel.launch(dim3(blocks, prologue.layers()), prologue, job, recomputed, order, measured);
  if (job.sums) prologue.add_up(job, Prologue::kParts * order.columns, on);
}

// Every pass that a job needs.
template <class Prologue>
void run_quantizer(const Prologue& prologue, CastJob job, const OnStream& on, const CastTarget& recomputed = {},
                   int margin = 0) {
  const ScaleRule rule = job.target.rule;
  if (rule != ScaleRule::measure && rule != ScaleRule::own_amax)
    return launch_cast(prologue, job, recomputed, Measured::nowhere, margin, on);
  const TileOrder order = prologue.order(job.target.columns || recomputed.columns, true);
  if (rule == ScaleRule::own_amax && order.count <= kFewTiles) {
    job.target.shares = 1;
    return launch_cast(prologue, job, recomputed, Measured::in_each_block, margin, on);
  }
  const FittedKernel kernel(measure_kernel<Prologue>, kTileThreads, Feed<Prologue>::kSharedBytes, on);
  job.target.shares = std::min<int64_t>({order.count, kernel.resident(margin), kMostShares / prologue.layers()});
  kernel.launch(dim3(job.target.shares, prologue.layers()), prologue, begin_measuring(job, on), order);
  if (rule == ScaleRule::own_amax) launch_cast(prologue, job, recomputed, Measured::before, margin, on);
}

}  // namespace distfp8
