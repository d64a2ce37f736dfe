// RMSNorm and LayerNorm, with the residual add before them. A warp takes a row, and reads it again from the cache for
// each pass. Everything is computed in f32, Gemma's 1 + weight too.
#pragma once

#include "common.cuh"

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

// sum = x + residual, and y = (sum − mean) / √(variance + ε) · gain + bias. The bias may be absent, and so may the
// residual together with `sum`.
KERNEL(norm, WARPWISE, Norm norm, In<float> bias, In<Element> x, In<Element> residual, Out<Element> sum,
       Out<Element> y) {
  if (warpwise_row() >= size_t(norm.rows)) return;
  size_t start = warpwise_row() * norm.width;
  with_alignment(are_aligned(norm.width, norm.weight, bias, x, residual, sum, y), [&](auto is_aligned) {
    auto read = [&](int column, int count) {
      Vector values = load(is_aligned, x, start + column, count);
      Vector others = load(is_aligned, residual, start + column, residual.data ? count : 0);
      // The sum is rounded as it is stored, because that is what the backward pass reads.
      return unpack(pack<Element>(add(values, others)));
    };
    float mean = norm.mean(read), squares = 0.0f;
    norm.each_vector([&](int column, int count) {
      Vector values = read(column, count);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) squares += i < count ? (values[i] - mean) * (values[i] - mean) : 0.0f;
    });
    float factor = norm.factor(squares);
    norm.each_vector([&](int column, int count) {
      Vector values = read(column, count);
      Vector weight = load(is_aligned, norm.weight, column, count);
      Vector shift = load(is_aligned, bias, column, bias.data ? count : 0);
      store(is_aligned, sum, start + column, sum.data ? count : 0, values);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) values[i] = (values[i] - mean) * factor * (norm.gain_offset + weight[i]);
      store(is_aligned, y, start + column, count, add(values, shift));
    });
  });
}

// With n the normalised x, r the factor that made it, and g = dy·gain: dx = r·(g − n·mean(g·n) − [mean g]) + earlier.
// `earlier` is the gradient that x has from the residual stream, and may be absent.
KERNEL(norm_backward, WARPWISE, Norm norm, In<Element> x, In<Element> dy, In<Element> earlier, Out<Element> dx) {
  if (warpwise_row() >= size_t(norm.rows)) return;
  size_t start = warpwise_row() * norm.width;
  with_alignment(are_aligned(norm.width, norm.weight, x, dy, earlier, dx), [&](auto is_aligned) {
    auto read = [&](int column, int count) { return load(is_aligned, x, start + column, count); };
    auto read_gradient = [&](int column, int count) {
      Vector g = load(is_aligned, dy, start + column, count);
      Vector weight = load(is_aligned, norm.weight, column, count);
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
        squares += centred * centred;
        products += g[i] * centred;
        total += g[i];
      }
    });
    float factor = norm.factor(squares);
    float along = lane_sum(products) * factor * factor / norm.width;
    float shift = norm.is_centred ? lane_sum(total) / norm.width : 0.0f;
    norm.each_vector([&](int column, int count) {
      Vector values = read(column, count), g = read_gradient(column, count);
      Vector others = load(is_aligned, earlier, start + column, earlier.data ? count : 0);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) g[i] = factor * (g[i] - (values[i] - mean) * along - shift);
      store(is_aligned, dx, start + column, count, add(g, others));
    });
  });
}
