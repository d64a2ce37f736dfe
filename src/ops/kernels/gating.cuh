// Element-wise products, soft-capping, and gated activations whose gate and up values come from one projection.
#pragma once
#include "activation.cuh"

// y = factor · a ⊙ b, for a: [rows, width]. b is absent, has the shape of a, or has one value for each row.
KERNEL(multiply, ROWWISE, In<Element> a, In<Element> b, Out<Element> y, int width, float factor) {
  int column = rowwise_column(), count = width - column;
  if (count <= 0) return;
  size_t index = size_t(blockIdx.x) * width + column;
  bool is_whole = b.data && b.size == a.size;
  if (b.data && !is_whole) factor *= float(*b.at(blockIdx.x, 1));
  with_alignment(are_aligned(width, a, y) && (!is_whole || are_aligned(width, b)), [&](auto is_aligned) {
    Vector values = load(is_aligned, a, index, count);
    Vector others = load(is_aligned, b, index, is_whole ? count : 0);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] *= is_whole ? factor * others[i] : factor;
    store(is_aligned, y, index, count, values);
  });
}

// The dot product of each row of a with that of b.
KERNEL(row_dots, WARPWISE, In<Element> a, In<Element> b, Out<Element> y, int width) {
  size_t row = warpwise_row();
  if (row >= y.size) return;
  float sum = 0.0f;
  with_alignment(are_aligned(width, a, b), [&](auto is_aligned) {
#pragma unroll 2
    for (int column = lane_index() * VECTOR; column < width; column += WARP * VECTOR) {
      size_t index = row * width + column;
      sum += dot(load(is_aligned, a, index, width - column), load(is_aligned, b, index, width - column));
    }
  });
  sum = lane_sum(sum);
  if (lane_index() == 0) *y.at(row, 1) = Element(sum);
}

// y = cap · tanh(x / cap), or if dy is there, the gradient of x. The work is elements.
KERNEL(soft_cap, ELEMENTWISE, In<Element> x, In<Element> dy, Out<Element> y, float cap) {
  size_t index = elementwise_index();
  int count = elements_left(index, x.size);
  with_alignment(are_aligned(x.size, x, dy, y), [&](auto is_aligned) {
    Vector values = load(is_aligned, x, index, count);
    Vector gradient = load(is_aligned, dy, index, dy.data ? count : 0);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      Activated at = activate(Activation::TANH, values[i] / cap);
      values[i] = dy.data ? gradient[i] * at.slope : cap * at.value;
    }
    store(is_aligned, y, index, count, values);
  });
}

// `Glu` in activation.rs, for x: [rows, 2 · inner]. A thread takes eight gates and their up values.
struct Glu {
  In<Element> x;
  int inner;
  Activation f;
  int is_clamped;
  float alpha, limit;

  // The offsets within a row of x, and the lengths, of the thread's two vectors.
  __device__ int offset(int half) const {
    return is_clamped ? 2 * rowwise_column() + half * VECTOR : half * inner + rowwise_column();
  }
  __device__ int count(int half) const { return is_clamped ? 2 * inner - offset(half) : inner - rowwise_column(); }
  __device__ size_t index(int half) const { return size_t(blockIdx.x) * 2 * inner + offset(half); }

  // Calls `visit(i, gate, up, value, gate_slope, up_slope)`, where `gate` and `up` are references into the two vectors.
  template <class Visit>
  __device__ __forceinline__ void each(bool is_aligned, Vector (&both)[2], Visit visit) const {
    both[0] = load(is_aligned, x, index(0), count(0));
    both[1] = load(is_aligned, x, index(1), count(1));
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      if (is_clamped) {
        float &gate = both[i / 4][i % 4 * 2], &up = both[i / 4][i % 4 * 2 + 1];
        float g = gate > limit ? limit : gate, u = 1.0f + (fabsf(up) > limit ? copysignf(limit, up) : up);
        float s = sigmoid(alpha * g), slope = s * (1.0f + alpha * g * (1.0f - s));
        visit(i, gate, up, g * s * u, gate > limit ? 0.0f : slope * u, fabsf(up) > limit ? 0.0f : g * s);
      } else {
        Activated at = activate(f, both[0][i]);
        visit(i, both[0][i], both[1][i], at.value * both[1][i], at.slope * both[1][i], at.value);
      }
    }
  }
};

// The work of these two is rows in x, and `inner` in y.
KERNEL(glu, ROWWISE, Glu glu, Out<Element> y) {
  int column = rowwise_column();
  if (column >= glu.inner) return;
  with_alignment(are_aligned(glu.inner, glu.x, y), [&](auto is_aligned) {
    Vector both[2], values;
    glu.each(is_aligned, both, [&](int i, float, float, float value, float, float) { values[i] = value; });
    store(is_aligned, y, size_t(blockIdx.x) * glu.inner + column, glu.inner - column, values);
  });
}

KERNEL(glu_backward, ROWWISE, Glu glu, In<Element> dy, Out<Element> dx) {
  int column = rowwise_column();
  if (column >= glu.inner) return;
  with_alignment(are_aligned(glu.inner, glu.x, dy, dx), [&](auto is_aligned) {
    Vector gradient = load(is_aligned, dy, size_t(blockIdx.x) * glu.inner + column, glu.inner - column);
    Vector both[2];
    glu.each(is_aligned, both, [&](int i, float &gate, float &up, float, float gate_slope, float up_slope) {
      gate = gradient[i] * gate_slope;
      up = gradient[i] * up_slope;
    });
    store(is_aligned, dx, glu.index(0), glu.count(0), both[0]);
    store(is_aligned, dx, glu.index(1), glu.count(1), both[1]);
  });
}
