// Products with a quantised weight. A few tokens are multiplied by it as it is stored. For more, it is dequantised
// whole, and cuBLAS takes the product.
#pragma once
#include "mma.cuh"
#include "quantized.cuh"

constexpr int DEQUANTIZE_THREADS = 128;

// A fifth vector puts neighbouring threads' runs in different banks.
using ThreadRuns = Packed<Element, VECTOR>[DEQUANTIZE_THREADS][RUN_VECTORS + 1];
constexpr Geometry DEQUANTIZE_GEOMETRY = {DEQUANTIZE_THREADS, sizeof(ThreadRuns), DEQUANTIZE_THREADS *RUN};

// The work is the weight's elements. The runs pass through shared memory, so that a warp's stores are neighbours.
KERNEL(dequantize, DEQUANTIZE_GEOMETRY, Quantized weight, Out<Element> y) {
  auto &runs = shared_memory<ThreadRuns>();
  size_t first = size_t(blockIdx.x) * DEQUANTIZE_GEOMETRY.tile_x, own = first + threadIdx.x * RUN;
  Run run = weight.decode(weight.fetch(own, weight.values_left(own)));
#pragma unroll
  for (int part = 0; part < RUN_VECTORS; part++) runs[threadIdx.x][part] = run.vectors[part];
  __syncthreads();
#pragma unroll
  for (int round = 0; round < RUN_VECTORS; round++) {
    int vector = round * DEQUANTIZE_THREADS + threadIdx.x;
    size_t index = first + vector * VECTOR;
    store(true, y, index, elements_left(index, y.size), runs[vector / RUN_VECTORS][vector % RUN_VECTORS]);
  }
}

constexpr int FEW_WARPS = IS_F32 ? F32_WARPS : 8, FEW_TILES = 4;
using FewPartials = WarpPartials<FEW_WARPS, FEW_TILES>;
constexpr Geometry FEW_GEOMETRY = {FEW_WARPS * WARP, sizeof(FewPartials), 16, 8 * FEW_TILES};

// y = scale · x·Wᵀ, or y plus that, for an aligned x: [tokens, depth] and W: [width, depth]. The work is W's rows in x
// and tokens in y. A block's warps share out the depth, and its sums are transposed: rows are W's, and columns are
// tokens.
KERNEL(quantized_matmul, FEW_GEOMETRY, Quantized weight, In<Element> x, InOut<Element> y, int tokens, int depth,
       int width, float scale, int adds_to_y) {
  int first_row = blockIdx.x * FEW_GEOMETRY.tile_x, first_token = blockIdx.y * FEW_GEOMETRY.tile_y;
  float sums[FEW_TILES][4] = {};
  for (int start = warp_index() * 4 * RUN; start < depth; start += FEW_WARPS * 4 * RUN) {
    int column = start + lane_column() * RUN;
    StoredRun stored[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int row = first_row + 8 * half + lane_row();
      stored[half] = weight.fetch(size_t(row) * depth + column, row < width ? depth - column : 0);
    }
    Run upper = weight.decode(stored[0]), lower = weight.decode(stored[1]);
#pragma unroll
    for (int tile = 0; tile < FEW_TILES; tile++) {
      if (first_token + 8 * tile >= tokens) break;
      int token = first_token + 8 * tile + lane_row();
#pragma unroll
      for (int part = 0; part < RUN_VECTORS; part++) {
        int own = column + part * VECTOR;
        auto inputs = load_packed(true, x, size_t(token) * depth + own, token < tokens ? depth - own : 0);
        mma_vectors(sums[tile], upper.vectors[part], lower.vectors[part], inputs);
      }
    }
  }
  shared_memory<FewPartials>().reduce(sums, [&](int tile, int row, int column, float sum) {
    int token = first_token + 8 * tile + column;
    if (token >= tokens || first_row + row >= width) return;
    Element *result = y.at(size_t(token) * width + first_row + row, 1);
    *result = Element(scale * sum + (adds_to_y ? float(*result) : 0.0f));
  });
}
