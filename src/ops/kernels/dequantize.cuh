// Dequantises a whole weight straight into the element type. The work is its elements, which are in blocks of 32.
//
// A block is only 2-byte aligned, so it is read as 16-bit words.
#pragma once

#include "common.cuh"

INLINE float half_from_bits(uint16_t bits) { return __half2float(__half_raw{bits}); }

// Q8_0: an f16 scale d, then 32 signed bytes q. A value is d·q.
KERNEL(dequantize_q8, ELEMENTWISE, In<uint16_t> blocks, Out<Element> y) {
  size_t index = elementwise_index();
  if (index >= y.size) return;
  const uint16_t *block = blocks.at(index / 32 * 17, 17), *codes = block + 1 + index % 32 / 2;
  float scale = half_from_bits(block[0]);
  Vector values;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) values[i] = scale * int8_t(codes[i / 2] >> i % 2 * 8);
  store(y, index, VECTOR, values);
}

// Q4_1: an f16 scale d and minimum m, then 16 bytes whose low nibbles q come before their high ones.
// A value is d·q + m.
KERNEL(dequantize_q4, ELEMENTWISE, In<uint16_t> blocks, Out<Element> y) {
  size_t index = elementwise_index();
  if (index >= y.size) return;
  const uint16_t *block = blocks.at(index / 32 * 10, 10), *codes = block + 2 + index % 16 / 2;
  float scale = half_from_bits(block[0]), least = half_from_bits(block[1]);
  int nibble = index % 32 / 16 * 4;
  Vector values;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) values[i] = scale * (codes[i / 2] >> (i % 2 * 8 + nibble) & 15) + least;
  store(y, index, VECTOR, values);
}
