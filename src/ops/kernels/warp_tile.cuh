// Small matrix products whose operands are given as functions of a row and a column, so that they may be transposed,
// scaled or masked as they are read. The operands are rounded to the element type, and the sums are in f32.
#pragma once
#include "mma.cuh"

// The 16 × 16 sums that one warp holds of a result. The whole warp must call its methods.
struct WarpTile {
  int row, column;
  float sums[2][4] = {};

  // sums(i, j) += Σ a(i, k)·b(k, j), for k up to `depth` rounded up to a multiple of 16.
  template <class A, class B>
  __device__ __forceinline__ void add(int depth, A a, B b) {
#pragma unroll 1
    for (int k = 2 * lane_column(); k < depth + 2 * lane_column(); k += 16) {
      Pair left[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        int own_row = row + lane_row() + i % 2 * 8, own_k = k + i / 2 * 8;
        left[i] = pack<Element>(a(own_row, own_k), a(own_row, own_k + 1));
      }
#pragma unroll
      for (int n = 0; n < 2; n++) {
        int j = column + 8 * n + lane_row();
        mma(sums[n], left, pack<Element>(b(k, j), b(k + 1, j)), pack<Element>(b(k + 8, j), b(k + 9, j)));
      }
    }
  }

  // Calls `visit(i, j, sum)` for each of the lane's sums, which it may change.
  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int n = 0; n < 2; n++) {
#pragma unroll
      for (int i = 0; i < 4; i++) visit(row + lane_row() + i / 2 * 8, column + 8 * n + 2 * lane_column() + i % 2, sums[n][i]);
    }
  }
};

// Deals the tiles of a result of [rows, columns] to the block's warps, and calls `compute(tile)` for each.
template <class Compute>
INLINE void for_each_tile(int rows, int columns, Compute compute) {
  int across = (columns + 15) / 16;
#pragma unroll 1
  for (int index = warp_index(); index < (rows + 15) / 16 * across; index += F32_WARPS) {
    WarpTile tile = {index / across * 16, index % across * 16};
    compute(tile);
  }
}
