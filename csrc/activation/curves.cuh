// The activations' curves and slopes. Roundings are spelled out, so that every kernel gets the same bits.
#pragma once

#include "quantize/cast.cuh"

namespace distfp8 {

enum class Curve { gelu, quick_gelu, relu, squared_relu, silu, sigmoid };  // as in distfp8/kernels/activation.py

// Of x times `factor()`.
struct Sigmoid {
  float value, complement;  // 1 - value, without the cancellation

  __device__ static float factor() { return built_with_fast_math() ? 0.5f : -1.44269504f; }

  __device__ explicit Sigmoid(float scaled) {
    if (built_with_fast_math()) {
      // One special-function instruction in place of two, with an absolute error of 2.5e-4.
      const float t = tanhf(scaled);
      value = __fmaf_rn(t, 0.5f, 0.5f), complement = __fmaf_rn(t, -0.5f, 0.5f);
    } else {
      const float e = quick_exp2(scaled);
      value = quick_reciprocal(__fadd_rn(1.f, e));
      complement = fminf(__fmul_rn(e, value), 1.f);  // Inf * 0 gives 1
    }
  }
};

// x sigmoid(a x)
__device__ inline void swish(float a, float x, float& value, float& slope) {
  const float s = Sigmoid(__fmul_rn(x, __fmul_rn(a, Sigmoid::factor()))).value;
  value = __fmul_rn(x, s);
  slope = __fmaf_rn(value, __fmaf_rn(-a, s, a), s);
}

// The tanh form is x sigmoid(a x + b x^3). The slope's factors come in an order that never makes 0 * Inf of a finite x.
__device__ inline void gelu(float x, float& value, float& slope) {
  constexpr float a = 1.59576912f, b = a * 0.044715f;
  const float factor = Sigmoid::factor();
  const float s = Sigmoid(__fmul_rn(x, __fmaf_rn(__fmul_rn(x, x), b * factor, a * factor))).value;
  value = __fmul_rn(x, s);
  const float bend = __fmaf_rn(-value, s, value);
  slope = __fmaf_rn(__fmul_rn(bend, x), __fmul_rn(3 * b, x), __fmaf_rn(bend, a, s));
}

// The curve is the same for the whole grid, so choosing it costs a few instructions for eight values.
__device__ inline void follow(Curve curve, const Values& x, Values& value, Values& slope) {
  const auto each = [](auto body) {
#pragma unroll
    for (int j = 0; j < kPack; ++j) body(j);
  };
  if (curve == Curve::silu || curve == Curve::quick_gelu) {
    each([&](int j) { swish(curve == Curve::silu ? 1.f : 1.702f, x[j], value[j], slope[j]); });
  } else if (curve == Curve::gelu) {
    each([&](int j) { gelu(x[j], value[j], slope[j]); });
  } else if (curve == Curve::sigmoid) {
    each([&](int j) {
      const Sigmoid s(__fmul_rn(x[j], Sigmoid::factor()));
      value[j] = s.value, slope[j] = __fmul_rn(s.value, s.complement);
    });
  } else if (curve == Curve::relu) {
    each([&](int j) { value[j] = max_keeping_nan(x[j], 0.f), slope[j] = x[j] > 0; });
  } else {
    each([&](int j) {
      const float positive = max_keeping_nan(x[j], 0.f);
      value[j] = __fmul_rn(positive, positive), slope[j] = __fmul_rn(2.f, positive);
    });
  }
}

// From the gate, and then what it multiplies.
template <bool Gated, class T>
__device__ void activation_of(Curve curve, const Pack<T> (&packs)[1 + Gated], Values (&outputs)[1]) {
  Values x, up, slope;
  unpack(packs[0], x), unpack(packs[Gated], up);
  follow(curve, x, outputs[0], slope);
#pragma unroll
  for (int j = 0; j < kPack; ++j) outputs[0][j] = Gated ? __fmul_rn(outputs[0][j], up[j]) : outputs[0][j];
}

// From the same and then the gradient, to their gradients and then the activation.
template <bool Gated, class T>
__device__ void gradients_of(Curve curve, const Pack<T> (&packs)[2 + Gated], Values (&outputs)[2 + Gated]) {
  Values x, up, grad, value, slope;
  unpack(packs[0], x);
  follow(curve, x, value, slope);
  unpack(packs[Gated], up), unpack(packs[1 + Gated], grad);
#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    outputs[0][j] = __fmul_rn(Gated ? __fmul_rn(grad[j], up[j]) : grad[j], slope[j]);
    if constexpr (Gated) outputs[1][j] = __fmul_rn(grad[j], value[j]);
    outputs[1 + Gated][j] = Gated ? __fmul_rn(value[j], up[j]) : value[j];
  }
}

}  // namespace distfp8
