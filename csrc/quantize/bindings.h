#pragma once

#include "common/casters.h"
#include "quantize/api.h"

using namespace distfp8;

template <>
struct pybind11::detail::type_caster<ScaleSource> : TupleCaster<ScaleSource, Address, Address, float, bool> {};

inline void bind_quantize(pybind11::module_& module) {
  module.def("amax", amax);
  module.def("quantize", quantize);
  module.def("transpose", transpose);
  module.def("quantize_rows", quantize_rows);
  module.def("dequantize_rows", dequantize_rows);
  module.def("update_scales", update_scales);
}
