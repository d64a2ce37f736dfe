// Adding, selecting and copying rows. candle has kernels for these, but uploads the tensors' layouts at each call.
#pragma once

#include "common.cuh"

// The tests count memory traffic by a span's `PASSES`. A copy reads only as much of its source as it writes, so its
// traffic is counted as two passes over the result.
template <class T>
using PartlyIn = Span<const T, 0>;
template <class T>
using Copied = Span<T, 2>;

// y = a + b. The work is elements.
KERNEL(add, ELEMENTWISE, In<Element> a, In<Element> b, Out<Element> y) {
  size_t index = elementwise_index();
  int count = elements_left(index, y.size);
  store(y, index, count, add(load(a, index, count), load(b, index, count)));
}

// y[i] = x[rows[i]]. A row that x does not have becomes NaN.
KERNEL(select_rows, ROWWISE, PartlyIn<Element> x, In<uint32_t> rows, Copied<Element> y, int width) {
  int column = rowwise_column();
  if (column >= width) return;
  size_t source = size_t(*rows.at(blockIdx.x, 1)) * width + column;
  Vector values = source < x.size ? load(x, source, width - column) : Vector{NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN};
  store(y, size_t(blockIdx.x) * width + column, width - column, values);
}

// The gradient of a selection: dx[row] = Σ dy[places[i]], for i from starts[row] up to starts[row + 1].
KERNEL(sum_rows, ROWWISE, In<Element> dy, In<uint32_t> starts, In<uint32_t> places, Out<Element> dx, int width) {
  int column = rowwise_column();
  if (column >= width) return;
  const uint32_t *range = starts.at(blockIdx.x, 2);
  Vector sum = {};
  for (uint32_t i = range[0]; i < range[1]; i++) {
    sum = add(sum, load(dy, size_t(*places.at(i, 1)) * width + column, width - column));
  }
  store(dx, size_t(blockIdx.x) * width + column, width - column, sum);
}

// part = whole[:, start..start + width], for whole: [rows, whole_width].
KERNEL(copy_columns, ROWWISE, PartlyIn<Element> whole, Copied<Element> part, int whole_width, int start, int width) {
  int column = rowwise_column();
  if (column >= width) return;
  Vector values = load(whole, size_t(blockIdx.x) * whole_width + start + column, width - column);
  store(part, size_t(blockIdx.x) * width + column, width - column, values);
}
