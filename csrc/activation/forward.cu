#include "activation/prologues.cuh"

namespace distfp8 {

void activate(Matrix x, int activation, Address out, Stream stream) {
  const OnStream on(stream);
  with_activation<ActivationPrologue>(activation, [&](const auto& prologue) { write_values(prologue, out, on); }, x);
}

void quantize_activation(Matrix x, int activation, CastJob job, Stream stream) {
  const OnStream on(stream);
  with_activation<ActivationPrologue>(activation, [&](const auto& prologue) { run_quantizer(prologue, job, on); }, x);
}

}  // namespace distfp8
