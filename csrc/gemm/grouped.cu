#include "gemm/grouped.cuh"
#include "gemm/launch.cuh"

namespace distfp8 {
namespace {

using namespace matmul;

// Layer z is the `height` rows that end at row z. A box that starts y rows into a layer has only height - y rows.
CUtensorMap ragged_map(const Matrix& m, int height) {
  const int bytes = m.type == Type::float32 ? 4 : m.type == Type::float16 || m.type == Type::bfloat16 ? 2 : 1;
  const Address before = m.data - height * m.stride * bytes;
  return tensor_map<3>(before, m.type, {m.columns, height, m.rows + 1}, {m.stride, m.stride}, height);
}

GroupedProblem grouped_problem(const Operand& a, const Operand& b, const Matrix& out, const Groups& groups) {
  GroupedProblem p = {problem_of(a, b, out.type)};
  p.table = GroupTable(groups), p.m = out.rows;
  return p;
}

void run(GroupedProblem& p, const Operand& a, const Operand& b, bool fast, int sm_margin, const OnStream& on) {
  launcher<GroupedProblem>(a, b, fast)(p, kNoGate, 0, sm_margin, on);
}

}  // namespace

void gemm_by_rows(Operand a, Operand b, Matrix out, Address bias, Groups groups, bool fast, int sm_margin,
                  Stream stream) {
  const OnStream on(stream);
  GroupedProblem p = grouped_problem(a, b, out, groups);
  p.a = ragged_map(with_usable_stride(a.values), kBlockRows), p.out = ragged_map(with_usable_stride(out), kWarpRows);
  p.b = tensor_map(with_usable_stride(b.values), kHalf, groups.count), p.bias = reinterpret_cast<const void*>(bias);
  p.b_scales_stride = b.block_rows ? p.steps * b.step_stride : 1;
  p.order = whole_tiles(p.table.most_pairs, ceil_div(p.n, kTileColumns), 1);
  run(p, a, b, fast, sm_margin, on);
}

void gemm_by_depth(Operand a, Operand b, Matrix out, Address addend, Groups groups, bool fast, int sm_margin,
                   Stream stream) {
  const OnStream on(stream);
  GroupedProblem p = grouped_problem(a, b, out, groups);
  p.a = tensor_map(with_usable_stride(a.values), kBlockRows, p.table.most_tiles);
  p.b = tensor_map(with_usable_stride(b.values), kHalf, p.table.most_tiles);
  set_output(p, with_usable_stride(out), addend, groups.count);
  p.order = whole_tiles(ceil_div(p.m, kTileRows), ceil_div(p.n, kTileColumns), groups.count);
  p.by_depth = true;
  run(p, a, b, true, sm_margin, on);
  p.long_groups = true;
  if (groups.rows > kShortTiles * kGroupTile) run(p, a, b, fast, sm_margin, on);
}

}  // namespace distfp8
