#pragma once

#include "common/casters.h"
#include "attention/api.h"

using namespace distfp8;

template <>
struct pybind11::detail::type_caster<Heads>
    : TupleCaster<Heads, Address, Type, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t> {};

template <>
struct pybind11::detail::type_caster<Turns> : TupleCaster<Turns, Address, int64_t, int, bool> {};

template <>
struct pybind11::detail::type_caster<Side> : TupleCaster<Side, int, Heads, Address, Turns> {};

template <>
struct pybind11::detail::type_caster<Visibility>
    : TupleCaster<Visibility, int, int, int, tensors::Pointer, tensors::Pointer, bool> {};

template <>
struct pybind11::detail::type_caster<Dropout> : TupleCaster<Dropout, uint64_t, uint32_t> {};

template <>
struct pybind11::detail::type_caster<AttentionPass>
    : TupleCaster<AttentionPass, std::vector<Heads>, std::vector<Heads>, std::vector<Address>, std::vector<Heads>,
                  Address, Address, int64_t, Address, bool> {};

inline void bind_attention(pybind11::module_& module) {
  def_launcher(module, "accumulate", accumulate);
  def_launcher(module, "measure_heads", measure_heads);
  def_launcher(module, "derive_factors", derive_factors);
  def_launcher(module, "quantize_heads", quantize_heads);
  def_launcher(module, "transpose_heads", transpose_heads);
  def_launcher(module, "summarize_queries", summarize_queries);
  module.def("attention_scratch_bytes", attention_scratch_bytes);
  def_launcher(module, "attend", attend);
}
