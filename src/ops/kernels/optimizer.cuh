// Sums and AdamW over the optimiser's flat f32 buffers.
#pragma once

#include "common.cuh"

constexpr int SUM_WARPS = 8, SUM_VECTORS = 4;
constexpr Geometry SUM_GEOMETRY = {SUM_WARPS * WARP, SUM_WARPS * sizeof(float), SUM_WARPS *WARP *SUM_VECTORS *VECTOR};

// Each block writes the sum of its elements, or of their squares. The work is elements.
KERNEL(partial_sums, SUM_GEOMETRY, In<float> x, Out<float> sums, int squares) {
  float sum = 0.0f;
  with_alignment(are_aligned(x.size, x), [&](auto is_aligned) {
#pragma unroll
    for (int round = 0; round < SUM_VECTORS; round++) {
      size_t index = ((size_t(blockIdx.x) * SUM_VECTORS + round) * SUM_GEOMETRY.threads + threadIdx.x) * VECTOR;
      Vector values = load(is_aligned, x, index, elements_left(index, x.size));
#pragma unroll
      for (int i = 0; i < VECTOR; i++) sum += squares ? values[i] * values[i] : values[i];
    }
  });
  auto &of_warps = shared_memory<float[SUM_WARPS]>();
  sum = lane_sum(sum);
  if (lane_index() == 0) of_warps[warp_index()] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < SUM_WARPS; warp++) sum += of_warps[warp];
  *sums.at(blockIdx.x, 1) = sum;
}

// sum += term. The work is elements.
KERNEL(accumulate, ELEMENTWISE, InOut<float> sum, In<float> term) {
  size_t index = elementwise_index();
  int count = elements_left(index, sum.size);
  with_alignment(are_aligned(sum.size, sum, term), [&](auto is_aligned) {
    Vector total = add(load(is_aligned, sum, index, count), load(is_aligned, term, index, count));
    store(is_aligned, sum, index, count, total);
  });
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
  with_alignment(are_aligned(values.size, values, first, second, gradient), [&](auto is_aligned) {
    Vector w = load(is_aligned, values, index, count);
    Vector m = load(is_aligned, first, index, count);
    Vector v = load(is_aligned, second, index, count);
    Vector gradients = load(is_aligned, gradient, index, count);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      float g = gradients[i] * step.gradient_scale;
      m[i] = step.beta1 * m[i] + step.one_minus_beta1 * g;
      v[i] = step.beta2 * v[i] + step.one_minus_beta2 * g * g;
      float change = step.step_size * m[i] / (sqrtf(v[i]) * step.inverse_root_correction2 + step.epsilon);
      w[i] = (index + i < step.decayed ? step.decay_factor : 1.0f) * w[i] - change;
    }
    store(is_aligned, values, index, count, w);
    store(is_aligned, first, index, count, m);
    store(is_aligned, second, index, count, v);
  });
}
