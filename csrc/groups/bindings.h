#pragma once

#include "common/casters.h"
#include "groups/api.h"

using namespace distfp8;
using tensors::Pointer;

template <>
struct pybind11::detail::type_caster<Groups> : TupleCaster<Groups, Pointer, int, int> {};

template <>
struct pybind11::detail::type_caster<Routes>
    : TupleCaster<Routes, Pointer, bool, int, int, int, int, int, bool, int, int, std::vector<int>> {};

template <>
struct pybind11::detail::type_caster<Placement>
    : TupleCaster<Placement, Pointer, Pointer, Pointer, Pointer, int, int> {};

template <>
struct pybind11::detail::type_caster<Rows> : TupleCaster<Rows, Pointer, int64_t, Pointer, int64_t, int64_t> {};

inline void bind_groups(pybind11::module_& module) {
  module.attr("MOST_CHUNKS") = kMostChunks;
  def_launcher(module, "tabulate_groups", tabulate_groups);
  def_launcher(module, "top_k", top_k);
  def_launcher(module, "count_routes", count_routes);
  def_launcher(module, "place_routes", place_routes);
  def_launcher(module, "take_rows", take_rows);
  def_launcher(module, "take_columns", take_columns);
  def_launcher(module, "sum_routes", sum_routes);
}
