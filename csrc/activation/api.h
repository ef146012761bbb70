// An activation is known by twice its curve's index, plus one if it is gated: f(first half of a row) * second half.
#pragma once

#include "gemm/api.h"
#include "quantize/api.h"

namespace distfp8 {

// The results are dense, and of x's type, as `grad` is.
void activate(Matrix x, int activation, Address out, Stream stream);
void activate_backward(Matrix x, Matrix grad, int activation, Address out, Stream stream);

void quantize_activation(Matrix x, int activation, CastJob job, Stream stream);

// `recomputed` may ask for the columns of the activation itself, in blocks if and only if the job is.
// The halves of a gated row must be multiples of 16 wide, or for blocks of 128, unless they are only measured.
void quantize_activation_backward(Matrix x, Matrix grad, int activation, CastTarget recomputed, CastJob job,
                                  Stream stream);

// The same for groups of rows, times each row's FP32 weight. `dots` may ask for the gradients of those, by way of
// `partial_dots`, which has room for a set of them for every 128 columns of `grad`.
void quantize_routed(Matrix x, int activation, Address weights, Groups groups, CastJob job, Stream stream);
void quantize_routed_backward(Matrix x, Matrix grad, int activation, Address weights, Address partial_dots,
                              Address dots, Groups groups, CastTarget recomputed, CastJob job, Stream stream);

// With a `limit`, it is gate * sigmoid(alpha * gate) * (up + offset), of values that are clamped first.
struct Gating {
  int activation;
  bool interleaved;  // each gate lies just before what it multiplies
  float limit, alpha, offset;
};

// Unquantized and dense. Given `grad`, it writes the `gradient`, and `activated` and `dots` may be left out.
void activate_routed(Matrix x, Matrix grad, Gating gating, Address weights, Groups groups, Address activated,
                     Address gradient, Address dots, Stream stream);

// These two run SwiGLU in the epilogue of `gemm`. Its input `y` is dense BF16, with halves that are multiples of 128
// wide, and each operand has one scale. The job either measures, or casts under a stored scale.

// y = a @ b.T + bias, all from E4M3. The job's target is the activation's rows, in E4M3.
void gemm_swiglu(Operand a, Operand b, Matrix y, Address bias, bool fast, int sm_margin, CastJob job, Stream stream);

// a @ b.T is the gradient of the activation. Measuring writes it to `product`. Casting gives the rows and the columns
// of y's gradient in a's format, and the activation's columns in E4M3.
void gemm_swiglu_backward(Operand a, Operand b, Matrix y, Address product, int sm_margin, CastTarget recomputed,
                          CastJob job, Stream stream);

}  // namespace distfp8
