#pragma once

#include "common/casters.h"
#include "rope/api.h"

using namespace distfp8;

template <>
struct pybind11::detail::type_caster<HeadsShape> : TupleCaster<HeadsShape, int64_t, int64_t, int> {};

template <>
struct pybind11::detail::type_caster<StridedHeads>
    : TupleCaster<StridedHeads, Address, Type, int, int, int64_t, int64_t, int64_t, int64_t> {};

template <>
struct pybind11::detail::type_caster<Angles>
    : TupleCaster<Angles, Address, int64_t, int, int64_t, int64_t, Address, int64_t, int64_t> {};

template <>
struct pybind11::detail::type_caster<HeadNorms> : TupleCaster<HeadNorms, Address, Address, Type, float, bool> {};

inline void bind_rope(pybind11::module_& module) {
  def_launcher(module, "move_heads", move_heads);
  def_launcher(module, "norm_and_rotate", norm_and_rotate);
  module.def("norm_and_rotate_scratch", norm_and_rotate_scratch);
  def_launcher(module, "norm_and_rotate_backward", norm_and_rotate_backward);
  def_launcher(module, "tabulate_rope", tabulate_rope);
}
