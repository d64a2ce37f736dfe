// A warp's matrix product of one tile: C[16, 8] += A[16, 16] · B[16, 8], with sums in f32.
//
// The operands are spread over the lanes as the PTX manual lays out mma.m16n8k16. With g = lane / 4 and t = lane % 4,
// a lane holds these pairs of neighbours:
//
//   a[0] = A[g, 2t..]      a[2] = A[g, 2t + 8..]        b0 = B[2t.., g]        c[0], c[1] = C[g, 2t..]
//   a[1] = A[g + 8, 2t..]  a[3] = A[g + 8, 2t + 8..]    b1 = B[2t + 8.., g]    c[2], c[3] = C[g + 8, 2t..]
//
// The 16-bit types use the tensor cores. f32 has the same layout and plain multiply-adds, so every kernel is written
// once, and the exact f32 tests cover the indexing and masking of the 16-bit forms too.
#pragma once

#include "common.cuh"

// The most warps in a block that calls `mma` in f32.
constexpr int F32_WARPS = 4;

INLINE int warp_index() { return threadIdx.x / WARP; }
// g and t of the layout above.
INLINE int lane_row() { return threadIdx.x % WARP / 4; }
INLINE int lane_column() { return threadIdx.x % 4; }

template <class Half = Element>
INLINE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  tensor_core_mma<Half>(c, a, b0, b1);
}

// The lanes exchange their operands through shared memory. Each has a quarter of a row of A or of a column of B, and
// the order of the terms within a quarter does not matter.
[[maybe_unused]] INLINE void mma(float (&c)[4], const float2 (&a)[4], float2 b0, float2 b1) {
  // The 16 rows of A, then the 8 columns of B. A fifth quarter puts neighbours in different banks.
  __shared__ float4 operands[F32_WARPS][24][5];
  auto &own = operands[warp_index()];
  int g = lane_row(), t = lane_column();
  own[g][t] = {a[0].x, a[0].y, a[2].x, a[2].y};
  own[g + 8][t] = {a[1].x, a[1].y, a[3].x, a[3].y};
  own[16 + g][t] = {b0.x, b0.y, b1.x, b1.y};
  __syncwarp();
#pragma unroll 1
  for (int quarter = 0; quarter < 4; quarter++) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float4 row = own[g + i / 2 * 8][quarter], column = own[16 + 2 * t + i % 2][quarter];
      c[i] += row.x * column.x + row.y * column.y + row.z * column.z + row.w * column.w;
    }
  }
  __syncwarp();
}

// Loads the 16 × 16 block of shared memory that begins at `corner`, whose rows are `STRIDE` elements apart.
//
// The result is the block as an operand A. If its rows are columns of B, pairs 0 and 2 are the first eight of those,
// and pairs 1 and 3 the others. If `TRANSPOSED`, its rows are rows of B: pairs 0 and 1 are the first eight columns,
// and pairs 2 and 3 the others.
template <bool TRANSPOSED, int STRIDE, class T>
INLINE void load_block(PairOf<T> (&pairs)[4], const T *corner) {
  if constexpr (sizeof(T) == 2) {
    int lane = threadIdx.x % WARP;
    load_matrices<TRANSPOSED>(pairs, corner + lane % 16 * STRIDE + lane / 16 * 8);
  } else {
    int g = lane_row(), t = lane_column();
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const T *matrix = corner + i % 2 * 8 * STRIDE + i / 2 * 8;
      const T *first = TRANSPOSED ? matrix + 2 * t * STRIDE + g : matrix + g * STRIDE + 2 * t;
      pairs[i] = {first[0], first[TRANSPOSED ? STRIDE : 1]};
    }
  }
}
