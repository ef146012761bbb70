#include "gemm/launch.cuh"

namespace distfp8 {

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
  const OnStream on(stream);
  Problem problem = problem_of(a, b, out.type);
  problem.m = out.rows, problem.bias = reinterpret_cast<const void*>(bias);
  set_output(problem, with_usable_stride(out), addend, gate.parts);
  if (transfers.empty()) return launcher<Problem>(a, b, fast)(problem, gate, 0, sm_margin, on);
  PushingProblem pushing = {problem, Push(gate.lease, transfers, gate.sending, 1, kCluster)};
  launcher<PushingProblem>(a, b, fast)(pushing, gate, pushing.push.blocks() / kCluster, sm_margin, on);
}

}  // namespace distfp8
