#pragma once

#include "norm/api.h"
#include "quantize/bindings.h"

template <>
struct pybind11::detail::type_caster<NormSpec>
    : TupleCaster<NormSpec, Address, Type, Address, Type, float, bool, Address, bool, int> {};

inline void bind_norm(pybind11::module_& module) {
  def_launcher(module, "normalize", normalize);
  def_launcher(module, "quantize_norm", quantize_norm);
  module.def("normalize_backward_scratch", normalize_backward_scratch);
  def_launcher(module, "normalize_backward", normalize_backward);
}
