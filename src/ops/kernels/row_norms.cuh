// The sum of the squares in each row of a weight, which is read as it is stored. The work is rows.
#pragma once
#include "quantized.cuh"

KERNEL(squared_row_norms, WARPWISE, In<Element> weight, Out<float> sums, int width) {
  size_t row = warpwise_row();
  if (row >= sums.size) return;
  float sum = 0.0f;
  with_alignment(are_aligned(width, weight), [&](auto is_aligned) {
#pragma unroll 4
    for (int column = lane_index() * VECTOR; column < width; column += WARP * VECTOR) {
      Vector values = load(is_aligned, weight, row * width + column, width - column);
      sum += dot(values, values);
    }
  });
  sum = lane_sum(sum);
  if (lane_index() == 0) *sums.at(row, 1) = sum;
}

KERNEL(squared_row_norms_quantized, WARPWISE, Quantized weight, Out<float> sums, int width) {
  size_t row = warpwise_row();
  if (row >= sums.size) return;
  float sum = 0.0f;
  for (int column = lane_index() * RUN; column < width; column += WARP * RUN) {
    Run run = weight.decode(weight.fetch(row * width + column, width - column));
#pragma unroll
    for (int part = 0; part < RUN_VECTORS; part++) sum += dot(unpack(run.vectors[part]), unpack(run.vectors[part]));
  }
  sum = lane_sum(sum);
  if (lane_index() == 0) *sums.at(row, 1) = sum;
}
