// candle's own dequantisers are in a file of products that only a card can run. These take the same arguments.
#include "kernel.h"

template <int BYTES>
static void dequantize(const uint8_t *blocks, float *out, int count) {
  int block = 8 * blockIdx.x + threadIdx.x;
  if (threadIdx.x >= 8 || block >= count) return;
  const uint8_t *bytes = blocks + size_t(block) * BYTES;
  auto halves = reinterpret_cast<const __half *>(bytes);
  for (int i = 0; i < 32; i++) {
    float code = BYTES == 34 ? int8_t(bytes[2 + i]) : bytes[4 + i % 16] >> (i / 16 * 4) & 15;
    out[32 * block + i] = code * float(halves[0]) + (BYTES == 34 ? 0 : float(halves[1]));
  }
}

static bool registered = register_function("dequantize_block_q8_0_f32", dequantize<34>) &&
                         register_function("dequantize_block_q4_1_f32", dequantize<20>);
