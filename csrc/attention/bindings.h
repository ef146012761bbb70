#pragma once

#include "common/casters.h"
#include "attention/half/api.h"

using namespace distfp8;

template <>
struct pybind11::detail::type_caster<Heads>
    : TupleCaster<Heads, Address, Type, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t> {};

template <>
struct pybind11::detail::type_caster<RopeTable> : TupleCaster<RopeTable, Address, int64_t, int, bool> {};

template <>
struct pybind11::detail::type_caster<Table> : TupleCaster<Table, Address, int64_t, int, int, int> {};

template <>
struct pybind11::detail::type_caster<Documents> : TupleCaster<Documents, Address, int> {};

template <>
struct pybind11::detail::type_caster<AttentionOperand>
    : TupleCaster<AttentionOperand, int, Heads, Documents, Address, RopeTable, bool, Address, int> {};

template <>
struct pybind11::detail::type_caster<Visibility>
    : TupleCaster<Visibility, int, int, int, tensors::Pointer, tensors::Pointer, bool> {};

template <>
struct pybind11::detail::type_caster<Dropout> : TupleCaster<Dropout, uint64_t, uint32_t, Address, bool> {};

template <>
struct pybind11::detail::type_caster<AttentionPass>
    : TupleCaster<AttentionPass, std::vector<Heads>, std::vector<Heads>, std::vector<Address>, std::vector<Heads>,
                  Address, Table, Address, int64_t, Address, bool> {};

template <>
struct pybind11::detail::type_caster<PerScore> : TupleCaster<PerScore, Address, int64_t, int64_t, int64_t, int64_t> {};

template <>
struct pybind11::detail::type_caster<Places> : TupleCaster<Places, Address, int64_t> {};

template <>
struct pybind11::detail::type_caster<ScoreMod>
    : TupleCaster<ScoreMod, PerScore, PerScore, PerScore, PerScore, Places, Places, Address, bool, bool, bool, bool,
                  float, float> {};

template <>
struct pybind11::detail::type_caster<HalfPass>
    : TupleCaster<HalfPass, Heads, Heads, Heads, Heads, Address, int64_t, Address, bool> {};

template <>
struct pybind11::detail::type_caster<WorkOrder> : TupleCaster<WorkOrder, int, int, int, bool> {};

template <>
struct pybind11::detail::type_caster<MovedRows> : TupleCaster<MovedRows, Address, Address, int64_t, int64_t> {};

inline void bind_attention(pybind11::module_& module) {
  def_launcher(module, "accumulate", accumulate);
  def_launcher(module, "add_sinks", add_sinks);
  def_launcher(module, "sink_gradients", sink_gradients);
  def_launcher(module, "measure_heads", measure_heads);
  def_launcher(module, "derive_scales", derive_scales);
  def_launcher(module, "quantize_heads", quantize_heads);
  def_launcher(module, "transpose_heads", transpose_heads);
  def_launcher(module, "summarize_queries", summarize_queries);
  module.def("attention_scratch_bytes", attention_scratch_bytes);
  def_launcher(module, "attend", attend);
  def_launcher(module, "attend_half", attend_half);
  module.def("half_scratch_bytes", half_scratch_bytes);
  def_launcher(module, "attend_half_backward", attend_half_backward);
  def_launcher(module, "sum_heads", sum_heads);
  def_launcher(module, "pack_tokens", pack_tokens);
  def_launcher(module, "move_rows", move_rows);
  def_launcher(module, "check_documents", check_documents);
}
