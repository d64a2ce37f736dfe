// A scan's log-decay g and strength β, from the projections a and b, which are [tokens, heads]. The work is their elements.
#pragma once
#include "activation.cuh"

constexpr Geometry STEPS_GEOMETRY = {256, 0, 256};

// `StepWeights` in scan.rs, with the projections. Without b, β is the step itself.
struct Steps {
  In<Element> a, b;
  In<float> log_rate, bias;
  float least, most;

  __device__ float shifted(size_t index) const { return float(*a.at(index, 1)) + *bias.at(index % bias.size, 1); }
  __device__ float rate(size_t index) const { return -expf(*log_rate.at(index % bias.size, 1)); }
  __device__ float softplus(size_t index) const {
    float x = shifted(index);
    return (x > 0.0f ? x : 0.0f) + log1pf(expf(-fabsf(x)));
  }
};

KERNEL(scan_steps, STEPS_GEOMETRY, Steps steps, Out<float> g, Out<float> beta) {
  size_t index = size_t(blockIdx.x) * STEPS_GEOMETRY.threads + threadIdx.x;
  if (index >= g.size) return;
  float step = steps.softplus(index);
  step = step < steps.least ? steps.least : step > steps.most ? steps.most : step;
  *g.at(index, 1) = steps.rate(index) * step;
  *beta.at(index, 1) = steps.b.data ? sigmoid(float(*steps.b.at(index, 1))) : step;
}

KERNEL(scan_steps_backward, STEPS_GEOMETRY, Steps steps, In<float> dg, In<float> d_beta, Out<Element> da, Out<Element> db) {
  size_t index = size_t(blockIdx.x) * STEPS_GEOMETRY.threads + threadIdx.x;
  if (index >= dg.size) return;
  float step = steps.softplus(index), d_step = *dg.at(index, 1) * steps.rate(index);
  if (steps.b.data) {
    *db.at(index, 1) = Element(*d_beta.at(index, 1) * activate(Activation::SIGMOID, float(*steps.b.at(index, 1))).slope);
  } else {
    d_step += *d_beta.at(index, 1);
  }
  *da.at(index, 1) = Element(step < steps.least || step > steps.most ? 0.0f : d_step * sigmoid(steps.shifted(index)));
}
