// Reads a torch tensor through DLPack's table of C functions, which needs no libtorch and calls no Python.
// While a plan is being built, it reads the `Buffer` that stands for one.
#pragma once

#include <pybind11/pybind11.h>

#include "common/plan.h"
#include "common/types.h"

namespace distfp8::tensors {

namespace py = pybind11;

// The shape and the strides belong to the tensor.
struct DLTensor {
  Address data;
  int32_t device_type, device, dimensions;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  Address address() const { return data + byte_offset; }
};

// The start of `DLPackExchangeAPI`, which stays as it is within a major version.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void (*owning_functions[3])();
  int (*view)(void* tensor, DLTensor* out);
};

inline const Exchange* find_exchange() {
  const py::capsule capsule = py::module_::import("torch").attr("Tensor").attr("__dlpack_c_exchange_api__");
  for (const Exchange* each = capsule.get_pointer<Exchange>(); each; each = each->older) {
    if (each->major == 1 && each->view) return each;
  }
  throw py::import_error("This version of torch does not offer DLPack 1, through which the kernels read tensors.");
}

// The statics here are filled under the GIL, since a static's own lock could deadlock with it. They are never freed.
inline DLTensor exchanged(py::handle tensor) {
  static const Exchange* exchange = nullptr;
  if (!exchange) exchange = find_exchange();
  DLTensor result;
  if (exchange->view(tensor.ptr(), &result) != 0) throw py::error_already_set();
  return result;
}

// A `Type`, or -1 if no kernel takes it.
inline int type_of(const DLTensor& seen) {
  enum { kFloat = 2, kBfloat = 4, kE4m3fn = 10, kE5m2 = 12 };  // `DLDataTypeCode`
  if (seen.code == kFloat && seen.bits == 32) return int(Type::float32);
  if (seen.code == kFloat && seen.bits == 16) return int(Type::float16);
  if (seen.code == kBfloat) return int(Type::bfloat16);
  return seen.code == kE4m3fn ? int(Type::float8_e4m3fn) : seen.code == kE5m2 ? int(Type::float8_e5m2) : -1;
}

// Of the first two dimensions. Those that it lacks have 0.
struct View {
  Address address;
  int device, type, dimensions;
  int64_t shape[2], strides[2];
};

inline View view(py::handle tensor) {
  if (plan::builder().is_none()) {
    const DLTensor seen = exchanged(tensor);
    View result = {seen.address(), seen.device, type_of(seen), seen.dimensions};
    for (int i = 0; i < 2 && i < seen.dimensions; ++i)
      result.shape[i] = seen.shape[i], result.strides[i] = seen.strides[i];
    return result;
  }
  // A tensor has no such method: a plan that kept its address would read it long after.
  const auto [address, device, type, shape, strides] =
      tensor.attr("for_launchers")().cast<std::tuple<Address, int, int, py::tuple, py::tuple>>();
  View result = {address, device, type, int(shape.size())};
  for (int i = 0; i < 2 && i < result.dimensions; ++i)
    result.shape[i] = shape[i].cast<int64_t>(), result.strides[i] = strides[i].cast<int64_t>();
  return result;
}

// 0 for None.
inline Address address(py::handle tensor) { return tensor.is_none() ? 0 : view(tensor).address; }

// Its rows are dense. None is a matrix without data.
inline Matrix matrix(py::handle tensor) {
  if (tensor.is_none()) return {};
  const View seen = view(tensor);
  if (seen.dimensions < 2) throw py::type_error("A matrix has 2 dimensions, not " + std::to_string(seen.dimensions));
  if (seen.type < 0) throw py::type_error("No kernel takes " + std::string(py::str(tensor.attr("dtype"))) + ".");
  return {seen.address, Type(seen.type), seen.shape[0], seen.shape[1], seen.strides[0]};
}

// The current stream of the tensor's device.
inline Stream stream(py::handle tensor) {
  static py::handle stream_of;
  if (!stream_of) stream_of = py::object(py::module_::import("torch._C").attr("_cuda_getCurrentRawStream")).release();
  const int device = view(tensor).device;
  return {device, stream_of(device).cast<Address>()};
}

// An argument that is a tensor or None in Python, and an address here.
struct Pointer {
  Address value;

  operator Address() const { return value; }
};

}  // namespace distfp8::tensors
