#include "activation/api.h"
#include "activation/swiglu.cuh"
#include "gemm/launch.cuh"

namespace distfp8 {
namespace {

using namespace matmul;

SwigluProblem swiglu_problem(const Operand& a, const Operand& b, const Matrix& y, const CastJob& job,
                             const OnStream& on) {
  if (y.type != Type::bfloat16 || y.columns % kTileColumns || a.block_rows || b.block_rows ||
      b.values.type != Type::float8_e4m3fn) {
    throw std::invalid_argument("SwiGLU in the GEMM needs BF16 halves that are multiples of 128 wide, an E4M3 weight "
                                "and one scale for each operand");
  }
  SwigluProblem p = {problem_of(a, b, y.type)};
  p.target = job.target, p.record = job.record;
  if (job.target.rule == ScaleRule::measure) clear_total(job.record, on);
  return p;
}

// Each half of a matrix's columns as a layer.
CUtensorMap halves_of(Address data, Type type, const Matrix& y, int box_rows) {
  return tensor_map<3>(data, type, {y.columns / 2, y.rows, 2}, {y.columns, y.columns / 2}, box_rows);
}

}  // namespace

void gemm_swiglu(Operand a, Operand b, Matrix y, Address bias, bool fast, int sm_margin, CastJob job, Stream stream) {
  const OnStream on(stream);
  SwigluProblem p = swiglu_problem(a, b, y, job, on);
  const int64_t width = y.columns / 2;
  p.out = tensor_map(with_usable_stride(y), kWarpRows, 1), p.bias = reinterpret_cast<const void*>(bias);
  p.pairs_halves = true;
  if (job.target.rows) p.rows = tensor_map({job.target.rows, job.target.type, y.rows, width, width}, kWarpRows, 1);
  const auto run = fast ? launch<Formats::e4m3_e4m3, Sums::fast, Activating<Sums::fast>>
                        : launch<Formats::e4m3_e4m3, Sums::promoted, Activating<Sums::promoted>>;
  run(p, kNoGate, 0, sm_margin, on);
}

void gemm_swiglu_backward(Operand a, Operand b, Matrix y, Address product, int sm_margin, CastTarget recomputed,
                          CastJob job, Stream stream) {
  const OnStream on(stream);
  SwigluProblem p = swiglu_problem(a, b, y, job, on);
  const int64_t width = y.columns / 2, height = round_up(y.rows, kRowAlignment);
  p.addend = halves_of(y.data, y.type, y, kGroupRows), p.addend_boxes = 4, p.addend_pairs = 1;
  p.recomputed = recomputed;
  if (const CastTarget& to = job.target; to.rule == ScaleRule::measure) {
    p.out = tensor_map({product, y.type, y.rows, width, width}, kWarpRows, 1);
  } else {
    p.out = p.rows = halves_of(to.rows, to.type, y, kWarpRows);
    p.columns = tensor_map({to.columns, to.type, width, height, height}, kStrip, 2);
    p.recomputed_columns = tensor_map({recomputed.columns, recomputed.type, width, height, height}, kStrip, 1);
  }
  const auto run = a.values.type == Type::float8_e5m2
                       ? launch<Formats::e5m2_e4m3, Sums::promoted, Differentiating<Type::float8_e5m2>>
                       : launch<Formats::e4m3_e4m3, Sums::promoted, Differentiating<Type::float8_e4m3fn>>;
  run(p, kNoGate, 0, sm_margin, on);
}

}  // namespace distfp8
