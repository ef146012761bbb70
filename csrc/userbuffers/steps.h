// Runs a plan's steps, and describes the tensors that it was built for. userbuffers/plan.py has the other half.
#pragma once

#include <pybind11/stl.h>

#include <string>

#include "common/plan.h"
#include "common/tensors.h"

namespace distfp8::plan {

// All that a pass may depend on in its tensors, some of which may be None: device, dtype, layout and alignment.
inline py::bytes signature(const py::tuple& tensors) {
  thread_local std::vector<int64_t> words;
  words.clear();
  for (const py::handle tensor : tensors) {
    if (tensor.is_none()) {
      words.push_back(-1);
      continue;
    }
    const tensors::DLTensor seen = tensors::exchanged(tensor);
    int64_t facts = seen.device;
    for (const int fact : {seen.device_type, seen.dimensions, int(seen.code), int(seen.bits), int(seen.address() % 16)})
      facts = facts << 8 | fact;
    words.push_back(facts);
    words.insert(words.end(), seen.shape, seen.shape + seen.dimensions);
    words.insert(words.end(), seen.strides, seen.strides + seen.dimensions);
  }
  return py::bytes(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
}

class Steps {
 public:
  // A step is a launch, a slot to empty, or (function, arguments, places). Without arguments the function is given the
  // slots. If there are places, its result is a tensor for the first one's slot, and each place is a slot and its
  // offset into that tensor. A result is a slot, or -1 for None.
  Steps(const py::list& steps, size_t slots, std::vector<int> results) : slots_(slots), results_(std::move(results)) {
    steps_.reserve(steps.size());
    for (const py::handle given : steps) {
      Step& step = steps_.emplace_back();
      step.held = py::reinterpret_borrow<py::object>(given);
      if (PyCapsule_CheckExact(given.ptr())) {
        step.launch = py::reinterpret_borrow<py::capsule>(given).get_pointer<Launch>();
      } else if (PyLong_Check(given.ptr())) {
        step.emptied = given.cast<int>();
      } else {
        std::tie(step.function, step.arguments, step.places) = given.cast<std::tuple<py::handle, py::handle, Places>>();
      }
    }
  }

  py::tuple run(const py::tuple& inputs) const {
    py::list slots(slots_);
    std::vector<Address> addresses(slots_);
    for (size_t slot = 0; slot < slots_; ++slot) {
      PyObject* tensor = slot < inputs.size() ? PyTuple_GET_ITEM(inputs.ptr(), slot) : Py_None;
      PyList_SET_ITEM(slots.ptr(), slot, Py_NewRef(tensor));
      // A buffer's offset starts at its tensor's misalignment, so that a pass can see that.
      if (tensor != Py_None) addresses[slot] = tensors::exchanged(tensor).address() / 16 * 16;
    }
    for (const Step& step : steps_) {
      if (step.launch) {
        (*step.launch)(addresses.data());
      } else if (step.function) {
        const auto result = py::reinterpret_steal<py::object>(
            step.arguments.is_none() ? PyObject_CallOneArg(step.function.ptr(), slots.ptr())
                                     : PyObject_Call(step.function.ptr(), step.arguments.ptr(), nullptr));
        if (!result) throw py::error_already_set();
        if (step.places.empty()) continue;
        slots[step.places[0].first] = result;
        const Address start = tensors::exchanged(result).address();
        for (const auto& [slot, offset] : step.places) addresses[slot] = start + offset;
      } else {
        slots[step.emptied] = py::none();
      }
    }
    py::tuple results(results_.size());
    for (size_t i = 0; i < results_.size(); ++i) {
      PyObject* tensor = results_[i] < 0 ? Py_None : PyList_GET_ITEM(slots.ptr(), results_[i]);
      PyTuple_SET_ITEM(results.ptr(), i, Py_NewRef(tensor));
    }
    return results;
  }

 private:
  using Places = std::vector<std::pair<size_t, Address>>;

  struct Step {
    py::object held;  // owns the launch, or the function and its arguments
    Launch* launch = nullptr;
    py::handle function, arguments;
    Places places;
    int emptied = 0;
  };

  std::vector<Step> steps_;
  size_t slots_;
  std::vector<int> results_;
};

inline void bind_steps(py::module_& module) {
  module.def("signature", signature);
  py::class_<Steps>(module, "Steps", py::module_local())
      .def(py::init<const py::list&, size_t, std::vector<int>>())
      .def("run", &Steps::run);
}

}  // namespace distfp8::plan
