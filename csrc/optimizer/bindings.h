#pragma once

#include "common/casters.h"
#include "optimizer/api.h"

using namespace distfp8;

template <>
struct pybind11::detail::type_caster<AdamTensors>
    : TupleCaster<AdamTensors, Address, Address, Address, Address, Address, Address, int64_t> {};

template <>
struct pybind11::detail::type_caster<AdamTypes> : TupleCaster<AdamTypes, Type, Type, Type, Type, bool> {};

template <>
struct pybind11::detail::type_caster<AdamSettings>
    : TupleCaster<AdamSettings, double, double, double, double, double, bool, bool, Address, Address> {};

inline void bind_optimizer(pybind11::module_& module) {
  def_launcher(module, "adam", adam);
  def_launcher(module, "rescale", rescale);
}
