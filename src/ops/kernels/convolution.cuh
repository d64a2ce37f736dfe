// The causal convolution of each column, within each row of a packed batch. The work is tokens in x and channels in y.
#pragma once
#include "common.cuh"

struct Convolution {
  // As in `TokenIndices` in packing.rs.
  In<uint32_t> positions, row_ends, bounds, gaps;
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
    if (problem.gaps.data && position - distance >= problem.prefix) {
      // A stem lies before the other rows of its group.
      const uint32_t *gap = problem.gaps.at(2 * size_t(token), 2);
      if (row < int(gap[1])) row -= gap[1] - gap[0];
    }
    if (row >= 0) problem.add_term(sum, distance, x, row);
  }
  store(y, size_t(token) * problem.channels + column, count, sum);
}

KERNEL(convolve_backward, ROWWISE, Convolution problem, In<Element> dy, Out<Element> dx) {
  int token = blockIdx.x, column = rowwise_column(), count = problem.channels - column;
  if (count <= 0) return;
  int end = *problem.row_ends.at(token, 1), position = *problem.positions.at(token, 1);
  Vector sum = {};
  for (int distance = 0; distance < problem.size && token + distance < end; distance++) {
    int later = token + distance;
    // If all that sees the token also sees the later one, nothing branches off between them.
    if (int(*problem.positions.at(later, 1)) == position + distance && int(*problem.row_ends.at(later, 1)) == end) {
      problem.add_term(sum, distance, dy, later);
      continue;
    }
    // The end of the prefix or of a stem is followed by several segments.
    for (size_t segment = 1; segment + 1 < problem.bounds.size; segment++) {
      const uint32_t *range = problem.bounds.at(segment, 2);
      int start = range[0];
      if (start <= token || start >= end || start == int(range[1])) continue;
      int reader = start + position + distance - int(*problem.positions.at(start, 1));
      if (reader >= start && reader < int(range[1])) problem.add_term(sum, distance, dy, reader);
    }
  }
  store(dx, size_t(token) * problem.channels + column, count, sum);
}
