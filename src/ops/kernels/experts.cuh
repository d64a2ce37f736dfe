// The grouped matmuls of routed experts, each over its own run of slots, in one launch for all the experts.
//
// cuBLAS cannot take these, since it needs each product's size on the host. A quantised weight is read as it is stored,
// and only for the experts that have slots.
#pragma once
#include "dequantize.cuh"
#include "warp_tile.cuh"

constexpr int GROUP_THREADS = F32_WARPS * WARP;
// A block computes this part of the result, with its warps two by two, and takes this much of the sum at a time.
constexpr int GROUP_ROWS = 64, GROUP_COLUMNS = IS_F32 ? 64 : 128, GROUP_DEPTH = 32;

// The matrices of all the experts, each of [rows, columns]. `ExpertLayout` in experts.rs describes the two layouts.
struct Experts {
  In<uint32_t> offsets;
  int rows, columns, is_interleaved;

  __device__ int count() const { return offsets.size - 1; }
  __device__ int stride() const { return is_interleaved ? count() : 1; }
  __device__ size_t index(int expert, int row, int column) const {
    return is_interleaved ? (size_t(row) * columns + column) * count() + expert : (size_t(expert) * rows + row) * columns + column;
  }
  // The index of an expert's first block. This leaves each expert enough blocks, and needs no prefix sum.
  __device__ int first_block(int expert) const { return *offsets.at(expert, 1) / GROUP_ROWS + expert; }
};

// A tile in shared memory, and the thread's part of the next one, which is loaded while this one is used.
template <int ROWS, int COLUMNS>
struct StagedTile {
  // The padding puts the same column of neighbouring rows in different banks.
  static constexpr int STRIDE = COLUMNS + 8, ROUNDS = ROWS * COLUMNS / VECTOR / GROUP_THREADS;
  struct alignas(16) Shared {
    Element values[ROWS][STRIDE];
  };
  Packed<Element, VECTOR> next[ROUNDS];

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      int at = (round * GROUP_THREADS + threadIdx.x) * VECTOR;
      visit(next[round], at / COLUMNS, at % COLUMNS);
    }
  }

  __device__ __forceinline__ void publish(Shared &to) {
    each([&](auto &vector, int row, int column) { *reinterpret_cast<Packed<Element, VECTOR> *>(&to.values[row][column]) = vector; });
  }
};

template <bool IS_BACKWARD>
struct GroupTiles {
  using Inputs = StagedTile<GROUP_ROWS, GROUP_DEPTH>;
  using Weights = std::conditional_t<IS_BACKWARD, StagedTile<GROUP_DEPTH, GROUP_COLUMNS>, StagedTile<GROUP_COLUMNS, GROUP_DEPTH>>;
  typename Inputs::Shared x;
  typename Weights::Shared w;
};

struct GroupedProduct {
  In<Element> x;
  // [experts, rows]. It may be absent.
  In<float> bias;
  InOut<Element> y;
  float scale;
  int adds_to_y;
};

// y = scale · x·Wᵀ + bias, or backward scale · x·W. The work is in x the slots and one more tile for each expert, and in y
// the result's columns.
template <bool IS_BACKWARD>
INLINE void grouped_matmul(const Experts &experts, const Weight &weight, const GroupedProduct &product) {
  using Tiles = GroupTiles<IS_BACKWARD>;
  auto &tiles = shared_memory<Tiles>();
  int expert = 0;
  for (int after = experts.count(); after - expert > 1;) {
    int middle = (expert + after) / 2;
    (experts.first_block(middle) <= int(blockIdx.x) ? expert : after) = middle;
  }
  const uint32_t *range = experts.offsets.at(expert, 2);
  int first = range[0] + (blockIdx.x - experts.first_block(expert)) * GROUP_ROWS, slots = int(range[1]) - first;
  if (slots <= 0) return;
  int depth = IS_BACKWARD ? experts.rows : experts.columns, width = IS_BACKWARD ? experts.columns : experts.rows;
  int left = blockIdx.y * GROUP_COLUMNS, warp_row = warp_index() / 2 * 32, warp_column = warp_index() % 2 * GROUP_COLUMNS / 2;
  bool is_busy = warp_row < slots && left + warp_column < width;

  typename Tiles::Inputs x;
  typename Tiles::Weights w;
  constexpr int BLOCKS = GROUP_COLUMNS / 2 / 16;
  float sums[2][2 * BLOCKS][4] = {};
#pragma unroll 1
  for (int k = 0; k < depth + GROUP_DEPTH; k += GROUP_DEPTH) {
    // This pass loads the tiles at k, and multiplies those before them.
    x.each([&](auto &vector, int row, int column) {
      vector = load_packed(product.x, size_t(first + row) * depth + k + column, row < slots ? depth - k - column : 0);
    });
    w.each([&](auto &vector, int row, int column) {
      row += IS_BACKWARD ? k : left, column += IS_BACKWARD ? left : k;
      vector = weight.read(experts.index(expert, row, column), row < experts.rows ? experts.columns - column : 0, experts.stride());
    });
    if (k > 0 && is_busy) {
#pragma unroll
      for (int step = 0; step < GROUP_DEPTH; step += 16) {
        Pair a[2][4], b[4];
        load_block<false, Tiles::Inputs::STRIDE>(a[0], &tiles.x.values[warp_row][step]);
        load_block<false, Tiles::Inputs::STRIDE>(a[1], &tiles.x.values[warp_row + 16][step]);
#pragma unroll
        for (int n = 0; n < BLOCKS; n++) {
          int column = warp_column + 16 * n;
          load_block<IS_BACKWARD, Tiles::Weights::STRIDE>(b, &tiles.w.values[IS_BACKWARD ? step : column][IS_BACKWARD ? column : step]);
#pragma unroll
          for (int m = 0; m < 2; m++) {
            mma(sums[m][2 * n], a[m], b[0], b[IS_BACKWARD ? 1 : 2]);
            mma(sums[m][2 * n + 1], a[m], b[IS_BACKWARD ? 2 : 1], b[3]);
          }
        }
      }
    }
    __syncthreads();
    x.publish(tiles.x), w.publish(tiles.w);
    __syncthreads();
  }

#pragma unroll
  for (int quarter = 0; quarter < 4; quarter++) {
    int row = warp_row + 8 * quarter + lane_row();
#pragma unroll
    for (int n = 0; n < 2 * BLOCKS; n++) {
      int column = left + warp_column + 8 * n + 2 * lane_column(), count = row < slots ? width - column : 0;
      size_t index = size_t(first + row) * width + column;
      Floats<2> values = load<2>(product.y, index, product.adds_to_y ? count : 0);
      Floats<2> bias = load<2>(product.bias, size_t(expert) * width + column, product.bias.data ? count : 0);
#pragma unroll
      for (int i = 0; i < 2; i++) values[i] += bias[i] + product.scale * sums[quarter / 2][n][quarter % 2 * 2 + i];
      store(product.y, index, count, values);
    }
  }
}

template <bool IS_BACKWARD>
constexpr Geometry GROUP_GEOMETRY = {GROUP_THREADS, sizeof(GroupTiles<IS_BACKWARD>), GROUP_ROWS, GROUP_COLUMNS};

KERNEL(grouped_matmul, GROUP_GEOMETRY<false>, Experts experts, Weight weight, GroupedProduct product) {
  grouped_matmul<false>(experts, weight, product);
}

KERNEL(grouped_matmul_backward, GROUP_GEOMETRY<true>, Experts experts, Weight weight, GroupedProduct product) {
  grouped_matmul<true>(experts, weight, product);
}

constexpr Geometry GRADIENT_TILES = {GROUP_THREADS, 0, 1, 64, 64};

// dyᵀ·x over each expert's slots, for an adapter's thin factors. The work is experts in x, rows in y and columns in z.
KERNEL(grouped_gradient, GRADIENT_TILES, Experts experts, In<Element> dy, In<Element> x, Out<float> sums) {
  const uint32_t *range = experts.offsets.at(blockIdx.x, 2);
  int first = range[0], slots = range[1] - first, top = blockIdx.y * GRADIENT_TILES.tile_y, left = blockIdx.z * GRADIENT_TILES.tile_z;
  auto element = [&](const In<Element> &matrix, int width, int slot, int column) {
    return slot < slots && column < width ? float(*matrix.at(size_t(first + slot) * width + column, 1)) : 0.0f;
  };
  int rows = min(experts.rows - top, int(GRADIENT_TILES.tile_y)), columns = min(experts.columns - left, int(GRADIENT_TILES.tile_z));
  for_each_tile(rows, columns, [&](WarpTile &tile) {
    tile.add(slots, [&](int i, int k) { return element(dy, experts.rows, k, top + i); },
             [&](int k, int j) { return element(x, experts.columns, k, left + j); });
    tile.each([&](int i, int j, float sum) {
      if (i < rows && j < columns) *sums.at(experts.index(blockIdx.x, top + i, left + j), 1) = sum;
    });
  });
}
