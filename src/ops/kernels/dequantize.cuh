// Reads a frozen weight in any stored format, eight values at a time, and dequantises a whole one.
#pragma once
#include "common.cuh"

// In the order of `Format` in fused/weight.rs.
enum class Format : int { DENSE, FLOATS, Q8, Q4, PACKED };

INLINE float half_from_bits(uint16_t bits) { return __half2float(__half_raw{bits}); }

// Only the spans that its format uses are there.
struct Weight {
  In<Element> dense;
  // The values in f32, or the scales of a packed weight.
  In<float> floats;
  // A block of Q8 or Q4 is only 2-byte aligned, so it is read as 16-bit words.
  In<uint16_t> blocks;
  // These, `run` and `block` are as in `PackedWeight` in packed.rs. `exponents` are its scales if they are bytes.
  In<uint8_t> codes, exponents;
  In<float> table;
  size_t run, block;
  Format format;

  // Q8_0: an f16 scale d, then 32 signed bytes q. A value is d·q.
  __device__ __forceinline__ Vector q8(size_t index) const {
    const uint16_t *words = blocks.at(index / 32 * 17, 17), *pairs = words + 1 + index % 32 / 2;
    float scale = half_from_bits(words[0]);
    Vector values;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] = scale * int8_t(pairs[i / 2] >> i % 2 * 8);
    return values;
  }

  // Q4_1: an f16 scale d and minimum m, then 16 bytes whose low nibbles q come before their high ones.
  // A value is d·q + m.
  __device__ __forceinline__ Vector q4(size_t index) const {
    const uint16_t *words = blocks.at(index / 32 * 10, 10), *pairs = words + 2 + index % 16 / 2;
    float scale = half_from_bits(words[0]), least = half_from_bits(words[1]);
    int nibble = index % 32 / 16 * 4;
    Vector values;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] = scale * (pairs[i / 2] >> (i % 2 * 8 + nibble) & 15) + least;
    return values;
  }

  __device__ __forceinline__ Vector packed(size_t index) const {
    size_t place = run % block == 0 ? index / block : index / run * (run / block + 1) + index % run / block;
    float scale = floats.data ? *floats.at(place, 1) : __uint_as_float(uint32_t(*exponents.at(place, 1)) << 23);
    int bits = table.size == 16 ? 4 : 8;
    uint64_t all = bits == 4 ? *reinterpret_cast<const uint32_t *>(codes.at(index / 2, 4))
                             : *reinterpret_cast<const uint64_t *>(codes.at(index, 8));
    Vector values;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] = scale * *table.at(all >> i * bits & (table.size - 1), 1);
    return values;
  }

  // Loads as `load_packed` does. In a quantised format, the index is a multiple of 8, and all or none of the values exist.
  __device__ __forceinline__ Packed<Element, VECTOR> read(size_t index, int count, int stride = 1) const {
    if (count <= 0) return {};
    if (format == Format::DENSE) return load_packed(dense, index, count, stride);
    return pack<Element>(format == Format::FLOATS ? load(floats, index, count, stride)
                         : format == Format::Q8   ? q8(index)
                         : format == Format::Q4   ? q4(index)
                                                  : packed(index));
  }
};

// The work is the weight's elements.
KERNEL(dequantize, ELEMENTWISE, Weight weight, Out<Element> y) {
  size_t index = elementwise_index();
  int count = elements_left(index, y.size);
  store(y, index, count, unpack(weight.read(index, count)));
}
