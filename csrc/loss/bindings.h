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
  def_launcher(module, "summarize_logits", summarize_logits);
  def_launcher(module, "conclude_loss", conclude_loss);
  def_launcher(module, "logit_gradient", logit_gradient);
}
