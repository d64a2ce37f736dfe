// Sums and AdamW over the optimiser's flat f32 buffers.
#pragma once

#include "common.cuh"

constexpr int SUM_WARPS = 8, SUM_VECTORS = 4;

struct SumPartials {
  float sums[SUM_WARPS];
};

constexpr Geometry SUM_GEOMETRY = {SUM_WARPS * WARP, sizeof(SumPartials), SUM_WARPS * WARP * SUM_VECTORS *VECTOR};

// Each block writes the sum of its elements, or of their squares. The work is elements.
KERNEL(partial_sums, SUM_GEOMETRY, In<float> x, Out<float> sums, int squares) {
  float sum = 0.0f;
#pragma unroll
  for (int round = 0; round < SUM_VECTORS; round++) {
    size_t index = ((size_t(blockIdx.x) * SUM_VECTORS + round) * SUM_GEOMETRY.threads + threadIdx.x) * VECTOR;
    Vector values = load(x, index, elements_left(index, x.size));
#pragma unroll
    for (int i = 0; i < VECTOR; i++) sum += squares ? values[i] * values[i] : values[i];
  }
  auto &partials = shared_memory<SumPartials>();
  sum = lane_sum(sum);
  if (threadIdx.x % WARP == 0) partials.sums[threadIdx.x / WARP] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < SUM_WARPS; warp++) sum += partials.sums[warp];
  *sums.at(blockIdx.x, 1) = sum;
}

// sum += term. The work is elements.
KERNEL(accumulate, ELEMENTWISE, InOut<float> sum, In<float> term) {
  size_t index = elementwise_index();
  int count = elements_left(index, sum.size);
  store(sum, index, count, add(load(sum, index, count), load(term, index, count)));
}

// `AdamStep` in optimizer.rs has the formula. The clipping factor is part of `gradient_scale`.
struct AdamStep {
  size_t decayed;
  float gradient_scale, beta1, one_minus_beta1, beta2, one_minus_beta2;
  float step_size, inverse_root_correction2, epsilon, decay_factor;
};

// The work is elements.
KERNEL(adamw, ELEMENTWISE, InOut<float> values, InOut<float> first, InOut<float> second, In<float> gradient,
       AdamStep step) {
  size_t index = elementwise_index();
  int count = elements_left(index, values.size);
  if (count == 0) return;
  Vector w = load(values, index, count), m = load(first, index, count), v = load(second, index, count);
  Vector gradients = load(gradient, index, count);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    float g = gradients[i] * step.gradient_scale;
    m[i] = step.beta1 * m[i] + step.one_minus_beta1 * g;
    v[i] = step.beta2 * v[i] + step.one_minus_beta2 * g * g;
    float change = step.step_size * m[i] / (sqrtf(v[i]) * step.inverse_root_correction2 + step.epsilon);
    w[i] = (index + i < step.decayed ? step.decay_factor : 1.0f) * w[i] - change;
  }
  store(values, index, count, w);
  store(first, index, count, m);
  store(second, index, count, v);
}
