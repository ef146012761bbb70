// userbuffers._C
#include <pybind11/stl.h>

#include "common/casters.h"
#include "userbuffers/api.h"
#include "userbuffers/steps.h"

using namespace distfp8;

template <>
struct pybind11::detail::type_caster<Part> : TupleCaster<Part, int, int, int, int64_t> {};

PYBIND11_MODULE(_C, module) {
  plan::bind_steps(module);
  module.def("allocate", allocate);
  module.def("deallocate", deallocate);
  module.def("export_memory",
             [](Address memory, int device) { return pybind11::bytes(export_memory(memory, device)); });
  module.def("map_memory", map_memory);
  module.def("unmap_memory", unmap_memory);
  module.def("has_peer_atomics", has_peer_atomics);
  def_launcher(module, "push_by_kernel", push_by_kernel);
  def_launcher(module, "push_by_copy_engine", push_by_copy_engine);
  def_launcher(module, "announce", announce);
  def_launcher(module, "await_messages", await_messages);
  def_launcher(module, "await_counting", await_counting);
  def_launcher(module, "release", release);
  def_launcher(module, "maximum", maximum);
  pybind11::class_<Event, std::shared_ptr<Event>>(module, "Event", pybind11::module_local()).def(pybind11::init<int>());
  def_launcher(module, "record_event", record_event);
  def_launcher(module, "wait_event", wait_event);
  def_launcher(module, "copy_bytes", copy_bytes);
  module.def("new_watch", new_watch);
  module.def("begin_wait", begin_wait);
  module.def("end_wait", end_wait);
  def_launcher(module, "sum_rows", sum_rows);
  def_launcher(module, "encode_rows", encode_rows);
  def_launcher(module, "decode_rows", decode_rows);
}
