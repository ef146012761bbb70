// Reads a torch tensor through its Python attributes, which needs no libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <array>

#include "common/types.h"

namespace distfp8::tensors {

namespace py = pybind11;

// The statics here are never freed, since the interpreter may be gone by then.
inline PyObject* interned(const char* text) { return PyUnicode_InternFromString(text); }

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Of a shape or of strides.
struct Sizes {
  py::object tuple;

  int count() const { return int(PyTuple_Size(tuple.ptr())); }

  int64_t operator[](int i) const {
    PyObject* item = PyTuple_GetItem(tuple.ptr(), i);
    if (!item) throw py::error_already_set();
    return PyLong_AsLongLong(item);
  }
};

inline Sizes shape(py::handle tensor) {
  static PyObject* const name = interned("shape");
  return {checked(PyObject_GetAttr(tensor.ptr(), name))};
}

inline Sizes strides(py::handle tensor) {
  static PyObject* const name = interned("stride");
  return {checked(PyObject_CallMethodNoArgs(tensor.ptr(), name))};
}

// 0 for None.
inline Address address(py::handle tensor) {
  static PyObject* const name = interned("data_ptr");
  return tensor.is_none() ? 0 : PyLong_AsSize_t(checked(PyObject_CallMethodNoArgs(tensor.ptr(), name)).ptr());
}

inline Type type(py::handle tensor) {
  static PyObject* const name = interned("dtype");
  static std::array<PyObject*, 5> known;  // filled under the GIL; a static's own lock could deadlock with it
  if (!known.back()) {
    int i = 0;
    for (const char* each : {"float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"})
      known[i++] = py::object(py::module_::import("torch").attr(each)).release().ptr();
  }
  const py::object dtype = checked(PyObject_GetAttr(tensor.ptr(), name));
  for (size_t i = 0; i < known.size(); ++i) {
    if (dtype.ptr() == known[i]) return Type(i);
  }
  throw py::type_error("No kernel takes " + std::string(py::str(dtype)) + ".");
}

// Its rows are dense. None is a matrix without data.
inline Matrix matrix(py::handle tensor) {
  if (tensor.is_none()) return {};
  const Sizes sizes = shape(tensor);
  return {address(tensor), type(tensor), sizes[0], sizes[1], strides(tensor)[0]};
}

// An argument that is a tensor or None in Python, and an address here.
struct Pointer {
  Address value;

  operator Address() const { return value; }
};

}  // namespace distfp8::tensors
