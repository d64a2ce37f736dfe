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
  with_alignment(are_aligned(y.size, a, b, y), [&](auto is_aligned) {
    store(is_aligned, y, index, count, add(load(is_aligned, a, index, count), load(is_aligned, b, index, count)));
  });
}

// y[i] = x[rows[i]]. A row that x does not have becomes NaN.
KERNEL(select_rows, ROWWISE, PartlyIn<Element> x, In<uint32_t> rows, Copied<Element> y, int width) {
  int column = rowwise_column(), count = width - column;
  if (count <= 0) return;
  bool is_aligned = are_aligned(width, x, y);
  size_t source = size_t(*rows.at(blockIdx.x, 1)) * width + column;
  Vector values = {NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN};
  if (source < x.size) values = load(is_aligned, x, source, count);
  store(is_aligned, y, size_t(blockIdx.x) * width + column, count, values);
}

// The gradient of a selection: dx[row] = Σ dy[places[i]], for i from starts[row] up to starts[row + 1].
KERNEL(sum_rows, ROWWISE, In<Element> dy, In<uint32_t> starts, In<uint32_t> places, Out<Element> dx, int width) {
  int column = rowwise_column(), count = width - column;
  if (count <= 0) return;
  const uint32_t *range = starts.at(blockIdx.x, 2);
  with_alignment(are_aligned(width, dy, dx), [&](auto is_aligned) {
    Vector sum = {};
    constexpr int AT_ONCE = 4;
#pragma unroll 1
    for (uint32_t first = range[0], end = range[1]; first < end; first += AT_ONCE) {
      Packed<Element, VECTOR> terms[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        uint32_t row = *places.at(min(first + i, end - 1), 1);
        terms[i] = load_packed(is_aligned, dy.from(column).from_row(row, width), 0, first + i < end ? count : 0);
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) sum = add(sum, unpack(terms[i]));
    }
    store(is_aligned, dx, size_t(blockIdx.x) * width + column, count, sum);
  });
}

// y[row] = Σ parts[row, i], for parts: [rows, count, width]. The work is y's elements, with rows of whole vectors.
KERNEL(sum_parts, ELEMENTWISE, In<Element> parts, Out<Element> y, int count, int width) {
  int padded_width = divide_up(width, VECTOR) * VECTOR;
  size_t row = elementwise_index() / padded_width;
  int column = elementwise_index() % padded_width;
  if (row * width >= y.size) return;
  with_alignment(are_aligned(width, parts, y), [&](auto is_aligned) {
    Vector sum = {};
#pragma unroll 4
    for (int part = 0; part < count; part++) {
      sum = add(sum, load(is_aligned, parts, (row * count + part) * width + column, width - column));
    }
    store(is_aligned, y, row * width + column, width - column, sum);
  });
}

// Copies a matrix of this width, whose rows lie a stride apart on each side. The work in y is the width and a vector.
KERNEL(copy_matrix, ROWWISE, PartlyIn<Element> from, Copied<Element> to, int from_stride, int to_stride, int width) {
  size_t source = size_t(blockIdx.x) * from_stride, target = size_t(blockIdx.x) * to_stride;
  // Narrow stores cost more than narrow loads, so a row's first vector ends where the target's become aligned.
  int early = reinterpret_cast<size_t>(to.data + target) / sizeof(Element) % VECTOR;
  int column = max(0, rowwise_column() - early);
  int count = min(width, rowwise_column() - early + VECTOR) - column;
  if (count <= 0) return;
  auto values = load_packed(are_aligned(count, from.from(source + column)), from, source + column, count);
  store(count == VECTOR, to, target + column, count, values);
}
