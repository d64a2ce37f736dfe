// Reads a quantised weight as it is stored, 32 values at a time. Fetching only loads, and decoding only computes, so a
// kernel can do other work between the two.
#pragma once
#include "common.cuh"

// In the order of `Format` in fused/quantized.rs.
enum class Format : int { Q8, Q4, PACKED };

constexpr int RUN = 32, RUN_VECTORS = RUN / VECTOR;

// 32 neighbouring values.
struct Run {
  Packed<Element, VECTOR> vectors[RUN_VECTORS];
};

// The stored words of a run. What they mean depends on the format.
struct StoredRun {
  uint32_t codes[8], scales[RUN_VECTORS];
};

INLINE float half_from_bits(uint16_t bits) { return __half2float(__half_raw{bits}); }

// One of a word's bytes as a number. It is placed in the float 2²³, which costs less than a conversion.
INLINE float byte_value(uint32_t word, int byte) {
  return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7540 + byte)) - 8388608.0f;
}

// Divides multiples of 4 below 2³⁴ by one such number, with no division. `Divisor` in fused/quantized.rs makes it.
struct Divisor {
  uint64_t reciprocal;

  __device__ uint32_t quotient(size_t dividend) const { return __umul64hi(uint32_t(dividend / 4), reciprocal); }
};

// Only the spans that its format uses are there.
struct Quantized {
  // The blocks of Q8 or Q4, as 16-bit words.
  In<uint16_t> blocks;
  // These are as in `PackedWeight` in packed.rs. Its scales are either `floats` or `exponents`.
  In<uint8_t> codes, exponents;
  In<float> floats, table;
  size_t values, run;
  Divisor by_run, by_block;
  int blocks_in_run;
  Format format;

  // How many values of the run at `index` the weight has.
  __device__ int values_left(size_t index) const { return index >= values ? 0 : int(min(values - index, size_t(RUN))); }

  // Loads the run at `index`, of which only the first `count` values exist. Both are multiples of 8, and in Q8 and Q4
  // of
  // 32. `count` may be negative, or more than a run.
  __device__ __forceinline__ StoredRun fetch(size_t index, int count) const {
    StoredRun stored = {};
    if (count <= 0) return stored;
    if (format == Format::Q4) {
      // Q4_1: an f16 scale d and minimum m, then 16 bytes whose low nibbles q come before their high ones.
      auto *words = reinterpret_cast<const uint32_t *>(blocks.at(index / RUN * 10, 10));
      stored.scales[0] = load_constant(words);
#pragma unroll
      for (int i = 0; i < 4; i++) stored.codes[i] = load_constant(words + 1 + i);
    } else if (format == Format::Q8) {
      // Q8_0: an f16 scale d, then 32 signed bytes q. Its eight aligned words leave out the scale in every second
      // block, and the last two bytes in the others.
      const uint16_t *halves = blocks.at(index / RUN * 17, 17);
      bool is_odd = index / RUN % 2;
      stored.scales[0] = halves[is_odd ? 0 : 16];
      stored.scales[1] = is_odd;
#pragma unroll
      for (int i = 0; i < 8; i++)
        stored.codes[i] = load_constant(reinterpret_cast<const uint32_t *>(halves + is_odd) + i);
    } else {
#pragma unroll
      for (int part = 0; part < RUN_VECTORS; part++) {
        if (part * VECTOR < count) fetch_packed(index + part * VECTOR, stored.codes + 2 * part, stored.scales[part]);
      }
    }
    return stored;
  }

  // The values, rounded to the element type. Those that do not exist are zero.
  __device__ __forceinline__ Run decode(const StoredRun &stored) const {
    if (format == Format::Q4) return each_value(stored, q4_value);
    if (format == Format::Q8) return each_value(stored, q8_value);
    return each_value(stored, [&](const StoredRun &stored, int i) { return packed_value(stored, i); });
  }

 private:
  __device__ bool has_nibbles() const { return table.size == 16; }

  __device__ __forceinline__ void fetch_packed(size_t index, uint32_t *words, uint32_t &scale) const {
    uint32_t runs_before = by_run.quotient(index);
    size_t place = size_t(runs_before) * blocks_in_run + by_block.quotient(index - runs_before * run);
    if (floats.data) scale = __float_as_uint(*floats.at(place, 1));
    if (exponents.data) scale = *exponents.at(place, 1);
    words[0] = *reinterpret_cast<const uint32_t *>(codes.at(has_nibbles() ? index / 2 : index, 4));
    if (!has_nibbles()) words[1] = *reinterpret_cast<const uint32_t *>(codes.at(index + 4, 4));
  }

  template <class Value>
  INLINE Run each_value(const StoredRun &stored, Value value) {
    Run run;
#pragma unroll
    for (int i = 0; i < RUN; i += 2) {
      run.vectors[i / VECTOR].pairs[i % VECTOR / 2] = pack<Element>(value(stored, i), value(stored, i + 1));
    }
    return run;
  }

  // d·q + m
  INLINE float q4_value(const StoredRun &stored, int i) {
    uint32_t nibbles = stored.codes[i % 16 / 4] >> (i / 16 * 4) & 0x0f0f0f0f;
    return half_from_bits(stored.scales[0]) * byte_value(nibbles, i % 4) + half_from_bits(stored.scales[0] >> 16);
  }

  // d·q
  INLINE float q8_value(const StoredRun &stored, int i) {
    bool is_odd = stored.scales[1];
    uint32_t next = i / 4 < 7 ? stored.codes[(i / 4 + 1) % 8] : stored.scales[0];
    uint32_t bytes = __funnelshift_r(stored.codes[i / 4], next, is_odd ? 0 : 16);
    return half_from_bits(is_odd ? stored.scales[0] : stored.codes[0]) *
           (byte_value(bytes ^ 0x80808080, i % 4) - 128.0f);
  }

  // scale · table[code]
  __device__ __forceinline__ float packed_value(const StoredRun &stored, int i) const {
    uint32_t nibble = stored.codes[i / VECTOR * 2] >> i % VECTOR * 4 & 15,
             byte = stored.codes[i / 4] >> i % 4 * 8 & 255;
    float scale = __uint_as_float(stored.scales[i / VECTOR] << (floats.data ? 0 : 23));
    return scale * load_constant(table.at(has_nibbles() ? nibble : byte, 1));
  }
};
