// Element-wise activations, alone or as the gate of an MLP. The work is elements.
#pragma once

#include "common.cuh"

// In the order of `Activation` in activation.rs.
enum class Activation : int { RELU, SILU, GELU, GELU_TANH, TANH, SIGMOID };

struct Activated {
  float value, slope;
};

INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }

INLINE Activated activate(Activation f, float x) {
  switch (f) {
    case Activation::RELU:
      return {x < 0.0f ? 0.0f : x, x > 0.0f ? 1.0f : 0.0f};
    case Activation::SILU: {
      float s = sigmoid(x);
      return {x * s, s * (1.0f + x * (1.0f - s))};
    }
    case Activation::GELU: {
      // x·Φ(x). The normal density's height is 1/√(2π).
      float below = 0.5f + 0.5f * erff(x * 0.70710678f);
      return {x * below, below + x * 0.39894228f * fast_exp2(-0.5f * LOG2_E * x * x)};
    }
    case Activation::GELU_TANH: {
      // x·σ(x·(C + D·x²)), with C = 2√(2/π) and D = 0.044715·C.
      constexpr float C = 1.5957691f, D = 0.071354814f;
      float s = sigmoid(x * (C + D * x * x));
      return {x * s, s * (1.0f + x * (1.0f - s) * (C + 3.0f * D * x * x))};
    }
    case Activation::TANH: {
      float y = tanhf(x);
      return {y, 1.0f - y * y};
    }
    default: {
      float s = sigmoid(x);
      return {s, s * (1.0f - s)};
    }
  }
}

// y = f(x) · up. `up` may be absent.
KERNEL(activation, ELEMENTWISE, Activation f, In<Element> x, In<Element> up, Out<Element> y) {
  size_t index = elementwise_index();
  int count = elements_left(index, x.size);
  with_alignment(are_aligned(x.size, x, up, y), [&](auto is_aligned) {
    Vector values = load(is_aligned, x, index, count);
    Vector factors = load(is_aligned, up, index, up.data ? count : 0);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] = activate(f, values[i]).value * (up.data ? factors[i] : 1.0f);
    store(is_aligned, y, index, count, values);
  });
}

// dx = dy · f′(x)
KERNEL(activation_backward, ELEMENTWISE, Activation f, In<Element> x, In<Element> dy, Out<Element> dx) {
  size_t index = elementwise_index();
  int count = elements_left(index, x.size);
  with_alignment(are_aligned(x.size, x, dy, dx), [&](auto is_aligned) {
    Vector values = load(is_aligned, x, index, count);
    Vector gradient = load(is_aligned, dy, index, count);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) gradient[i] *= activate(f, values[i]).slope;
    store(is_aligned, dx, index, count, gradient);
  });
}

// Overwrites `gate` with dy · up · f′(gate), and `up` with dy · f(gate). These are a step's largest activations.
KERNEL(gated_backward, ELEMENTWISE, Activation f, InOut<Element> gate, InOut<Element> up, In<Element> dy) {
  size_t index = elementwise_index();
  int count = elements_left(index, gate.size);
  with_alignment(are_aligned(gate.size, gate, up, dy), [&](auto is_aligned) {
    Vector gates = load(is_aligned, gate, index, count);
    Vector ups = load(is_aligned, up, index, count);
    Vector gradient = load(is_aligned, dy, index, count);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      Activated at = activate(f, gates[i]);
      gates[i] = gradient[i] * ups[i] * at.slope;
      ups[i] = gradient[i] * at.value;
    }
    store(is_aligned, gate, index, count, gates);
    store(is_aligned, up, index, count, ups);
  });
}
