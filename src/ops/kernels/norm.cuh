// RMSNorm and LayerNorm, with the residual add before them. A warp takes a row, and reads it again from the cache for
// each pass. Everything is computed in f32, Gemma's 1 + weight too.
#pragma once

#include "common.cuh"

constexpr int NORM_ROWS = 4;
// The work is rows.
constexpr Geometry NORM_GEOMETRY = {NORM_ROWS * WARP, 0, NORM_ROWS};

struct Norm {
  In<float> weight;
  int rows, width;
  float epsilon;
  // The gain is this plus the weight.
  float gain_offset;
  // Whether the mean is subtracted, as in LayerNorm.
  int is_centred;

  // Calls `visit(column, count)` for each of this lane's vectors in a row.
  template <class Visit>
  __device__ __forceinline__ void each_vector(Visit visit) const {
#pragma unroll 2
    for (int column = threadIdx.x % WARP * VECTOR; column < width; column += WARP * VECTOR)
      visit(column, width - column);
  }

  // What is subtracted from the row that `read(column, count)` gives.
  template <class Read>
  __device__ __forceinline__ float mean(Read read) const {
    if (!is_centred) return 0.0f;
    float sum = 0.0f;
    each_vector([&](int column, int count) {
      Vector x = read(column, count);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) sum += x[i];
    });
    return lane_sum(sum) / width;
  }

  // 1 / √(variance + ε), from each lane's sum of squares.
  __device__ float factor(float squares) const { return rsqrtf(lane_sum(squares) / width + epsilon); }
};

INLINE int norm_row() { return blockIdx.x * NORM_ROWS + threadIdx.x / WARP; }

// sum = x + residual, and y = (sum − mean) / √(variance + ε) · gain + bias. The bias may be absent, and so may the
// residual together with `sum`.
KERNEL(norm, NORM_GEOMETRY, Norm norm, In<float> bias, In<Element> x, In<Element> residual, Out<Element> sum,
       Out<Element> y) {
  if (norm_row() >= norm.rows) return;
  size_t start = size_t(norm_row()) * norm.width;
  auto read = [&](int column, int count) {
    Vector values = load(x, start + column, count);
    // The sum is rounded as it is stored, because that is what the backward pass reads.
    return residual.data ? unpack(pack<Element>(add(values, load(residual, start + column, count)))) : values;
  };
  float mean = norm.mean(read), squares = 0.0f;
  norm.each_vector([&](int column, int count) {
    Vector values = read(column, count);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) squares += i < count ? (values[i] - mean) * (values[i] - mean) : 0.0f;
  });
  float factor = norm.factor(squares);
  norm.each_vector([&](int column, int count) {
    Vector values = read(column, count), weight = load(norm.weight, column, count);
    if (sum.data) store(sum, start + column, count, values);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] = (values[i] - mean) * factor * (norm.gain_offset + weight[i]);
    store(y, start + column, count, bias.data ? add(values, load(bias, column, count)) : values);
  });
}

// With n the normalised x, r the factor that made it, and g = dy·gain: dx = r·(g − n·mean(g·n) − [mean g]) + earlier.
// `earlier` is the gradient that x has from the residual stream, and may be absent.
KERNEL(norm_backward, NORM_GEOMETRY, Norm norm, In<Element> x, In<Element> dy, In<Element> earlier, Out<Element> dx) {
  if (norm_row() >= norm.rows) return;
  size_t start = size_t(norm_row()) * norm.width;
  auto read = [&](int column, int count) { return load(x, start + column, count); };
  auto read_gradient = [&](int column, int count) {
    Vector g = load(dy, start + column, count), weight = load(norm.weight, column, count);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) g[i] *= norm.gain_offset + weight[i];
    return g;
  };
  float mean = norm.mean(read), squares = 0.0f, products = 0.0f, total = 0.0f;
  norm.each_vector([&](int column, int count) {
    Vector values = read(column, count), g = read_gradient(column, count);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      float centred = i < count ? values[i] - mean : 0.0f;
      squares += centred * centred, products += g[i] * centred, total += g[i];
    }
  });
  float factor = norm.factor(squares);
  float along = lane_sum(products) * factor * factor / norm.width;
  float shift = norm.is_centred ? lane_sum(total) / norm.width : 0.0f;
  norm.each_vector([&](int column, int count) {
    Vector values = read(column, count), g = read_gradient(column, count);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) g[i] = factor * (g[i] - (values[i] - mean) * along - shift);
    store(dx, start + column, count, earlier.data ? add(g, load(earlier, start + column, count)) : g);
  });
}
