// The causal convolution of each column, within each row of a packed batch. The work is tokens in x and channels in y.
#pragma once
#include "common.cuh"

struct Convolution {
  // As in `TokenIndices` in packing.rs.
  In<uint32_t> positions, row_ends, bounds;
  // [size, channels]. The last row weighs the token itself.
  In<float> taps;
  int size, channels, past, prefix;

  // sum += the tap for this distance ⊙ one row of x, in the thread's columns.
  __device__ __forceinline__ void add_term(Vector &sum, int distance, const In<Element> &x, int row) const {
    int column = rowwise_column(), count = channels - column;
    Vector tap = load(taps, size_t(size - 1 - distance) * channels + column, count);
    Vector values = load(x, size_t(row) * channels + column, count);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) sum[i] += tap[i] * values[i];
  }
};

// x begins with `earlier` rows of cached tokens. The bias may be absent.
KERNEL(convolve, ROWWISE, Convolution problem, In<Element> x, In<float> bias, Out<Element> y, int earlier) {
  int token = blockIdx.x, column = rowwise_column(), count = problem.channels - column;
  if (count <= 0) return;
  int position = int(*problem.positions.at(token, 1)) - problem.past;
  Vector sum = load(bias, column, bias.data ? count : 0);
  for (int distance = 0; distance < problem.size; distance++) {
    // A token of the prefix has its position as its index.
    int row = earlier + (position - distance >= problem.prefix ? token : position) - distance;
    if (row >= 0) problem.add_term(sum, distance, x, row);
  }
  store(y, size_t(token) * problem.channels + column, count, sum);
}

KERNEL(convolve_backward, ROWWISE, Convolution problem, In<Element> dy, Out<Element> dx) {
  int token = blockIdx.x, column = rowwise_column(), count = problem.channels - column;
  if (count <= 0) return;
  int end = *problem.row_ends.at(token, 1);
  Vector sum = {};
  for (int distance = 0; distance < problem.size; distance++) {
    int later = token + distance;
    if (token >= problem.prefix || later < problem.prefix) {
      if (later < end) problem.add_term(sum, distance, dy, later);
      continue;
    }
    // The end of the prefix is followed by every row.
    for (size_t row = 1; row + 1 < problem.bounds.size; row++) {
      const uint32_t *range = problem.bounds.at(row, 2);
      int reader = range[0] + later - problem.prefix;
      if (reader < int(range[1])) problem.add_term(sum, distance, dy, reader);
    }
  }
  store(dx, size_t(token) * problem.channels + column, count, sum);
}
