#pragma once

#include "common/casters.h"
#include "dropout/api.h"

using namespace distfp8;

inline void bind_dropout(pybind11::module_& module) {
  def_launcher(module, "dropout", dropout);
}
