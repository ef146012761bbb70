#pragma once

#include "attention/bindings.h"
#include "scored/api.h"

template <>
struct pybind11::detail::type_caster<PerScore> : TupleCaster<PerScore, Address, int64_t, int64_t, int64_t, int64_t> {};

template <>
struct pybind11::detail::type_caster<Places> : TupleCaster<Places, Address, int64_t> {};

template <>
struct pybind11::detail::type_caster<Terms>
    : TupleCaster<Terms, PerScore, PerScore, PerScore, PerScore, Places, Places, Address, bool, bool, bool, float,
                  float> {};

template <>
struct pybind11::detail::type_caster<ScoredPass>
    : TupleCaster<ScoredPass, std::vector<Heads>, std::vector<Heads>, std::vector<Heads>, Address, Address> {};

inline void bind_scored(pybind11::module_& module) { def_launcher(module, "attend_scored", attend_scored); }
