#include "gemm/epilogue.cuh"
#include "gemm/launch.cuh"

namespace distfp8 {
namespace matmul {
namespace {

template <Formats F, class Job>
auto launcher(Sums sums) {
  switch (sums) {
    case Sums::fast: return launch<F, Sums::fast, Storing<Sums::fast, Job>>;
    case Sums::promoted: return launch<F, Sums::promoted, Storing<Sums::promoted, Job>>;
    case Sums::scaled_halves: return launch<F, Sums::scaled_halves, Storing<Sums::scaled_halves, Job>>;
    default: return launch<F, Sums::scaled_columns, Storing<Sums::scaled_columns, Job>>;
  }
}

}  // namespace
}  // namespace matmul

// Code that the driver compiles from the PTX of an older target has no wgmma.
bool has_gemm(int device) {
  using namespace matmul;
  const OnStream on({device, 0});
  all_counters(device);
  cudaFuncAttributes built;
  check(cudaFuncGetAttributes(&built, gemm_kernel<Formats::e4m3_e4m3, Sums::fast, Storing<Sums::fast>>), "gemm");
  return built.binaryVersion == 90 && built.ptxVersion == 90;
}

void gemm(Operand a, Operand b, Matrix out, Address bias, Address addend, bool fast, int sm_margin, Gate gate,
          std::vector<Transfer> transfers, Stream stream) {
  using namespace matmul;
  const bool a_e5m2 = a.values.type == Type::float8_e5m2, b_e5m2 = b.values.type == Type::float8_e5m2;
  if (a_e5m2 && b_e5m2) throw std::invalid_argument("gemm: at most one operand may be E5M2");
  if (b_e5m2 && !transfers.empty()) throw std::invalid_argument("gemm: one that sends needs an E4M3 weight");
  const OnStream on(stream);
  out = with_usable_stride(out);
  Problem problem = problem_of(a, b, out.type);
  problem.m = out.rows;
  problem.out = tensor_map(out, kWarpRows, gate.parts), problem.bias = reinterpret_cast<const void*>(bias);
  if (addend) {
    problem.addend = tensor_map({addend, out.type, out.rows, out.columns, out.stride}, kGroupRows, gate.parts);
    problem.addend_boxes = out.type == Type::float32 ? 4 : 2;
  }
  const Sums sums = b.block_rows == 1              ? Sums::scaled_columns
                    : a.block_rows || b.block_rows ? Sums::scaled_halves
                    : fast                         ? Sums::fast
                                                   : Sums::promoted;
  if (!transfers.empty()) {
    PushingProblem pushing = {problem, Push(gate.lease, transfers, gate.sending, 1, kCluster)};
    const auto launch = a_e5m2 ? launcher<Formats::e5m2_e4m3, PushingProblem>(sums)
                               : launcher<Formats::e4m3_e4m3, PushingProblem>(sums);
    return launch(pushing, gate, pushing.push.blocks() / kCluster, sm_margin, on);
  }
  const auto launch = a_e5m2   ? launcher<Formats::e5m2_e4m3, Problem>(sums)
                      : b_e5m2 ? launcher<Formats::e4m3_e5m2, Problem>(sums)
                               : launcher<Formats::e4m3_e4m3, Problem>(sums);
  launch(problem, gate, 0, sm_margin, on);
}

}  // namespace distfp8
