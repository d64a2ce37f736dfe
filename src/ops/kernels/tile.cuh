// Matrix products through shared memory: tiles that are filled asynchronously, the sums that a warp keeps in its
// registers, and the loop that overlaps the copies with the products.
#pragma once

#include "mma.cuh"

// The block that fills and uses tiles.
constexpr int TILE_WARPS = F32_WARPS, TILE_THREADS = TILE_WARPS * WARP;

// Its shared memory leaves room for few such blocks on a multiprocessor, so by default it may have all the registers.
template <class Tiles>
constexpr Geometry tiled(unsigned tile_x = 1, unsigned tile_y = 1, unsigned tile_z = 1, unsigned blocks = 1) {
  return {TILE_THREADS, sizeof(Tiles), tile_x, tile_y, tile_z, blocks};
}

// A matrix in global memory, whose rows lie `stride` apart.
struct Source {
  In<Element> values;
  int stride;
  bool is_aligned;

  // A row is `parts` of `width` elements each, such as heads. A tile begins a whole number of vectors into one of them.
  INLINE Source of(const In<Element> &values, int width, int parts = 1) {
    return {values, parts * width, are_aligned(width, values)};
  }
};

// Calls `body()`, with a compiled form of its own for two aligned sources. That is for a loop that does little but
// copy.
template <class Body>
INLINE void with_sources(Source &first, Source &second, Body body) {
  with_alignment(first.is_aligned && second.is_aligned, [&](auto is_aligned) {
    // This changes neither, but tells the compiler.
    first.is_aligned |= is_aligned;
    second.is_aligned |= is_aligned;
    body();
  });
}

// A 16 × 16 block as the left operand of a product, and one as the right operand. mma.cuh describes the pairs.
struct Left {
  Pair pairs[4];
};
struct Right {
  // b0 and b1 of its first eight columns, and then of the others.
  Pair pairs[4];
};

// `Tile::fill`, an element at a time. It is a call, so that it adds little to the loops that never make it.
static __device__ __noinline__ void fill_slowly(Element *to, int tile_rows, int tile_columns, In<Element> from,
                                                int stride, int rows, int columns, const uint32_t *picked) {
#pragma unroll 1
  for (int at = threadIdx.x; at < tile_rows * tile_columns; at += TILE_THREADS) {
    int row = at / tile_columns, column = at % tile_columns;
    Element value = Element(0.0f);
    if (row < rows && column < columns) value = *from.at(size_t(picked ? picked[row] : row) * stride + column, 1);
    to[row * (tile_columns + 8) + column] = value;
  }
}

template <int ROWS, int COLUMNS>
struct alignas(16) Tile {
  // The padding puts the same column of neighbouring rows in different banks.
  static constexpr int STRIDE = COLUMNS + 8;
  Element values[ROWS][STRIDE];

  // Starts to copy the part of a matrix whose first element is at `corner`. Beyond `rows` and `columns`, the tile
  // becomes zero. With `picked`, its rows are the matrix's rows of those numbers. The whole block must call it.
  __device__ __forceinline__ void fill(const Source &source, size_t corner, int rows, int columns,
                                       const uint32_t *picked = nullptr) {
    if (!source.is_aligned) {
      return fill_slowly(values[0], ROWS, COLUMNS, source.values.from(corner), source.stride, rows, columns, picked);
    }
    // A few neighbouring threads share a row, so that a thread's copies lie at constant distances.
    constexpr int PIECE = 16 / sizeof(Element), PIECES = COLUMNS / PIECE;
    constexpr int ACROSS = PIECES % 8 == 0 ? 8 : PIECES % 4 == 0 ? 4 : 2, DOWN = TILE_THREADS / ACROSS;
    int own_row = threadIdx.x / ACROSS, own_column = threadIdx.x % ACROSS * PIECE;
    if (ROWS < DOWN && own_row >= ROWS) return;
    In<Element> first = source.values.from(corner + own_column);
    int rows_left = rows - own_row;
#pragma unroll
    for (int down = 0; down < ROWS; down += DOWN) {
      int row = own_row + down;
      In<Element> from = first.from_row(picked ? picked[row] : row, source.stride);
#pragma unroll
      for (int across = 0; across < COLUMNS; across += ACROSS * PIECE) {
        bool exists = down < rows_left && across < columns - own_column;
        copy_async<16>(&values[row][own_column + across], from.from(across), exists);
      }
    }
  }

  template <int N = VECTOR>
  __device__ __forceinline__ Packed<Element, N> &vector(int row, int column) {
    return *reinterpret_cast<Packed<Element, N> *>(&values[row][column]);
  }

  // The block that begins at this row and column, or its transpose, as an operand.
  __device__ __forceinline__ Left left(int row, int column) const { return block<Left, false, false>(row, column); }
  __device__ __forceinline__ Right right(int row, int column) const { return block<Right, true, false>(row, column); }
  __device__ __forceinline__ Left left_transposed(int row, int column) const {
    return block<Left, true, true>(row, column);
  }
  __device__ __forceinline__ Right right_transposed(int row, int column) const {
    return block<Right, false, true>(row, column);
  }

 private:
  template <class Operand, bool TRANSPOSED, bool BY_ROWS>
  __device__ __forceinline__ Operand block(int row, int column) const {
    Operand operand;
    load_block<TRANSPOSED, BY_ROWS, STRIDE>(operand.pairs, &values[row][column]);
    return operand;
  }
};

// Each of four neighbouring lanes has four words. Afterwards the i-th of those lanes has the i-th word of each.
INLINE void exchange_in_fours(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    bool is_upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < 4; low++) {
      if (low & distance) continue;
      uint32_t got = __shfl_xor_sync(ALL_LANES, is_upper ? words[low] : words[low + distance], distance);
      words[low] = is_upper ? got : words[low];
      words[low + distance] = is_upper ? words[low + distance] : got;
    }
  }
}

// The 16 rows of a result that one warp keeps, in f32. A lane has parts of two rows, its first (0) and second (1) half.
// The whole warp must call the methods that multiply or store.
template <int COLUMNS>
struct Sums {
  float values[COLUMNS / 8][4] = {};

  // Calls `visit(half, column, value)` for each of the lane's values, which it may change.
  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; n++) {
#pragma unroll
      for (int i = 0; i < 4; i++) visit(i / 2, 8 * n + 2 * lane_column() + i % 2, values[n][i]);
    }
  }

  // The 16 columns from this one on, rounded to the element type. So one product's result is the next one's operand.
  __device__ __forceinline__ Left left(int column) const {
    Left block;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float *pair = &values[column / 8 + i / 2][i % 2 * 2];
      block.pairs[i] = pack<Element>(pair[0], pair[1]);
    }
    return block;
  }

  // The reverse of `left`.
  __device__ __forceinline__ void set(int column, const Left &block) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float2 pair = unpack<Element>(block.pairs[i]);
      values[column / 8 + i / 2][i % 2 * 2] = pair.x;
      values[column / 8 + i / 2][i % 2 * 2 + 1] = pair.y;
    }
  }

  // Adds a·b to the 16 columns from this one on.
  __device__ __forceinline__ void add_block(int column, const Left &a, const Right &b) {
    mma(values[column / 8], a.pairs, b.pairs[0], b.pairs[1]);
    mma(values[column / 8 + 1], a.pairs, b.pairs[2], b.pairs[3]);
  }

  // Adds a · tile[row..row + 16, column..column + COLUMNS].
  template <class Tile>
  __device__ __forceinline__ void add_product(const Left &a, const Tile &tile, int row, int column) {
#pragma unroll
    for (int n = 0; n < COLUMNS; n += 16) add_block(n, a, tile.right(row, column + n));
  }

  // Adds a · tile[row..row + COLUMNS, column..column + 16]ᵀ.
  template <class Tile>
  __device__ __forceinline__ void add_product_transposed(const Left &a, const Tile &tile, int row, int column) {
#pragma unroll
    for (int n = 0; n < COLUMNS; n += 16) add_block(n, a, tile.right_transposed(row + n, column));
  }

  // The same two for a whole result as the left operand.
  template <int DEPTH, class Tile>
  __device__ __forceinline__ void add_product(const Sums<DEPTH> &a, const Tile &tile, int row = 0, int column = 0) {
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) add_product(a.left(k), tile, row + k, column);
  }

  template <int DEPTH, class Tile>
  __device__ __forceinline__ void add_product_transposed(const Sums<DEPTH> &a, const Tile &tile, int row = 0) {
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) add_product_transposed(a.left(k), tile, row, k);
  }

  // Adds factor · other.
  __device__ __forceinline__ void add(const Sums &other, float factor = 1.0f) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) values[i / 4][i % 4] += factor * other.values[i / 4][i % 4];
  }

  // Multiplies element by element.
  __device__ __forceinline__ void multiply(const Sums &other) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) values[i / 4][i % 4] *= other.values[i / 4][i % 4];
  }

  __device__ __forceinline__ void scale_row(int half, float factor) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i++) values[i / 2][2 * half + i % 2] *= factor;
  }

  // A copy with each column multiplied by its factor, and all by `sign`.
  __device__ __forceinline__ Sums times_columns(const float *factors, float sign = 1.0f) const {
    Sums scaled = *this;
    scaled.each([&](int, int column, float &value) { value *= sign * factors[column]; });
    return scaled;
  }

  // The dot product of one of the lane's rows with the same row of another result.
  __device__ __forceinline__ float row_dot(int half, const Sums &other) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i++)
      sum += values[i / 2][2 * half + i % 2] * other.values[i / 2][2 * half + i % 2];
    return lane_sum<4>(sum);
  }

  // Writes the first `count` columns of one of the lane's rows from `index` on. `count` may be any number.
  template <class T, int PASSES>
  __device__ __forceinline__ void store_row(bool is_aligned, int half, const Span<T, PASSES> &out, size_t index,
                                            int count) const {
    if constexpr (sizeof(T) == 2 && COLUMNS % 32 == 0) {
      // A lane's own pairs would fill only half of a sector of memory at a time.
#pragma unroll
      for (int n = 0; n < COLUMNS / 8; n += 4) {
        Packed<T, VECTOR> vector;
#pragma unroll
        for (int i = 0; i < 4; i++) vector.pairs[i] = pack<T>(values[n + i][2 * half], values[n + i][2 * half + 1]);
        exchange_in_fours(vector.pairs);
        int column = 8 * (n + lane_column());
        store(is_aligned, out, index + column, count - column, vector);
      }
    } else {
#pragma unroll
      for (int n = 0; n < COLUMNS / 8; n++) {
        int column = 8 * n + 2 * lane_column();
        store(is_aligned, out, index + column, count - column, Floats<2>{values[n][2 * half], values[n][2 * half + 1]});
      }
    }
  }

  // Writes the rows to a tile, from this row and column on.
  template <class Tile>
  __device__ __forceinline__ void write(Tile &tile, int row, int column) const {
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i++) {
      Floats<2> pair = {values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]};
      tile.template vector<2>(row + lane_row() + i % 2 * 8, column + i / 2 * 8 + 2 * lane_column()) =
          pack<Element>(pair);
    }
  }
};

// Waits until the whole block can see every copy that it has started.
INLINE void wait_for_tiles() {
  group_copies();
  wait_for_copies<0>();
  __syncthreads();
}

// A loop whose steps take their tiles from `STAGES` places in turn, so that the next steps' are copied while one's are
// used. `fill(step, stage)` starts a step's copies, and is called for the steps in their order.
template <int STAGES>
struct Pipeline {
  // Starts the first copies. The stages must not be in use.
  template <class Fill>
  INLINE void start(int steps, Fill fill) {
#pragma unroll 1
    for (int step = 0; step < (STAGES > 1 ? STAGES - 1 : 1); step++) {
      if (step < steps) fill(step, step);
      group_copies();
    }
  }

  // Calls `use(step, stage)` for each step, once its tiles have arrived, and any that were started before `start`.
  template <class Fill, class Use>
  INLINE void run(int steps, Fill fill, Use use) {
    int stage = 0;
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      wait_for_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
      __syncthreads();
      if constexpr (STAGES == 1) {
        use(step, 0);
        __syncthreads();
        if (step + 1 < steps) fill(step + 1, 0);
        group_copies();
      } else {
        // Every warp has finished with the stage before this one.
        if (step + STAGES - 1 < steps) fill(step + STAGES - 1, stage == 0 ? STAGES - 1 : stage - 1);
        group_copies();
        use(step, stage);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
      }
    }
  }
};

// In f32 there is room for only one stage.
constexpr int stages(int in_16_bits) { return IS_F32 ? 1 : in_16_bits; }
