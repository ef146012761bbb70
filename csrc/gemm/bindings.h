#pragma once

#include "common/casters.h"
#include "gemm/api.h"
#include "groups/bindings.h"

using namespace distfp8;

// From a `QuantizedMatrix`.
template <>
struct pybind11::detail::type_caster<Operand> {
  PYBIND11_TYPE_CASTER(Operand, const_name("QuantizedMatrix"));

  bool load(handle source, bool) {
    if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != 3) return false;
    const tuple fields = reinterpret_borrow<tuple>(source);
    const tensors::View scales = tensors::view(fields[1]);
    value = {tensors::matrix(fields[0]), scales.address, fields[2].cast<int>(), 0, 0};
    if (value.block_rows) value.step_stride = scales.strides[0], value.block_stride = scales.strides[1];
    return true;
  }
};

template <>
struct pybind11::detail::type_caster<Gate> : TupleCaster<Gate, Lease, bool, int, int, int, Sending> {
  bool load(handle source, bool convert) {
    value = {{}, false, 0, 0, 1};
    return source.is_none() || TupleCaster::load(source, convert);
  }
};

inline void bind_gemm(pybind11::module_& module) {
  def_launcher(module, "gemm",
               +[](Operand a, Operand b, Matrix out, tensors::Pointer bias, tensors::Pointer addend, bool fast,
                   int sm_margin, Gate gate, std::vector<Transfer> transfers, Stream stream) {
                 gemm(a, b, out, bias, addend, fast, sm_margin, gate, std::move(transfers), stream);
               });
  def_launcher(module, "gemm_by_rows", gemm_by_rows);
  def_launcher(module, "gemm_by_depth", gemm_by_depth);
  def_launcher(module, "gemm_by_library", gemm_by_library);
  pybind11::class_<LibraryGemm>(module, "LibraryGemm", pybind11::module_local())
      .def(pybind11::init<Address, Matrix, Matrix, Matrix, bool, bool, int>())
      .def("workspace_bytes", &LibraryGemm::workspace_bytes);
  module.def("find_cublas", find_cublas);
  module.def("has_gemm", has_gemm);
}
