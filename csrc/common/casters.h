// Lets a Python tuple stand for a plain struct, field by field, which is quicker than building a bound object.
#pragma once

#include <pybind11/pybind11.h>

#include <tuple>

#include "common/plan.h"
#include "common/tensors.h"

namespace distfp8 {

using plan::def_launcher;

template <class Struct, class... Fields>
struct TupleCaster {
  PYBIND11_TYPE_CASTER(Struct, pybind11::detail::const_name("tuple"));

  bool load(pybind11::handle source, bool convert) {
    pybind11::detail::make_caster<std::tuple<Fields...>> fields;
    if (!fields.load(source, convert)) return false;
    value = std::apply([](auto... field) { return Struct{field...}; }, std::tuple<Fields...>(fields));
    return true;
  }
};

}  // namespace distfp8

namespace pybind11::detail {

template <>
struct type_caster<distfp8::Type> {
  PYBIND11_TYPE_CASTER(distfp8::Type, const_name("int"));

  bool load(handle source, bool) {
    value = distfp8::Type(source.cast<int>());
    return true;
  }
};

template <>
struct type_caster<distfp8::Stream> : distfp8::TupleCaster<distfp8::Stream, int, distfp8::Address> {
  // A tensor stands for the current stream of its device.
  bool load(handle source, bool convert) {
    if (PyTuple_Check(source.ptr())) return TupleCaster::load(source, convert);
    value = distfp8::tensors::stream(source);
    return true;
  }
};

template <>
struct type_caster<distfp8::Matrix>
    : distfp8::TupleCaster<distfp8::Matrix, distfp8::Address, distfp8::Type, int64_t, int64_t, int64_t> {
  // A tensor serves too.
  bool load(handle source, bool convert) {
    if (PyTuple_Check(source.ptr())) return TupleCaster::load(source, convert);
    value = distfp8::tensors::matrix(source);
    return true;
  }
};

template <>
struct type_caster<distfp8::tensors::Pointer> {
  PYBIND11_TYPE_CASTER(distfp8::tensors::Pointer, const_name("Tensor | None"));

  bool load(handle source, bool) {
    value = {distfp8::tensors::address(source)};
    return true;
  }
};

template <>
struct type_caster<distfp8::Lease>
    : distfp8::TupleCaster<distfp8::Lease, distfp8::Address, distfp8::Address, uint32_t, uint64_t> {};

template <>
struct type_caster<distfp8::Transfer>
    : distfp8::TupleCaster<distfp8::Transfer, distfp8::Address, distfp8::Address, int64_t, int, int, distfp8::Address,
                           distfp8::Address, int64_t> {};

template <>
struct type_caster<distfp8::Sending> : distfp8::TupleCaster<distfp8::Sending, int, int64_t, int, float> {};

}  // namespace pybind11::detail
