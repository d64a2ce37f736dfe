// What flash attention's forward and backward kernels share.
//
// The method is that of FlashAttention-2 (Dao, 2023): a block keeps a tile of queries in shared memory and loops over
// tiles of keys, or the reverse for dK and dV, so scores exist only in registers. Each warp owns 16 rows. For the
// largest heads, several warps own the same rows and each keeps a part of the result's columns, so that the sums fit in
// registers.
//
// q is [tokens, query heads · size], and k and v are [past + tokens, key heads · size]. A tile may hold the tokens of
// several rows of the batch. The kernels are compiled for a few head sizes, and a smaller head is padded with zeros.
#pragma once

#include "mma.cuh"

// Expands `X(size)` for each head size that is compiled.
#define FOR_EACH_HEAD_SIZE(X) X(64) X(96) X(128) X(256) X(512)

constexpr int ATTENTION_WARPS = 4;
constexpr int ATTENTION_THREADS = ATTENTION_WARPS * WARP;
static_assert(ATTENTION_WARPS <= F32_WARPS);

// The tokens between a row's stem and its own tokens, which belong to the other rows of its group.
struct Gap {
  int start, end;
};

struct Attention {
  // For each token: its position in its row, and the end of the tokens that can see it.
  In<uint32_t> positions, row_ends;
  // Each token's gap. It is absent if no row has a stem.
  In<uint32_t> gaps;
  // For each query head, a score with no value that joins its softmax. It may be absent.
  In<float> sinks;
  int tokens;
  // The keys in the cache, which come before the tokens' own.
  int past;
  // The keys that belong to every row: the cached ones, or the batch's prefix. Such a key's index is its position.
  int shared;
  int query_heads, key_heads, size;
  // A token sees this many positions, its own included.
  int window;
  float scale;

  __device__ Gap gap(int token) const {
    if (!gaps.data) return {0, 0};
    const uint32_t *both = gaps.at(2 * size_t(token), 2);
    return {int(both[0]), int(both[1])};
  }

  // The score of a product q·k, in units of log 2.
  __device__ float score(float product) const { return product * (scale * LOG2_E); }

  // dS = P · (dP − δ), where δ = Σ dY · Y over the query's head. The factor `scale` is applied to the finished sums.
  __device__ float score_gradient(float p, float dp, float delta) const { return p * (dp - delta); }
};

// `SPLIT` warps share each 16 rows, and each turn of a block's loop takes `STEP` rows. Except for heads of 512 in f32,
// every choice fits in the 99 KiB of shared memory that the smallest cards give a block.
template <int SIZE_, int SPLIT, int STEP_>
struct Tiling {
  static constexpr int SIZE = SIZE_, STEP = STEP_;
  static constexpr int ROWS = 16 * ATTENTION_WARPS / SPLIT;
  // The columns of the result that one warp keeps.
  static constexpr int COLUMNS = SIZE / SPLIT;
  // With two stages, the next tile is copied while this one is used.
  static constexpr int STAGES = IS_F32 ? 1 : 2;

  INLINE int warp_row() { return warp_index() / SPLIT * 16; }
  INLINE int warp_column() { return warp_index() % SPLIT * COLUMNS; }
};

// One head of `ROWS` tokens in shared memory.
template <int ROWS, int SIZE>
struct alignas(16) Tile {
  // The padding puts the same column of neighbouring rows in different banks.
  static constexpr int STRIDE = SIZE + 8;
  Element values[ROWS][STRIDE];

  // Starts to copy one head of the rows from `first` on. Rows from `end` on, and columns from `size` on, become zero.
  __device__ __forceinline__ void fill(const In<Element> &x, int heads, int head, int size, int first, int end) {
    constexpr int CHUNK = 16 / sizeof(Element), CHUNKS = SIZE / CHUNK;
    static_assert(ROWS * CHUNKS % ATTENTION_THREADS == 0);
    auto each_chunk = [&](int round, auto copy) {
      int chunk = round * ATTENTION_THREADS + threadIdx.x, row = chunk / CHUNKS, column = chunk % CHUNKS * CHUNK;
      size_t index = (size_t(first + row) * heads + head) * size + column;
      copy(reinterpret_cast<Packed<Element, CHUNK> *>(&values[row][column]), index,
           first + row < end ? size - column : 0);
    };
    constexpr int ROUNDS = ROWS * CHUNKS / ATTENTION_THREADS;
    if (size % CHUNK == 0 && is_aligned(x.data, 16)) {
#pragma unroll 4
      for (int round = 0; round < ROUNDS; round++) {
        each_chunk(round, [&](auto *to, size_t index, int count) {
          if (count > 0)
            copy_async<16>(to, x.at(index, CHUNK));
          else
            *to = {};
        });
      }
    } else {
#pragma unroll 1
      for (int round = 0; round < ROUNDS; round++) {
        each_chunk(round, [&](auto *to, size_t index, int count) { *to = load_packed<CHUNK>(x, index, count); });
      }
    }
  }
};

// A warp's 16 rows of a tile, as the left operand of products. If `IN_REGISTERS`, they are read only once.
template <int SIZE, bool IN_REGISTERS>
struct WarpRows {
  static constexpr int STRIDE = Tile<16, SIZE>::STRIDE;
  const Element *corner;
  Pair blocks[IN_REGISTERS ? SIZE / 16 : 1][4];

  // The tile must have arrived.
  __device__ __forceinline__ explicit WarpRows(const Element *first_row) : corner(first_row) {
    if constexpr (IN_REGISTERS) {
#pragma unroll
      for (int k = 0; k < SIZE / 16; k++) load_block<false, STRIDE>(blocks[k], corner + 16 * k);
    }
  }

  // products[16, STEP] = these rows · otherᵀ
  template <int STEP>
  __device__ __forceinline__ void times_transposed(const Tile<STEP, SIZE> &other, float (&products)[STEP / 8][4]) {
#pragma unroll
    for (int n = 0; n < STEP / 8; n++) products[n][0] = products[n][1] = products[n][2] = products[n][3] = 0.0f;
    constexpr int UNROLL = IN_REGISTERS ? SIZE / 16 : 2;
#pragma unroll UNROLL
    for (int k = 0; k < SIZE / 16; k++) {
      Pair(&a)[4] = blocks[IN_REGISTERS ? k : 0];
      if constexpr (!IN_REGISTERS) load_block<false, STRIDE>(a, corner + 16 * k);
#pragma unroll
      for (int n = 0; n < STEP / 16; n++) {
        Pair b[4];
        load_block<false, STRIDE>(b, &other.values[16 * n][16 * k]);
        mma(products[2 * n], a, b[0], b[2]);
        mma(products[2 * n + 1], a, b[1], b[3]);
      }
    }
  }
};

// A warp's part of a result: 16 rows of `Shape::COLUMNS` columns.
template <class Shape>
struct WarpSums {
  float sums[Shape::COLUMNS / 8][4] = {};

  // sums += weights[16, STEP] · tile. The weights are the result of a product, and are rounded to the element type.
  __device__ __forceinline__ void add_product(const float (&weights)[Shape::STEP / 8][4],
                                              const Tile<Shape::STEP, Shape::SIZE> &tile) {
#pragma unroll
    for (int k = 0; k < Shape::STEP / 16; k++) {
      Pair a[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        a[i] = pack<Element>(weights[2 * k + i / 2][i % 2 * 2], weights[2 * k + i / 2][i % 2 * 2 + 1]);
      }
#pragma unroll
      for (int n = 0; n < Shape::COLUMNS / 16; n++) {
        Pair b[4];
        load_block<true, Tile<16, Shape::SIZE>::STRIDE>(b, &tile.values[16 * k][Shape::warp_column() + 16 * n]);
        mma(sums[2 * n], a, b[0], b[1]);
        mma(sums[2 * n + 1], a, b[2], b[3]);
      }
    }
  }

  // Multiplies the lane's first (0) or second (1) row.
  __device__ __forceinline__ void scale_row(int half, float factor) {
#pragma unroll
    for (int n = 0; n < Shape::COLUMNS / 8; n++) sums[n][2 * half] *= factor, sums[n][2 * half + 1] *= factor;
  }

  // Writes the lane's first (0) or second (1) row, as the head of `size` elements that begins at `index`.
  template <class T>
  __device__ __forceinline__ void store_row(int half, const Out<T> &out, size_t index, int size) const {
#pragma unroll
    for (int n = 0; n < Shape::COLUMNS / 8; n++) {
      int column = Shape::warp_column() + 8 * n + 2 * lane_column();
      store(out, index + column, size - column, Floats<2>{sums[n][2 * half], sums[n][2 * half + 1]});
    }
  }
};

// The column of a tile of scores that a lane holds in `scores[n][i]`. Its row is the lane's first if i < 2.
INLINE int score_column(int n, int i) { return 8 * n + 2 * lane_column() + i % 2; }

INLINE void wait_for_tiles() {
  wait_for_copies();
  __syncthreads();
}

// Calls `use(step, stage)` for each step, once `fill(step, stage)` has arrived. The first step's must have arrived.
template <int STAGES, class Fill, class Use>
INLINE void for_each_step(int steps, Fill fill, Use use) {
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    bool has_next = step + 1 < steps;
    if (STAGES == 2 && has_next) fill(step + 1, (step + 1) % 2);
    use(step, step % STAGES);
    if (STAGES == 1 && has_next) {
      __syncthreads();
      fill(step + 1, 0);
    }
    if (has_next) wait_for_tiles();
  }
}

// A block of queries of one head, and the tiles of keys that they see: first shared keys, then the first query's stem,
// and then their rows' own.
// The work is query heads in x and tokens in y. The last tokens see the most keys, so they go first.
template <class Shape>
struct QueryBlock {
  const Attention &problem;
  int head, first;
  // The lane's two tokens, and their positions. A token past the end has the last one's position.
  int tokens[2], positions[2];
  int shared_start, shared_end, shared_steps, stem_start, stem_end, stem_steps, own_start, own_end, steps;

  __device__ __forceinline__ explicit QueryBlock(const Attention &attention) : problem(attention) {
    head = blockIdx.x, first = (gridDim.y - 1 - blockIdx.y) * Shape::ROWS;
    int end = min(first + Shape::ROWS, problem.tokens);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      tokens[half] = first + Shape::warp_row() + lane_row() + 8 * half;
      positions[half] = *problem.positions.at(min(tokens[half], end - 1), 1);
    }
    int position = *problem.positions.at(first, 1);
    bool is_one_row = int(*problem.row_ends.at(first, 1)) >= end;
    shared_start = max(0, (is_one_row ? position : min(position, problem.shared)) - problem.window + 1);
    shared_end = min(problem.shared, problem.past + end);
    Gap gap = problem.gap(first);
    // A later row of the first query's group may see more of their stem than that query does.
    stem_start = first_own_key(problem.past + first, position, gap, is_one_row || !problem.gaps.data ? problem.window : position + 1);
    stem_end = gap.start;
    own_start = max(stem_start, gap.end);
    own_end = problem.past + end;
    // Each count includes those before it.
    shared_steps = steps_over(shared_start, shared_end);
    stem_steps = shared_steps + steps_over(stem_start, stem_end);
    steps = stem_steps + steps_over(own_start, own_end);
  }

  INLINE int steps_over(int start, int end) { return (max(0, end - start) + Shape::STEP - 1) / Shape::STEP; }

  // The first key that is not shared and that is seen by the query whose own key is `key`.
  __device__ int first_own_key(int key, int position, Gap gap, int window) const {
    int first_key = max(key - (position - problem.shared), key - window + 1);
    return first_key < gap.end ? first_key - (gap.end - gap.start) : first_key;
  }

  __device__ int first_key(int step) const {
    if (step < shared_steps) return shared_start + step * Shape::STEP;
    return step < stem_steps ? stem_start + (step - shared_steps) * Shape::STEP : own_start + (step - stem_steps) * Shape::STEP;
  }

  __device__ int end_of_keys(int step) const { return step < shared_steps ? shared_end : step < stem_steps ? stem_end : own_end; }

  __device__ size_t head_index(int half) const {
    return (size_t(tokens[half]) * problem.query_heads + head) * problem.size;
  }

  // Where a token's statistic (its log-sum-exp or δ) is, in a tensor of [query heads, tokens].
  __device__ size_t statistic_index(int half) const {
    return size_t(head) * problem.tokens + min(tokens[half], problem.tokens - 1);
  }

  // Whether this is the one lane that writes such a statistic.
  __device__ bool writes_statistic(int half) const {
    return tokens[half] < problem.tokens && lane_column() == 0 && Shape::warp_column() == 0;
  }

  __device__ __forceinline__ void fill_queries(Tile<Shape::ROWS, Shape::SIZE> &tile, const In<Element> &x) const {
    tile.fill(x, problem.query_heads, head, problem.size, first, problem.tokens);
  }

  __device__ __forceinline__ void fill_keys(Tile<Shape::STEP, Shape::SIZE> &tile, const In<Element> &x,
                                            int step) const {
    int key_head = head / (problem.query_heads / problem.key_heads);
    tile.fill(x, problem.key_heads, key_head, problem.size, first_key(step), end_of_keys(step));
  }

  // Turns a step's products into scores, with −∞ where the query does not see the key.
  __device__ __forceinline__ void make_scores(float (&scores)[Shape::STEP / 8][4], int step) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int key = problem.past + min(tokens[half], problem.tokens - 1);
      Gap gap = problem.gap(key - problem.past);
      int start = step < shared_steps ? positions[half] - problem.window + 1 : first_own_key(key, positions[half], gap, problem.window);
      int end = min(end_of_keys(step), key + 1) - first_key(step);
      start -= first_key(step), gap.start -= first_key(step), gap.end -= first_key(step);
#pragma unroll
      for (int n = 0; n < Shape::STEP / 8; n++) {
#pragma unroll
        for (int i = 2 * half; i < 2 * half + 2; i++) scores[n][i] = problem.score(scores[n][i]);
      }
      if (start <= 0 && end >= Shape::STEP && (gap.end <= max(gap.start, 0) || gap.start >= Shape::STEP)) continue;
#pragma unroll
      for (int n = 0; n < Shape::STEP / 8; n++) {
#pragma unroll
        for (int i = 2 * half; i < 2 * half + 2; i++) {
          int column = score_column(n, i);
          if (column < start || column >= end || (column >= gap.start && column < gap.end)) scores[n][i] = -INFINITY;
        }
      }
    }
  }
};
