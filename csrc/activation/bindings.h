#pragma once

#include "activation/api.h"
#include "gemm/bindings.h"
#include "quantize/bindings.h"

inline void bind_activation(pybind11::module_& module) {
  module.def("activate", activate);
  module.def("activate_backward", activate_backward);
  module.def("quantize_activation", quantize_activation);
  module.def("quantize_activation_backward", quantize_activation_backward);
  module.def("gemm_swiglu", [](Operand a, Operand b, Matrix y, Pointer bias, bool fast, int sm_margin, CastJob job,
                               Queue queue) { gemm_swiglu(a, b, y, bias, fast, sm_margin, job, queue); });
  module.def("gemm_swiglu_backward",
             [](Operand a, Operand b, Matrix y, Pointer product, int sm_margin, CastTarget recomputed, CastJob job,
                Queue queue) { gemm_swiglu_backward(a, b, y, product, sm_margin, recomputed, job, queue); });
}
