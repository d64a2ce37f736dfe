// Dropout masks, made on the card by the same seeded function as in dropout.rs and random.rs.
//
// A step has one table of keep-or-drop bits for each width. A token's mask is the stretch of that table at an offset
// that is hashed from the token's key and the place in the model. No mask is ever stored.
#pragma once

#include "common.cuh"

// How many different offsets there are: `WINDOWS` in dropout.rs.
constexpr int MASK_WINDOWS = 2048;

// `Key::with` in random.rs.
INLINE uint64_t key_with(uint64_t key, uint64_t part) {
  uint64_t z = (((key << 23 | key >> 41) ^ part) + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

struct Mask {
  // The table, with a 1 for each element that is kept. It is absent if nothing is dropped.
  In<uint32_t> table;
  // Each token's key, low word first.
  In<uint32_t> token_keys;
  uint64_t place;

  __device__ bool drops() const { return table.data != nullptr; }

  // Where a token's mask begins in the table. It costs a hash, so a warp's lanes should each ask for another token.
  __device__ int offset(int token) const {
    const uint32_t *words = token_keys.at(2 * size_t(token), 2);
    return key_with(place, words[0] | uint64_t(words[1]) << 32) % MASK_WINDOWS;
  }

  // The table's 32 bits from `index` on, the first of them lowest.
  __device__ uint32_t bits(uint32_t index) const {
    const uint32_t *words = table.from_row(index / 32, 1).at(0, 2);
    return __funnelshift_r(load_constant(words), load_constant(words + 1), index);
  }
};

// Zeroes the elements whose bit is 0.
template <class T>
INLINE void apply_mask(Packed<T, VECTOR> &x, uint32_t bits) {
#pragma unroll
  for (int i = 0; i < VECTOR / 2; i++) {
    if constexpr (sizeof(T) == 2) {
      // A second copy of the bits puts a pair's two in the two halves of a word.
      uint32_t twice = (bits & 0xff) * 0x8001;
      x.pairs[i] &= (twice >> 2 * i & 0x10001) * 0xffff;
    } else {
      x.pairs[i] = {bits >> 2 * i & 1 ? x.pairs[i].x : 0.0f, bits >> 2 * i & 2 ? x.pairs[i].y : 0.0f};
    }
  }
}

constexpr Geometry TABLE_GEOMETRY = {64, 0, 64};

// Draws a table. The work is its words. Bit i is from draw number i + 1 at `key`, as in `Draws::unit`.
KERNEL(dropout_table, TABLE_GEOMETRY, Out<uint32_t> table, uint64_t key, float rate) {
  size_t word = blockIdx.x * TABLE_GEOMETRY.threads + threadIdx.x;
  if (word >= table.size) return;
  uint32_t bits = 0;
  for (int i = 0; i < 32; i++) {
    float unit = float(uint32_t(key_with(key, 32 * word + i + 1) >> 40)) / float(1 << 24);
    bits |= uint32_t(unit >= rate) << i;
  }
  *table.at(word, 1) = bits;
}

// y = factor · mask ⊙ x, for x: [tokens, width].
KERNEL(dropout, ROWWISE, In<Element> x, Out<Element> y, Mask mask, int width, float factor) {
  int token = blockIdx.x, column = rowwise_column();
  if (column >= width) return;
  size_t index = size_t(token) * width + column;
  bool is_aligned = are_aligned(width, x, y);
  auto kept = load_packed(is_aligned, x, index, width - column);
  apply_mask(kept, mask.bits(mask.offset(token) + column));
  Vector values = unpack(kept);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) values[i] *= factor;
  store(is_aligned, y, index, width - column, values);
}
