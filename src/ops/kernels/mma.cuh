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

// C[16, 8] += A[16, 32] · B[32, 8], for operands that have come straight from global memory. The order of a product's
// terms is free, so a lane gives the same eight neighbours of its two rows of A and of its column of B.
INLINE void mma_vectors(float (&c)[4], const Packed<Element, VECTOR> &upper, const Packed<Element, VECTOR> &lower,
                        const Packed<Element, VECTOR> &column) {
#pragma unroll
  for (int k = 0; k < 4; k += 2) {
    Pair a[4] = {upper.pairs[k], lower.pairs[k], upper.pairs[k + 1], lower.pairs[k + 1]};
    mma(c, a, column.pairs[k], column.pairs[k + 1]);
  }
}

// Adds up, in a fixed order, the sums that each of a block's warps holds for the same tiles.
template <int WARPS, int TILES>
struct WarpPartials {
  float values[WARPS][4 * TILES][WARP];

  // Calls `finish(tile, row, column, sum)` once for each element of each 16 × 8 tile.
  template <class Finish>
  __device__ __forceinline__ void reduce(const float (&sums)[TILES][4], Finish finish) {
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) values[warp_index()][i][lane_index()] = sums[i / 4][i % 4];
    __syncthreads();
    for (int i = warp_index(); i < 4 * TILES; i += WARPS) {
      float sum = 0.0f;
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) sum += values[warp][i][lane_index()];
      finish(i / 4, lane_row() + i % 4 / 2 * 8, 2 * lane_column() + i % 2, sum);
    }
  }
};

// Loads the 16 × 16 block of shared memory that begins at `corner`, whose rows are `STRIDE` elements apart.
//
// A lane gets a pair from each 8 × 8 quarter, or if `TRANSPOSED` from its transpose. The quarters come down the left
// half and then the right, or `BY_ROWS` along the upper half and then the lower. An operand must have its pairs in
// neighbouring registers, so any other order would cost a move for each.
template <bool TRANSPOSED, bool BY_ROWS, int STRIDE, class T>
INLINE void load_block(PairOf<T> (&pairs)[4], const T *corner) {
  auto quarter = [&](int i) { return corner + (BY_ROWS ? i / 2 : i % 2) * 8 * STRIDE + (BY_ROWS ? i % 2 : i / 2) * 8; };
  if constexpr (sizeof(T) == 2) {
    load_matrices<TRANSPOSED>(pairs, quarter(threadIdx.x % WARP / 8) + threadIdx.x % 8 * STRIDE);
  } else {
    int g = lane_row(), t = lane_column();
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const T *first = TRANSPOSED ? quarter(i) + 2 * t * STRIDE + g : quarter(i) + g * STRIDE + 2 * t;
      pairs[i] = {first[0], first[TRANSPOSED ? STRIDE : 1]};
    }
  }
}
