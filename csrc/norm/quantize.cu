// The norm as the quantizer's producer, and the choice of passes.
#include "norm/row.cuh"
#include "quantize/quantizer.cuh"

namespace distfp8 {

// Of known statistics.
template <class T>
struct NormProducer : ProducerOf<T, 1> {
  static constexpr bool kYieldsSms = true;
  NormSpec norm;

  struct Function {
    Values weight, bias;
    float held;  // lanes 0 to 7 hold the rstd of the thread's rows, and lanes 8 to 15 their means
    int rows, columns;  // of the thread's that lie within the matrix

    __device__ void operator()(int i, const Pack<T> (&packs)[1], Values (&outputs)[1]) const {
      const float rstd = __shfl_sync(~0u, held, i, kLanes), mean = __shfl_sync(~0u, held, kPack + i, kLanes);
      Values& values = outputs[0];
      unpack(packs[0], values);
#pragma unroll
      for (int j = 0; j < kPack; ++j) values[j] = from_unit(to_unit(values[j], mean, rstd), weight[j], bias[j]);
      if (i >= rows || columns < kPack) zero_from(i < rows ? columns : 0, values);
    }
  };

  __device__ Function at(const Tile& tile) const {
    Function function;
    function.rows = columns_within(tile.row(0), tile.rows);
    function.columns = columns_within(tile.column(), tile.columns);
    const int i = tile.x % kPack, which = tile.x / kPack;
    const bool present = i < function.rows && (which == 0 || norm.bias);
    function.held = present ? in_global<const float>(norm.statistics)[which * tile.rows + tile.row(i)] : 0.f;
    load_weight(norm, tile.columns, tile.column(), function.weight);
#pragma unroll
    for (int j = 0; j < kPack; ++j) function.bias[j] = -0.f;
    if (norm.bias) load_parameter(norm.bias, norm.bias_type, tile.columns, tile.column(), function.bias);
    return function;
  }
};

void quantize_norm(Matrix x, NormSpec norm, CastJob job, Queue queue) {
  const OnQueue on(queue);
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
  with_float_type(x.type, [&](auto element) {
    using T = decltype(element);
    const NormProducer<T> producer = {{{Reader<T>(x)}}, norm};
    measures ? launch_cast(producer, job, {}, true, norm.margin, on) : run_quantizer(producer, job, on, {}, norm.margin);
  });
}

}  // namespace distfp8
