// The norm as the quantizer's prologue, and the choice of passes.
#include "norm/row.cuh"
#include "quantize/quantizer.cuh"

namespace distfp8 {

// Of known statistics.
template <class T, bool Centered>
struct NormPrologue : PrologueOf<T, 1> {
  static constexpr bool kYieldsSms = true, kShort = true;
  static constexpr int kMostBlocksPerSm = Centered ? 3 : 4;  // the bias takes registers
  NormSpec norm;

  struct Function {
    Values weight[1], bias[1];
    float statistic;    // lanes 0 to 7 hold the rstd of the thread's rows, and lanes 8 to 15 their means
    int rows, columns;  // of the thread's that lie within the matrix

    __device__ void operator()(int i, const Pack<T> (&packs)[1], Values (&outputs)[1]) const {
      const float rstd = __shfl_sync(~0u, statistic, i, kLanes);
      const float mean = Centered ? __shfl_sync(~0u, statistic, kPack + i, kLanes) : 0.f;
      Values& values = outputs[0];
      unpack(packs[0], values);
#pragma unroll
      for (int j = 0; j < kPack; ++j)
        values[j] = from_unit<Centered>(to_unit<Centered>(values[j], mean, rstd), weight[0][j], bias[0][j]);
      if (i >= rows || columns < kPack) zero_from(i < rows ? columns : 0, values);
    }
  };

  __device__ Function at(const Tile& tile) const {
    Function function = {};
    function.rows = count_within(tile.row(0), tile.rows);
    function.columns = count_within(tile.column(), tile.columns);
    const int i = tile.x % kPack, which = Centered ? tile.x / kPack : 0;
    if (i < function.rows) function.statistic = in_global<float>(norm.statistics)[which * tile.rows + tile.row(i)];
    using Load = ParameterLoad<T, 1>;
    const Load bias(Centered ? norm.bias : 0, norm.bias_type, tile.columns, tile.column(), 0);
    Load(norm.weight, norm.weight_type, tile.columns, tile.column(), 0).finish(function.weight, norm.zero_centered);
    if constexpr (Centered) bias.finish(function.bias);
    return function;
  }
};

void quantize_norm(Matrix x, NormSpec norm, CastJob job, Stream stream) {
  const OnStream on(stream);
  const ScaleRule rule = job.target.rule;
  if (!norm.has_statistics && x.columns > RowShape<kForwardPacks>::kChunk) {
    launch_wide_statistics(x, norm, on);
    norm.has_statistics = true;
  }
  const bool measures = !norm.has_statistics;
  if (measures) {
    const bool by_rows = job.target.rows && !job.target.columns && !job.sums && rule != ScaleRule::squares;
    const bool two_passes = !by_rows || rule == ScaleRule::own_amax;
    if (two_passes) job.target.shares = launch_norm_rows(x, norm, 0, begin_measuring(job, on), false, on);
    if (rule == ScaleRule::measure) return;
    // A second pass by rows finds the same statistics again sooner than it could load them.
    if (by_rows) return void(launch_norm_rows(x, norm, 0, job, two_passes, on));
  }
  const auto by_tiles = [&](const auto& prologue) {
    if (measures) launch_cast(prologue, job, {}, Measured::before, norm.margin, on);
    else run_quantizer(prologue, job, on, {}, norm.margin);
  };
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    if (norm.bias) by_tiles(NormPrologue<T, true>{{{Reader<T>(x)}}, norm});
    else by_tiles(NormPrologue<T, false>{{{Reader<T>(x)}}, norm});
  });
}

}  // namespace distfp8
