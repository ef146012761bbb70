// From a GEMM's operands to its kernel's arguments and its launch.
#pragma once

#include <algorithm>
#include <atomic>

#include "gemm/api.h"
#include "gemm/epilogue.cuh"
#include "gemm/kernel.cuh"

namespace distfp8::matmul {

constexpr int kBand = 8;
// Below this many output columns, FP8 rows take longer to cross NVLink than to multiply.
constexpr int kLinkBoundColumns = 2048;
constexpr int kMaxDevices = 64;
constexpr Gate kNoGate = {{}, false, 0, 0, 1};

inline Order order_of(const Problem& p, int clusters, const Gate& gate) {
  const int rows = ceil_div(p.m, kTileRows), columns = ceil_div(p.n, kTileColumns) / gate.parts;
  const int tiles = rows * columns * gate.parts, last_wave = tiles % clusters;
  // Where the link sets the pace, narrow tiles halve the work that is left when the last chunk comes.
  const bool link_bound = gate.waits && p.n < kLinkBoundColumns, adjacent = !p.pairs_halves;
  const int whole = adjacent && (2 * last_wave <= clusters || link_bound) ? tiles - last_wave : tiles;
  int first_row = 0, band = kBand;
  if (gate.rows_per_chunk) {
    // A tile across the edge of the first chunk comes last if it would wait, and first if it is waited for.
    const int first = gate.first_chunk * gate.rows_per_chunk;
    first_row = gate.waits ? ceil_div(first, kTileRows) : first / kTileRows;
    band = std::clamp(gate.rows_per_chunk / kTileRows, 1, kBand);
  }
  return {rows, columns, gate.parts, band, first_row, whole, adjacent ? kTileColumns : kHalf};
}

inline Order whole_tiles(int rows, int columns, int parts) {
  return {rows, columns, parts, kBand, 0, rows * columns * parts, kTileColumns};
}

inline Scales scales_of(const Operand& x) {
  const auto data = reinterpret_cast<const float*>(x.scale_inv);
  return {data, x.step_stride, uint32_t(x.block_stride), x.block_rows == kHalf ? 7 : 0};
}

// A lone row's stride may be anything, but TMA checks it.
inline Matrix with_usable_stride(Matrix m) {
  if (m.rows == 1) m.stride = m.columns;
  return m;
}

// With no output, bias or addend yet.
inline Problem problem_of(const Operand& a, const Operand& b, Type out_type) {
  if (a.values.columns != b.values.columns) {
    throw std::invalid_argument("gemm: the operands' rows are " + std::to_string(a.values.columns) + " and " +
                                std::to_string(b.values.columns) + " long");
  }
  Problem p = {tensor_map(with_usable_stride(a.values), kBlockRows), tensor_map(with_usable_stride(b.values), kHalf)};
  p.m = a.values.rows, p.n = b.values.rows, p.steps = ceil_div(a.values.columns, kDepth);
  p.a_scales = scales_of(a), p.b_scales = scales_of(b), p.out_type = out_type;
  return p;
}

// `out` is the first of so many layers, and so is the addend.
inline void set_output(Problem& p, const Matrix& out, Address addend, int layers) {
  p.out = tensor_map(out, kWarpRows, layers);
  if (!addend) return;
  p.addend = tensor_map({addend, out.type, out.rows, out.columns, out.stride}, kGroupRows, layers);
  p.addend_boxes = out.type == Type::float32 ? 4 : 2;
}

template <Formats F, Sums Mode, class Epilogue>
void launch(typename Epilogue::Job& p, const Gate& gate, int pushers, int sm_margin, const OnStream& on) {
  const auto kernel = gemm_kernel<F, Mode, Epilogue>;
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeClusterDimension},
                                      {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {kCluster, 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {kCluster, kThreads, sizeof(Shared), on.stream, attributes, 1};
  static std::atomic<int> resident[kMaxDevices];
  int clusters = resident[on.device % kMaxDevices];
  if (clusters == 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)), "gemm");
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "gemm");
    resident[on.device % kMaxDevices] = clusters;
  }
  const bool gated = gate.rows_per_chunk != 0;
  p.flags = Flags(gate.lease), p.waits = gated && gate.waits, p.counts = gated && !gate.waits;
  p.rows_per_chunk = gate.rows_per_chunk, p.local_chunk = gate.first_chunk;
  // A gather's pushers end early, and clusters that have been waiting then take their SMs.
  clusters = std::max<int>(1, clusters - ceil_div(sm_margin, kCluster) - (p.counts ? pushers : 0));
  if (!Epilogue::Job::kGrouped) p.order = order_of(p, clusters, gate);
  clusters = std::min(clusters, p.order.size);
  config.gridDim = kCluster * (clusters + pushers);
  CounterPair& counters = counters_of(on);
  p.counters = counters.sets + counters.turn, p.clusters = clusters;
  // Blocks that start early hold their SMs while they wait, and whatever the margin is for may need those.
  p.early = sm_margin == 0;
  config.numAttrs += p.early;
  check(cudaLaunchKernelEx(&config, kernel, p), "gemm");
  counters.turn ^= 1;
}

template <Formats F, class Job>
auto launcher(Sums sums) {
  switch (sums) {
    case Sums::fast: return launch<F, Sums::fast, Storing<Sums::fast, Job>>;
    case Sums::promoted: return launch<F, Sums::promoted, Storing<Sums::promoted, Job>>;
    case Sums::scaled_halves: return launch<F, Sums::scaled_halves, Storing<Sums::scaled_halves, Job>>;
    default: return launch<F, Sums::scaled_columns, Storing<Sums::scaled_columns, Job>>;
  }
}

// The launch of the kernel that stores these operands' product.
template <class Job>
auto launcher(const Operand& a, const Operand& b, bool fast) {
  const bool a_e5m2 = a.values.type == Type::float8_e5m2, b_e5m2 = b.values.type == Type::float8_e5m2;
  if (a_e5m2 && b_e5m2) throw std::invalid_argument("gemm: at most one operand may be E5M2");
  const Sums sums = b.block_rows == 1              ? Sums::scaled_columns
                    : a.block_rows || b.block_rows ? Sums::scaled_halves
                    : fast                         ? Sums::fast
                                                   : Sums::promoted;
  if (!b_e5m2) return a_e5m2 ? launcher<Formats::e5m2_e4m3, Job>(sums) : launcher<Formats::e4m3_e4m3, Job>(sums);
  if constexpr (std::is_same_v<Job, PushingProblem>) {
    throw std::invalid_argument("gemm: one that sends needs an E4M3 weight");
  } else {
    return launcher<Formats::e4m3_e5m2, Job>(sums);
  }
}

}  // namespace distfp8::matmul
