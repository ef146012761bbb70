// LayerNorm and RMSNorm over the rows of a matrix.
#pragma once

#include "quantize/api.h"

namespace distfp8 {

// A norm without a bias is RMSNorm. Its FP32 statistics are the reciprocal standard deviations, and then for LayerNorm
// the means. Its grids are sized for all SMs but `margin`.
struct NormSpec {
  Address weight;
  Type weight_type;
  Address bias;
  Type bias_type;
  float eps;
  bool zero_centered;
  Address statistics;
  bool has_statistics;  // if not, they are written
  int margin;
};

// The result is dense, and of x's type.
void normalize(Matrix x, NormSpec norm, Address out, Stream stream);

void quantize_norm(Matrix x, NormSpec norm, CastJob job, Stream stream);

// The floats of `scratch` that the backward needs.
int64_t normalize_backward_scratch(Matrix x, bool centered, Stream stream);

// `grad`, `skip` and the dense `dx` have x's type, and `skip` may have no data. `dweight` and `dbias` have the weight's
// type. It is `dbias` that tells LayerNorm from RMSNorm here.
void normalize_backward(Matrix x, Matrix grad, Matrix skip, NormSpec norm, Address dx, Address dweight, Address dbias,
                        Address scratch, Stream stream);

}  // namespace distfp8
