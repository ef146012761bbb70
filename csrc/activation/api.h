// An activation is known by twice its curve's index, plus one if it is gated: f(first half of a row) * second half.
#pragma once

#include "quantize/api.h"

namespace distfp8 {

// The results are dense, and of x's type, as `grad` is.
void activate(Matrix x, int activation, Address out, Queue queue);
void activate_backward(Matrix x, Matrix grad, int activation, Address out, Queue queue);

void quantize_activation(Matrix x, int activation, CastJob job, Queue queue);

// `recomputed` may ask for the columns of the activation itself, in blocks if and only if the job is.
// The halves of a gated row must be multiples of 16 wide, or for blocks of 128, unless they are only measured.
void quantize_activation_backward(Matrix x, Matrix grad, int activation, CastTarget recomputed, CastJob job,
                                  Queue queue);

}  // namespace distfp8
