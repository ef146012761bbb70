#pragma once

#include <vector>

#include "common/types.h"

namespace distfp8 {

// Dense tensors of `count` elements. `step` is one FP32 number, with this step counted.
struct AdamTensors {
  Address weight, gradient, exp_avg, exp_avg_sq, master, step;
  int64_t count;
};

// The moments are FP32 or BF16. A master is FP32 or, as a `remainder`, the 16 bits that a BF16 weight lacks.
struct AdamTypes {
  Type weight, gradient, exp_avg, exp_avg_sq;
  bool remainder;
};

// Any FP32 number at `rate` stands for `lr`, and any at `divisor` divides the gradients.
struct AdamSettings {
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled, bias_correction;
  Address rate, divisor;
};

// distfp8/kernels/adam.py is the reference.
void adam(std::vector<AdamTensors> tensors, AdamTypes types, AdamSettings settings, Stream stream);

// Multiplies dense values by an FP32 number. A factor of 1 costs only the launch.
void rescale(Address values, Type type, int64_t count, Address factor, Stream stream);

}  // namespace distfp8
