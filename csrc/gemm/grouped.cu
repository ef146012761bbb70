#include "gemm/grouped.cuh"
#include "gemm/launch.cuh"

namespace distfp8 {
namespace {

using namespace matmul;

// In these maps each layer starts one row after the last, and has the height of a box. So a box that starts y rows into
// a layer has y rows less. Here layer z ends at row z.
CUtensorMap ragged_stores(const Matrix& m) {
  const Address before = m.data - kWarpRows * m.stride * (m.type == Type::float32 ? 4 : 2);
  return tensor_map<3>(before, m.type, {m.columns, kWarpRows, m.rows + 1}, {m.stride, m.stride}, kWarpRows);
}

// A map for loads must start in mapped memory, so here layer z starts at row z. Loading zeros saves power.
CUtensorMap ragged_loads(const Matrix& m) {
  const int64_t height = std::min<int64_t>(m.rows, kBlockRows);
  return tensor_map<3>(m.data, m.type, {m.columns, height, m.rows - height + 1}, {m.stride, m.stride}, kBlockRows);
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
  p.a = ragged_loads(with_usable_stride(a.values)), p.out = ragged_stores(with_usable_stride(out));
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
