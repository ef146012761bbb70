#pragma once

#include "activation/api.h"
#include "gemm/bindings.h"
#include "quantize/bindings.h"

template <>
struct pybind11::detail::type_caster<Gating> : TupleCaster<Gating, int, bool, float, float, float> {};

inline void bind_activation(pybind11::module_& module) {
  def_launcher(module, "activate", activate);
  def_launcher(module, "activate_backward", activate_backward);
  def_launcher(module, "quantize_activation", quantize_activation);
  def_launcher(module, "quantize_activation_backward", quantize_activation_backward);
  def_launcher(module, "activate_routed", activate_routed);
  def_launcher(module, "quantize_routed", quantize_routed);
  def_launcher(module, "quantize_routed_backward", quantize_routed_backward);
  def_launcher(module, "gemm_swiglu",
               +[](Operand a, Operand b, Matrix y, Pointer bias, bool fast, int sm_margin, CastJob job, Stream stream) {
                 gemm_swiglu(a, b, y, bias, fast, sm_margin, job, stream);
               });
  def_launcher(module, "gemm_swiglu_backward",
               +[](Operand a, Operand b, Matrix y, Pointer product, int sm_margin, CastTarget recomputed, CastJob job,
                   Stream stream) { gemm_swiglu_backward(a, b, y, product, sm_margin, recomputed, job, stream); });
}
