#include "activation/routed.cuh"

namespace distfp8 {

void quantize_routed(Matrix x, int activation, Address weights, Groups groups, CastJob job, Stream stream) {
  const OnStream on(stream);
  const auto cast = [&](const auto& prologue) { run_quantizer(routed(prologue, weights, 0, groups), job, on); };
  with_activation<ActivationPrologue>(activation, cast, x);
}

void quantize_routed_backward(Matrix x, Matrix grad, int activation, Address weights, Address partial_dots,
                              Address dots, Groups groups, CastTarget recomputed, CastJob job, Stream stream) {
  const OnStream on(stream);
  const auto cast = [&](const auto& prologue) {
    run_quantizer(routed(prologue, weights, partial_dots, groups), job, on, recomputed);
  };
  with_activation<ActivationGradientPrologue>(activation, cast, x, grad);
  if (dots) add_up_rows(partial_dots, ceil_div(grad.columns, kTile), x.rows, dots, 0, Type::float32, on);
}

}  // namespace distfp8
