// distfp8._C
#include "attention/api.h"
#include "common/casters.h"
#include "dropout/api.h"
#include "gemm/api.h"
#include "quantize/api.h"

using namespace distfp8;

template <>
struct pybind11::detail::type_caster<ScaleSource> : TupleCaster<ScaleSource, Address, Address, float, bool> {};

template <>
struct pybind11::detail::type_caster<Operand> : TupleCaster<Operand, Matrix, Address, int> {};

template <>
struct pybind11::detail::type_caster<Gate> : TupleCaster<Gate, Lease, bool, int, int, int> {};

template <>
struct pybind11::detail::type_caster<Heads>
    : TupleCaster<Heads, Address, Type, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t> {};

PYBIND11_MODULE(_C, module) {
  module.def("amax", amax);
  module.def("quantize", quantize);
  module.def("transpose", transpose);
  module.def("quantize_rows", quantize_rows);
  module.def("dequantize_rows", dequantize_rows);
  module.def("accumulate", accumulate);
  module.def("update_scales", update_scales);
  module.def("gemm", gemm);
  module.def("has_gemm", has_gemm);
  module.def("dropout", dropout);
}
