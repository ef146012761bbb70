#pragma once

#include "activation/api.h"
#include "quantize/bindings.h"

inline void bind_activation(pybind11::module_& module) {
  module.def("activate", activate);
  module.def("activate_backward", activate_backward);
  module.def("quantize_activation", quantize_activation);
  module.def("quantize_activation_backward", quantize_activation_backward);
}
