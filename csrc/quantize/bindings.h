#pragma once

#include "common/casters.h"
#include "groups/bindings.h"
#include "quantize/api.h"

using namespace distfp8;
using tensors::Pointer;

template <>
struct pybind11::detail::type_caster<ScaleRule> {
  PYBIND11_TYPE_CASTER(ScaleRule, const_name("int"));

  bool load(handle source, bool) {
    value = ScaleRule(source.cast<int>());
    return true;
  }
};

template <>
struct pybind11::detail::type_caster<CastTarget>
    : TupleCaster<CastTarget, Type, ScaleRule, Pointer, float, bool, Pointer, Pointer, Pointer, Pointer> {};

template <>
struct pybind11::detail::type_caster<CastJob> : TupleCaster<CastJob, CastTarget, Pointer, Pointer, Pointer> {};

inline void bind_quantize(pybind11::module_& module) {
  module.attr("MOST_SHARES") = kMostShares;
  def_launcher(module, "quantize", quantize);
  def_launcher(module, "quantize_stacked", quantize_stacked);
  def_launcher(module, "quantize_layers", quantize_layers);
  def_launcher(module, "quantize_groups", quantize_groups);
  def_launcher(module, "quantize_again", quantize_again);
  def_launcher(module, "transpose", transpose);
  def_launcher(module, "quantize_rows", quantize_rows);
  def_launcher(module, "dequantize_rows", dequantize_rows);
  def_launcher(module, "update_scales", update_scales);
}
