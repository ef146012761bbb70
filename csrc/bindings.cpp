// distfp8._C
#include <pybind11/stl.h>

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

template <>
struct pybind11::detail::type_caster<Side> : TupleCaster<Side, int, Heads, Address> {};

template <>
struct pybind11::detail::type_caster<Visibility> : TupleCaster<Visibility, int, int, int, Address, Address, bool> {};

template <>
struct pybind11::detail::type_caster<Dropout> : TupleCaster<Dropout, uint64_t, uint32_t> {};

template <>
struct pybind11::detail::type_caster<AttentionPass>
    : TupleCaster<AttentionPass, std::vector<Heads>, std::vector<Heads>, std::vector<Address>, std::vector<Heads>,
                  Address, Address, int64_t, Address, bool> {};

PYBIND11_MODULE(_C, module) {
  module.def("amax", amax);
  module.def("quantize", quantize);
  module.def("transpose", transpose);
  module.def("quantize_rows", quantize_rows);
  module.def("dequantize_rows", dequantize_rows);
  module.def("accumulate", accumulate);
  module.def("measure_heads", measure_heads);
  module.def("derive_factors", derive_factors);
  module.def("quantize_heads", quantize_heads);
  module.def("transpose_heads", transpose_heads);
  module.def("summarize_queries", summarize_queries);
  module.def("attention_scratch_bytes", attention_scratch_bytes);
  module.def("attend", attend);
  module.def("update_scales", update_scales);
  module.def("gemm", gemm);
  module.def("has_gemm", has_gemm);
  module.def("dropout", dropout);
}
