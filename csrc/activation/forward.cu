#include "activation/producers.cuh"

namespace distfp8 {

void activate(Matrix x, int activation, Address out, Queue queue) {
  const OnQueue on(queue);
  with_activation<ActivationProducer>(activation, [&](const auto& producer) { write_values(producer, out, on); }, x);
}

void quantize_activation(Matrix x, int activation, CastJob job, Queue queue) {
  const OnQueue on(queue);
  with_activation<ActivationProducer>(activation, [&](const auto& producer) { run_quantizer(producer, job, on); }, x);
}

}  // namespace distfp8
