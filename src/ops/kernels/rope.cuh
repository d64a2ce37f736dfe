// Rotary position embeddings. The angles are made once for a batch, in f32, and one launch rotates both q and k.
#pragma once

#include "common.cuh"

constexpr Geometry ROPE_GEOMETRY = {128, 0, 1, 128};

// cos and sin are [tokens, frequencies]. The work is tokens in x and frequencies in y.
KERNEL(rope_angles, ROPE_GEOMETRY, In<uint32_t> positions, In<float> frequencies, Out<float> cos, Out<float> sin,
       float amplitude) {
  size_t i = blockIdx.y * ROPE_GEOMETRY.threads + threadIdx.x, index = blockIdx.x * frequencies.size + i;
  if (i >= frequencies.size) return;
  // The product is rounded to f32, as transformers rounds it.
  float angle = float(*positions.at(blockIdx.x, 1)) * *frequencies.at(i, 1);
  *cos.at(index, 1) = amplitude * cosf(angle), *sin.at(index, 1) = amplitude * sinf(angle);
}

// Rotates elements i and i + half of each head as a pair, and copies those from 2·half on. k may have no heads.
// `direction` is 1, or −1 for the backward pass. The work is tokens in x, and in y the vectors in `half` of each of a
// token's heads, those of q first.
KERNEL(rope, ROPE_GEOMETRY, In<Element> q, In<Element> k, Out<Element> turned_q, Out<Element> turned_k, In<float> cos,
       In<float> sin, int query_heads, int key_heads, int size, int half, float direction) {
  int vectors = (half + VECTOR - 1) / VECTOR, place = blockIdx.y * ROPE_GEOMETRY.threads + threadIdx.x;
  int head = place / vectors, column = place % vectors * VECTOR, count = half - column;
  if (head >= query_heads + key_heads) return;
  size_t token = blockIdx.x;
  bool is_query = head < query_heads;
  size_t index = (is_query ? token * query_heads + head : token * key_heads + head - query_heads) * size + column;
  In<Element> x = is_query ? q : k;
  Out<Element> y = is_query ? turned_q : turned_k;
  bool is_whole = size % VECTOR == 0 && are_aligned(half, q, k, turned_q, turned_k, cos, sin);
  with_alignment(is_whole, [&](auto is_aligned) {
    Vector c = load(is_aligned, cos, token * half + column, count);
    Vector s = load(is_aligned, sin, token * half + column, count);
    Vector x1 = load(is_aligned, x, index, count);
    Vector x2 = load(is_aligned, x, index + half, count);
    Vector y1, y2;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      y1[i] = x1[i] * c[i] - x2[i] * direction * s[i];
      y2[i] = x2[i] * c[i] + x1[i] * direction * s[i];
    }
    store(is_aligned, y, index, count, y1);
    store(is_aligned, y, index + half, count, y2);
    for (int further = 2 * half; column + further < size; further += vectors * VECTOR) {
      int left = size - column - further;
      store(is_aligned, y, index + further, left, load_packed(is_aligned, x, index + further, left));
    }
  });
}
