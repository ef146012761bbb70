// distfp8._C
#include <pybind11/stl.h>

#include "attention/bindings.h"
#include "dropout/bindings.h"
#include "gemm/bindings.h"
#include "quantize/bindings.h"
#include "rope/bindings.h"

PYBIND11_MODULE(_C, module) {
  bind_attention(module);
  bind_dropout(module);
  bind_gemm(module);
  bind_quantize(module);
  bind_rope(module);
}
