#pragma once

#include "common/casters.h"
#include "gemm/api.h"

using namespace distfp8;

// From a `Plane`.
template <>
struct pybind11::detail::type_caster<Operand> {
  PYBIND11_TYPE_CASTER(Operand, const_name("Plane"));

  bool load(handle source, bool) {
    if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != 2) return false;
    const handle data = PyTuple_GET_ITEM(source.ptr(), 0), scale_inv = PyTuple_GET_ITEM(source.ptr(), 1);
    const tensors::View scales = tensors::view(scale_inv);
    value = {tensors::matrix(data), scales.address(), 0, 0, 0};
    if (scales.dimensions == 2) {
      value.block_rows = scales.shape[1] == value.values.rows ? 1 : 128;
      value.step_stride = scales.strides[0], value.block_stride = scales.strides[1];
    }
    return true;
  }
};

template <>
struct pybind11::detail::type_caster<Gate> : TupleCaster<Gate, Lease, bool, int, int, int> {
  bool load(handle source, bool convert) {
    value = {{}, false, 1, 0, 1};
    return source.is_none() || TupleCaster::load(source, convert);
  }
};

inline void bind_gemm(pybind11::module_& module) {
  module.def("gemm", [](Operand a, Operand b, Matrix out, tensors::Pointer bias, tensors::Pointer addend, bool fast,
                        int sm_margin, Gate gate, Queue queue) {
    gemm(a, b, out, bias, addend, fast, sm_margin, gate, queue);
  });
  module.def("has_gemm", has_gemm);
}
