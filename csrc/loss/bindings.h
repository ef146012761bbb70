#pragma once

#include "common/casters.h"
#include "loss/api.h"

using namespace distfp8;

template <>
struct pybind11::detail::type_caster<Logits> : TupleCaster<Logits, Matrix, int, int64_t, Address> {};

template <>
struct pybind11::detail::type_caster<Summaries>
    : TupleCaster<Summaries, Address, int64_t, int64_t, int64_t, int64_t> {};

inline void bind_loss(pybind11::module_& module) {
  module.def("summarize_logits", summarize_logits);
  module.def("conclude_loss", conclude_loss);
  module.def("logit_gradient", logit_gradient);
}
