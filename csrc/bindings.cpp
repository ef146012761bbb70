// distfp8._C
#include "common/casters.h"
#include "dropout/api.h"
#include "quantize/api.h"

using namespace distfp8;

template <>
struct pybind11::detail::type_caster<ScaleSource> : TupleCaster<ScaleSource, Address, Address, float, bool> {};

PYBIND11_MODULE(_C, module) {
  module.def("amax", amax);
  module.def("quantize", quantize);
  module.def("transpose", transpose);
  module.def("update_scales", update_scales);
  module.def("dropout", dropout);
}
