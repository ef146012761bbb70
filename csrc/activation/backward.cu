#include "activation/prologues.cuh"

namespace distfp8 {

void activate_backward(Matrix x, Matrix grad, int activation, Address out, Stream stream) {
  const OnStream on(stream);
  const auto write = [&](const auto& prologue) { write_values(prologue, out, on); };
  with_activation<ActivationGradientPrologue>(activation, write, x, grad);
}

void quantize_activation_backward(Matrix x, Matrix grad, int activation, CastTarget recomputed, CastJob job,
                                  Stream stream) {
  const OnStream on(stream);
  const auto cast = [&](const auto& prologue) { run_quantizer(prologue, job, on, recomputed); };
  with_activation<ActivationGradientPrologue>(activation, cast, x, grad);
}

}  // namespace distfp8
