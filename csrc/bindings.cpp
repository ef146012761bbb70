// distfp8._C
#include <pybind11/stl.h>

#include "activation/bindings.h"
#include "attention/bindings.h"
#include "dropout/bindings.h"
#include "gemm/bindings.h"
#include "groups/bindings.h"
#include "loss/bindings.h"
#include "norm/bindings.h"
#include "optimizer/bindings.h"
#include "quantize/bindings.h"
#include "rope/bindings.h"

PYBIND11_MODULE(_C, module) {
  bind_activation(module);
  bind_attention(module);
  bind_dropout(module);
  bind_gemm(module);
  bind_groups(module);
  bind_loss(module);
  bind_norm(module);
  bind_optimizer(module);
  bind_quantize(module);
  bind_rope(module);
}
