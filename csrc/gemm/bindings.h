#pragma once

#include "common/casters.h"
#include "gemm/api.h"

using namespace distfp8;

template <>
struct pybind11::detail::type_caster<Operand> : TupleCaster<Operand, Matrix, Address, int, int64_t, int64_t> {};

template <>
struct pybind11::detail::type_caster<Gate> : TupleCaster<Gate, Lease, bool, int, int, int> {
  bool load(handle source, bool convert) {
    value = {{}, false, 1, 0, 1};
    return source.is_none() || TupleCaster::load(source, convert);
  }
};

inline void bind_gemm(pybind11::module_& module) {
  module.def("gemm", gemm);
  module.def("has_gemm", has_gemm);
}
