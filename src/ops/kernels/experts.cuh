// The grouped matmuls of routed experts, each over its own run of slots, in one launch for all the experts.
//
// cuBLAS cannot take these, since it needs each product's size on the host. A quantised weight is read as it is stored,
// and only for the experts that have slots. An adapter's term is more depth in the same product, so the result is
// written once.
#pragma once
#include "quantized.cuh"
#include "tile.cuh"

// A block computes [ROWS, COLUMNS] of the result, `DEPTH` of the sum at a time. `WARPS_DOWN` of its warps lie one below
// the other.
template <int ROWS_, int COLUMNS_, int WARPS_DOWN, int DEPTH_, int STAGES_>
struct GroupTiling {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, DEPTH = DEPTH_, STAGES = STAGES_;
  static constexpr int WARP_ROWS = ROWS / WARPS_DOWN, WARP_COLUMNS = COLUMNS * WARPS_DOWN / TILE_WARPS;

  INLINE int warp_row() { return warp_index() % WARPS_DOWN * WARP_ROWS; }
  INLINE int warp_column() { return warp_index() / WARPS_DOWN * WARP_COLUMNS; }
};

// For experts with many slots, for experts with few, and for the product with an adapter's first factor.
using Tall = GroupTiling<IS_F32 ? 64 : 128, 128, 2, IS_F32 ? 32 : 64, stages(2)>;
using Short = GroupTiling<32, 128, 1, IS_F32 ? 32 : 64, stages(3)>;
using Thin = GroupTiling<64, 16, 4, IS_F32 ? 32 : 256, stages(2)>;
// A quantised tile passes through registers, which hold one step's.
template <class Shape>
using WithTwoStages = GroupTiling<Shape::ROWS, Shape::COLUMNS, Shape::ROWS / Shape::WARP_ROWS, Shape::DEPTH, 2>;

// x: [slots, depth], and each expert's matrix: [width, depth], or backward [depth, width]. With no depth, they are
// absent.
struct Factors {
  In<Element> x, matrices;
  int depth;
};

// y = scale · (base + term) + bias + earlier
struct GroupedProduct {
  // Expert e has the slots from offsets[e] up to offsets[e + 1].
  In<uint32_t> offsets;
  Factors base, term;
  // [experts, width]. It may be absent.
  In<float> bias;
  // It is y itself, or absent.
  In<Element> earlier;
  Out<Element> y;
  int width;
  float scale;
};

// One block's part of a product. The work is the result's columns in x, and in y the slots and one more tile for each
// expert.
template <class Shape, bool IS_BACKWARD>
struct GroupBlock {
  // The tile of a matrix lies as the matrix does.
  static constexpr int MATRIX_ROWS = IS_BACKWARD ? Shape::DEPTH : Shape::COLUMNS;
  static constexpr int MATRIX_COLUMNS = IS_BACKWARD ? Shape::COLUMNS : Shape::DEPTH;
  struct Stage {
    Tile<Shape::ROWS, Shape::DEPTH> x;
    Tile<MATRIX_ROWS, MATRIX_COLUMNS> matrix;
  };
  using Stages = Stage[Shape::STAGES];
  static constexpr Geometry GEOMETRY = tiled<Stages>(Shape::COLUMNS, Shape::ROWS);

  // The part of one product that a step takes. It begins at the first step's.
  struct Window {
    Source x, matrices;
    size_t x_corner, corner;
    int depth_left, width_left;

    __device__ int rows() const { return IS_BACKWARD ? depth_left : width_left; }
    __device__ int columns() const { return IS_BACKWARD ? width_left : depth_left; }

    __device__ void advance() {
      x_corner += Shape::DEPTH;
      corner += IS_BACKWARD ? Shape::DEPTH * matrices.stride : Shape::DEPTH;
      depth_left -= Shape::DEPTH;
    }
  };

  const GroupedProduct &product;
  int expert, first_slot, slots, first_column;
  Sums<Shape::WARP_COLUMNS> sums[Shape::WARP_ROWS / 16];

  __device__ __forceinline__ explicit GroupBlock(const GroupedProduct &grouped) : product(grouped) {
    // This leaves each expert enough blocks, and needs no running sum.
    auto first_block = [&](int other) { return int(*product.offsets.at(other, 1)) / Shape::ROWS + other; };
    // The lanes search side by side, since each load waits for the memory.
    int experts = product.offsets.size - 1, before = 0;
#pragma unroll 4
    for (int other = lane_index(); other < experts; other += WARP) before += first_block(other) <= int(blockIdx.y);
    expert = lane_sum(before) - 1;
    const uint32_t *range = product.offsets.at(expert, 2);
    first_slot = range[0] + (blockIdx.y - first_block(expert)) * Shape::ROWS;
    slots = int(range[1]) - first_slot;
    first_column = blockIdx.x * Shape::COLUMNS;
  }

  __device__ Window window(const Factors &factors) const {
    int depth = factors.depth, width = product.width;
    size_t corner = size_t(expert) * depth * width + (IS_BACKWARD ? first_column : size_t(first_column) * depth);
    Source matrices = Source::of(factors.matrices, IS_BACKWARD ? width : depth);
    return {Source::of(factors.x, depth), matrices, size_t(first_slot) * depth, corner, depth, width - first_column};
  }

  __device__ __forceinline__ void multiply(const Stage &stage) {
    if (Shape::warp_row() >= slots || first_column + Shape::warp_column() >= product.width) return;
#pragma unroll
    for (int k = 0; k < Shape::DEPTH; k += 16) {
      Left x[Shape::WARP_ROWS / 16];
#pragma unroll
      for (int m = 0; m < Shape::WARP_ROWS / 16; m++) x[m] = stage.x.left(Shape::warp_row() + 16 * m, k);
#pragma unroll
      for (int n = 0; n < Shape::WARP_COLUMNS; n += 16) {
        int column = Shape::warp_column() + n;
        Right block = IS_BACKWARD ? stage.matrix.right(k, column) : stage.matrix.right_transposed(column, k);
#pragma unroll
        for (int m = 0; m < Shape::WARP_ROWS / 16; m++) sums[m].add_block(n, x[m], block);
      }
    }
  }

  __device__ __forceinline__ void add_dense(const Factors &factors) {
    auto &stages = shared_memory<Stages>();
    int steps = divide_up(factors.depth, Shape::DEPTH);
    Window next = window(factors);
    auto fill = [&](int, int stage) {
      stages[stage].x.fill(next.x, next.x_corner, slots, next.depth_left);
      stages[stage].matrix.fill(next.matrices, next.corner, next.rows(), next.columns());
      next.advance();
    };
    auto run = [&] {
      Pipeline<Shape::STAGES>::start(steps, fill);
      Pipeline<Shape::STAGES>::run(steps, fill, [&](int, int stage) { multiply(stages[stage]); });
    };
    if constexpr (std::is_same_v<Shape, Thin>) {
      with_sources(next.x, next.matrices, run);
    } else {
      run();
    }
    __syncthreads();
  }

  // The next step's runs are fetched before this step's product, and decoded after it.
  __device__ __forceinline__ void add_quantized(const Factors &factors, const Quantized &weight) {
    auto &stages = shared_memory<Stages>();
    constexpr int ACROSS = MATRIX_COLUMNS / RUN, DOWN = TILE_THREADS / ACROSS;
    int steps = divide_up(factors.depth, Shape::DEPTH), own_row = threadIdx.x / ACROSS,
        column = threadIdx.x % ACROSS * RUN;
    StoredRun stored[MATRIX_ROWS / DOWN];
    Window next = window(factors);
    auto fill = [&](int, int stage) {
      stages[stage].x.fill(next.x, next.x_corner, slots, next.depth_left);
#pragma unroll
      for (int down = 0; down < MATRIX_ROWS; down += DOWN) {
        int row = own_row + down;
        stored[down / DOWN] = weight.fetch(next.corner + size_t(row) * next.matrices.stride + column,
                                           row < next.rows() ? next.columns() - column : 0);
      }
      next.advance();
    };
    auto decode = [&](int stage) {
#pragma unroll
      for (int down = 0; down < MATRIX_ROWS; down += DOWN) {
        Run run = weight.decode(stored[down / DOWN]);
#pragma unroll
        for (int i = 0; i < RUN_VECTORS; i++)
          stages[stage].matrix.vector(own_row + down, column + i * VECTOR) = run.vectors[i];
      }
    };
    Pipeline<2>::start(steps, fill);
    decode(0);
    Pipeline<2>::run(steps, fill, [&](int step, int stage) {
      multiply(stages[stage]);
      if (step + 1 < steps) decode(1 - stage);
    });
  }

  __device__ __forceinline__ void store_result() {
    int column = first_column + Shape::warp_column(), width = product.width;
    if (Shape::warp_row() >= slots || column >= width) return;
    auto row_of = [&](int m, int half) { return Shape::warp_row() + 16 * m + 8 * half + lane_row(); };
    auto index_of = [&](int m, int half) { return size_t(first_slot + row_of(m, half)) * width + column; };
    Sums<Shape::WARP_COLUMNS> bias;
    if (product.bias.data) {
      bias.each([&](int, int own, float &value) {
        if (column + own < width) value = load_constant(product.bias.at(size_t(expert) * width + column + own, 1));
      });
    }
#pragma unroll
    for (int m = 0; m < Shape::WARP_ROWS / 16; m++) {
      Sums<Shape::WARP_COLUMNS> result = bias;
      result.add(sums[m], product.scale);
      if (product.earlier.data) {
        result.each([&](int half, int own, float &value) {
          if (row_of(m, half) < slots && column + own < width)
            value += float(*product.earlier.at(index_of(m, half) + own, 1));
        });
      }
      with_alignment(are_aligned(width, product.y), [&](auto is_aligned) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
          result.store_row(is_aligned, half, product.y, index_of(m, half),
                           row_of(m, half) < slots ? width - column : 0);
        }
      });
    }
  }
};

template <class Block>
INLINE void grouped_matmul(const GroupedProduct &product) {
  Block block(product);
  if (block.slots <= 0) return;
#pragma unroll 1
  for (int part = product.term.depth > 0 ? 0 : 1; part < 2; part++)
    block.add_dense(part == 0 ? product.term : product.base);
  block.store_result();
}

// The base's matrices are `weight`.
template <class Block>
INLINE void grouped_matmul(const GroupedProduct &product, const Quantized &weight) {
  Block block(product);
  if (block.slots <= 0) return;
  block.add_dense(product.term);
  block.add_quantized(product.base, weight);
  block.store_result();
}

#define GROUPED_MATMUL(name, Shape, IS_BACKWARD)                                                   \
  using Block_##name = GroupBlock<Shape, IS_BACKWARD>;                                             \
  KERNEL(grouped_##name, Block_##name::GEOMETRY, const __grid_constant__ GroupedProduct product) { \
    grouped_matmul<Block_##name>(product);                                                         \
  }
#define QUANTIZED_GROUPED_MATMUL(name, Shape, IS_BACKWARD)                                       \
  using Block_##name = GroupBlock<WithTwoStages<Shape>, IS_BACKWARD>;                            \
  KERNEL(grouped_##name, Block_##name::GEOMETRY, const __grid_constant__ GroupedProduct product, \
         const __grid_constant__ Quantized weight) {                                             \
    grouped_matmul<Block_##name>(product, weight);                                               \
  }

// It has no term.
using ThinBlock = GroupBlock<Thin, false>;
KERNEL(grouped_thin, ThinBlock::GEOMETRY, const __grid_constant__ GroupedProduct product) {
  ThinBlock block(product);
  if (block.slots <= 0) return;
  block.add_dense(product.base);
  block.store_result();
}

GROUPED_MATMUL(short, Short, false)
GROUPED_MATMUL(tall, Tall, false)
GROUPED_MATMUL(short_backward, Short, true)
GROUPED_MATMUL(tall_backward, Tall, true)
QUANTIZED_GROUPED_MATMUL(short_quantized, Short, false)
QUANTIZED_GROUPED_MATMUL(tall_quantized, Tall, false)
QUANTIZED_GROUPED_MATMUL(short_quantized_backward, Short, true)
QUANTIZED_GROUPED_MATMUL(tall_quantized_backward, Tall, true)
