// The causal convolution of each column, within each row of a packed batch. The work is tokens in x and channels in y.
#pragma once
#include "common.cuh"

struct Convolution {
  // As in `TokenIndices` in packing.rs.
  In<uint32_t> positions, row_ends, bounds, gaps;
  // [size, channels]. The last row weighs the token itself.
  In<float> taps;
  int size, channels, past, prefix;

  // sum += the tap for this distance ⊙ one row of x, in the thread's columns. There may be no such tap or row.
  __device__ __forceinline__ void add_term(bool is_aligned, Vector &sum, int distance, const In<Element> &x,
                                           int row) const {
    int column = rowwise_column(), count = row >= 0 && distance < size ? channels - column : 0;
    Vector tap = load(is_aligned, taps, size_t(size - 1 - distance) * channels + column, count);
    Vector values = load(is_aligned, x, size_t(row) * channels + column, count);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) sum[i] += tap[i] * values[i];
  }
};

constexpr Geometry CONVOLUTION_GEOMETRY = {ROWWISE.threads, 0, 1, ROWWISE.tile_y, 1, 6};
// The loads of this many taps are issued together.
constexpr int TAPS_AT_ONCE = 4;

// x begins with `earlier` rows of cached tokens. The bias may be absent.
KERNEL(convolve, CONVOLUTION_GEOMETRY, Convolution problem, In<Element> x, In<float> bias, Out<Element> y,
       int earlier) {
  int token = blockIdx.x, column = rowwise_column(), count = problem.channels - column;
  if (count <= 0) return;
  int position = int(*problem.positions.at(token, 1)) - problem.past;
  int gap_start = problem.gaps.data ? problem.gaps.at(2 * size_t(token), 2)[0] : 0;
  int gap_end = problem.gaps.data ? problem.gaps.at(2 * size_t(token), 2)[1] : 0;
  auto row_at = [&](int distance) {
    // A token of the prefix has its position as its index, and a stem lies before the other rows of its group.
    if (position - distance < problem.prefix) return earlier + position - distance;
    int row = earlier + token - distance;
    return row < gap_end ? row - (gap_end - gap_start) : row;
  };
  with_alignment(are_aligned(problem.channels, problem.taps, x, bias, y), [&](auto is_aligned) {
    Vector sum = load(is_aligned, bias, column, bias.data ? count : 0);
    for (int first = 0; first < problem.size; first += TAPS_AT_ONCE) {
#pragma unroll
      for (int i = 0; i < TAPS_AT_ONCE; i++) problem.add_term(is_aligned, sum, first + i, x, row_at(first + i));
    }
    store(is_aligned, y, size_t(token) * problem.channels + column, count, sum);
  });
}

KERNEL(convolve_backward, CONVOLUTION_GEOMETRY, Convolution problem, In<Element> dy, Out<Element> dx) {
  int token = blockIdx.x, column = rowwise_column(), count = problem.channels - column;
  if (count <= 0) return;
  int end = *problem.row_ends.at(token, 1), position = *problem.positions.at(token, 1);
  // If all that sees the token also sees a later one, nothing branches off between them.
  auto follows_directly = [&](int distance) {
    int later = token + distance;
    return (int(*problem.positions.at(later, 1)) == position + distance) & (int(*problem.row_ends.at(later, 1)) == end);
  };
  int taps = min(problem.size, end - token);
  with_alignment(are_aligned(problem.channels, problem.taps, dy, dx), [&](auto is_aligned) {
    Vector sum = {};
    int direct = taps;
    while (!follows_directly(direct - 1)) direct--;
    for (int first = 0; first < direct; first += TAPS_AT_ONCE) {
#pragma unroll
      for (int i = 0; i < TAPS_AT_ONCE; i++)
        problem.add_term(is_aligned, sum, first + i, dy, first + i < direct ? token + first + i : -1);
    }
    // The end of the prefix or of a stem is followed by several segments.
    for (int distance = direct; distance < taps; distance++) {
      for (size_t segment = 1; segment + 1 < problem.bounds.size; segment++) {
        const uint32_t *range = problem.bounds.at(segment, 2);
        int start = range[0];
        if (start <= token || start >= end || start == int(range[1])) continue;
        int reader = start + position + distance - int(*problem.positions.at(start, 1));
        if (reader >= start && reader < int(range[1])) problem.add_term(is_aligned, sum, distance, dy, reader);
      }
    }
    store(is_aligned, dx, size_t(token) * problem.channels + column, count, sum);
  });
}
