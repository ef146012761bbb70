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
  module.def("accumulate", accumulate);
  module.def("measure_heads", measure_heads);
  module.def("derive_factors", derive_factors);
  module.def("quantize_heads", quantize_heads);
  module.def("transpose_heads", transpose_heads);
  module.def("summarize_queries", summarize_queries);
  module.def("attention_scratch_bytes", attention_scratch_bytes);
  module.def("attend", attend);
}
