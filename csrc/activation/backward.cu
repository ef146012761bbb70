#include "activation/producers.cuh"

namespace distfp8 {

void activate_backward(Matrix x, Matrix grad, int activation, Address out, Queue queue) {
  const OnQueue on(queue);
  const auto write = [&](const auto& producer) { write_values(producer, out, on); };
  with_activation<ActivationGradientProducer>(activation, write, x, grad);
}

void quantize_activation_backward(Matrix x, Matrix grad, int activation, CastTarget recomputed, CastJob job,
                                  Queue queue) {
  const OnQueue on(queue);
  const auto cast = [&](const auto& producer) { run_quantizer(producer, job, on, recomputed); };
  with_activation<ActivationGradientProducer>(activation, cast, x, grad);
}

}  // namespace distfp8
