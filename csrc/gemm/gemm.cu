#include <algorithm>
#include <atomic>

#include "gemm/api.h"
#include "gemm/kernel.cuh"

namespace distfp8 {
namespace matmul {
namespace {

constexpr int kBand = 8;
// Below this many output columns, FP8 rows take longer to cross NVLink than to multiply.
constexpr int kLinkBoundColumns = 2048;
constexpr int kMaxDevices = 64;

Order order_of(int m, int n, int clusters, const Gate& gate) {
  Order order = {int(ceil_div(m, kTileRows)), int(ceil_div(n, kTileColumns)) / gate.parts, gate.parts, kBand, 0, 0};
  const int tiles = order.rows * order.columns * order.parts, last_wave = tiles % clusters;
  // Where the link sets the pace, narrow tiles halve the work that is left when the last chunk comes.
  const bool link_bound = gate.waits && n < kLinkBoundColumns;
  order.whole = 2 * last_wave <= clusters || link_bound ? tiles - last_wave : tiles;
  if (gate.lease.lane) {
    // A tile across the edge of the first chunk comes last if it would wait, and first if it is waited for.
    const int first = gate.first_chunk * gate.rows_per_chunk;
    order.first_row = gate.waits ? ceil_div(first, kTileRows) : first / kTileRows;
    order.band = std::clamp(gate.rows_per_chunk / kTileRows, 1, kBand);
  }
  return order;
}

template <Formats F, Sums Mode>
void launch(Problem& problem, const Gate& gate, int sm_margin, int device, const OnQueue& on) {
  const auto kernel = gemm_kernel<F, Mode>;
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeClusterDimension},
                                      {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {kCluster, 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {kCluster, kThreads, sizeof(Shared), on.stream, attributes, 1};
  static std::atomic<int> resident[kMaxDevices];
  int clusters = resident[device % kMaxDevices];
  if (clusters == 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)), "gemm");
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "gemm");
    resident[device % kMaxDevices] = clusters;
  }
  clusters = std::max<int>(1, clusters - ceil_div(sm_margin, kCluster));
  problem.order = order_of(problem.m, problem.n, clusters, gate);
  config.gridDim = kCluster * std::min(clusters, problem.order.size());
  // Blocks that start early hold their SMs while they wait, and a transfer may need those.
  problem.early = !gate.lease.lane && sm_margin == 0;
  config.numAttrs += problem.early;
  check(cudaLaunchKernelEx(&config, kernel, problem), "gemm");
}

template <Formats F>
auto launcher(Sums sums) {
  switch (sums) {
    case Sums::fast: return launch<F, Sums::fast>;
    case Sums::promoted: return launch<F, Sums::promoted>;
    case Sums::scaled_halves: return launch<F, Sums::scaled_halves>;
    default: return launch<F, Sums::scaled_columns>;
  }
}

Scales scales_of(const Operand& x) {
  const auto data = reinterpret_cast<const float*>(x.scale_inv);
  return {data, x.step_stride, uint32_t(x.block_stride), x.block_rows == kHalf ? 7 : 0};
}

}  // namespace
}  // namespace matmul

// Code that the driver compiles from the PTX of an older target has no wgmma.
bool has_gemm(int device) {
  const OnQueue on({device, 0});
  cudaFuncAttributes built;
  check(cudaFuncGetAttributes(&built, matmul::gemm_kernel<wgmma::Formats::e4m3_e4m3, matmul::Sums::fast>), "gemm");
  return built.binaryVersion == 90 && built.ptxVersion == 90;
}

void gemm(Operand a, Operand b, Matrix out, Address bias, Address addend, bool fast, int sm_margin, Gate gate,
          Queue queue) {
  using namespace matmul;
  const bool a_e5m2 = a.values.type == Type::float8_e5m2, b_e5m2 = b.values.type == Type::float8_e5m2;
  if (a_e5m2 && b_e5m2) throw std::invalid_argument("gemm: at most one operand may be E5M2");
  if (a.values.columns != b.values.columns) {
    throw std::invalid_argument("gemm: the operands' rows are " + std::to_string(a.values.columns) + " and " +
                                std::to_string(b.values.columns) + " long");
  }
  for (Matrix* m : {&a.values, &b.values, &out}) {
    if (m->rows == 1) m->stride = m->columns;  // a lone row's stride may be anything, but TMA checks it
  }
  const OnQueue on(queue);
  const bool gated = gate.lease.lane != 0;
  Problem problem = {tensor_map(a.values, kBlockRows), tensor_map(b.values, kHalf),
                     tensor_map(out, kWarpRows, gate.parts)};
  problem.m = out.rows, problem.n = b.values.rows, problem.steps = ceil_div(a.values.columns, kDepth);
  problem.a_scales = scales_of(a), problem.b_scales = scales_of(b);
  problem.bias = reinterpret_cast<const void*>(bias), problem.out_type = out.type;
  if (addend) {
    problem.addend = tensor_map({addend, out.type, out.rows, out.columns, out.stride}, kGroupRows, gate.parts);
    problem.addend_boxes = out.type == Type::float32 ? 4 : 2;
  }
  problem.flags = Flags(gate.lease), problem.waits = gated && gate.waits, problem.counts = gated && !gate.waits;
  problem.rows_per_chunk = gate.rows_per_chunk, problem.local_chunk = gate.first_chunk;
  const Sums sums = b.block_rows == 1              ? Sums::scaled_columns
                    : a.block_rows || b.block_rows ? Sums::scaled_halves
                    : fast                         ? Sums::fast
                                                   : Sums::promoted;
  const auto launch = a_e5m2   ? launcher<Formats::e5m2_e4m3>(sums)
                      : b_e5m2 ? launcher<Formats::e4m3_e5m2>(sums)
                               : launcher<Formats::e4m3_e4m3>(sums);
  launch(problem, gate, sm_margin, queue.device, on);
}

}  // namespace distfp8
