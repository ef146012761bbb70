// userbuffers._C
#include <pybind11/stl.h>

#include "common/casters.h"
#include "userbuffers/api.h"

using namespace distfp8;

template <>
struct pybind11::detail::type_caster<Transfer>
    : TupleCaster<Transfer, Address, Address, int64_t, int, int, Address, Address, int64_t> {};

template <>
struct pybind11::detail::type_caster<Part> : TupleCaster<Part, int, int, int, int64_t> {};

PYBIND11_MODULE(_C, module) {
  module.def("allocate", allocate);
  module.def("deallocate", deallocate);
  module.def("export_memory",
             [](Address memory, int device) { return pybind11::bytes(export_memory(memory, device)); });
  module.def("map_memory", map_memory);
  module.def("unmap_memory", unmap_memory);
  module.def("has_peer_atomics", has_peer_atomics);
  module.def("push_by_kernel", push_by_kernel);
  module.def("push_by_copy_engine", push_by_copy_engine);
  module.def("announce", announce);
  module.def("await_messages", await_messages);
  module.def("await_counting", await_counting);
  module.def("release", release);
  module.def("new_watch", new_watch);
  module.def("begin_wait", begin_wait);
  module.def("end_wait", end_wait);
  module.def("sum_rows", sum_rows);
  module.def("encode_rows", encode_rows);
  module.def("decode_rows", decode_rows);
}
