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

#include "tile.cuh"

// Expands `X(size)` for each head size that is compiled.
#define FOR_EACH_HEAD_SIZE(X) X(64) X(96) X(128) X(256) X(512)

struct Range {
  int start, end;
};

struct Attention {
  // For each token: its position in its row, and the end of the tokens that can see it.
  In<uint32_t> positions, row_ends;
  // Each token's gap: the tokens between its row's stem and its row's own, which belong to the other rows of its group.
  // It is absent if no row has a stem.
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

  __device__ Range gap(int token) const {
    if (!gaps.data) return {0, 0};
    const uint32_t *both = gaps.at(2 * size_t(token), 2);
    return {int(both[0]), int(both[1])};
  }

  // What turns a product q·k into a score, in units of log 2. It is positive.
  __device__ float factor() const { return scale * LOG2_E; }

  __device__ Source queries(const In<Element> &x) const { return Source::of(x, size, query_heads); }
  __device__ Source keys(const In<Element> &x) const { return Source::of(x, size, key_heads); }

  // Where one head of a token begins.
  __device__ size_t query_index(uint32_t token, uint32_t head) const {
    return size_t(token) * uint32_t(query_heads * size) + head * size;
  }
  __device__ size_t key_index(uint32_t token, uint32_t head) const {
    return size_t(token) * uint32_t(key_heads * size) + head * size;
  }
};

// `SPLIT` warps share each 16 rows, and each turn of a block's loop takes `STEP` rows. Except for heads of 512 in f32,
// every choice fits in the 99 KiB of shared memory that the smallest cards give a block.
template <int SIZE_, int SPLIT, int STEP_>
struct Tiling {
  static constexpr int SIZE = SIZE_, STEP = STEP_;
  static constexpr int ROWS = 16 * TILE_WARPS / SPLIT;
  // The columns of the result that one warp keeps.
  static constexpr int COLUMNS = SIZE / SPLIT;

  INLINE int warp_row() { return warp_index() / SPLIT * 16; }
  INLINE int warp_column() { return warp_index() % SPLIT * COLUMNS; }
};

// A warp's 16 rows of a tile, as the left operand of products. If `IN_REGISTERS`, they are read only once.
template <class Shape, bool IN_REGISTERS>
struct WarpRows {
  const Tile<Shape::ROWS, Shape::SIZE> &tile;
  Left blocks[IN_REGISTERS ? Shape::SIZE / 16 : 1];

  // The tile must have arrived.
  __device__ __forceinline__ explicit WarpRows(const Tile<Shape::ROWS, Shape::SIZE> &rows) : tile(rows) {
    if constexpr (IN_REGISTERS) {
#pragma unroll
      for (int k = 0; k < Shape::SIZE; k += 16) blocks[k / 16] = tile.left(Shape::warp_row(), k);
    }
  }

  // These rows · otherᵀ
  __device__ __forceinline__ Sums<Shape::STEP> times_transposed(const Tile<Shape::STEP, Shape::SIZE> &other) const {
    Sums<Shape::STEP> products;
    constexpr int UNROLL = IS_F32 ? 2 : Shape::SIZE / 16;
#pragma unroll UNROLL
    for (int k = 0; k < Shape::SIZE; k += 16) {
      products.add_product_transposed(IN_REGISTERS ? blocks[k / 16] : tile.left(Shape::warp_row(), k), other, 0, k);
    }
    return products;
  }
};

// Writes the lane's first (0) or second (1) row of a warp's columns, if it `exists`, to the head that begins at
// `index`.
template <class Shape, class T>
INLINE void store_head(const Sums<Shape::COLUMNS> &sums, int half, bool exists, const Out<T> &out, size_t index,
                       int size) {
  with_alignment(are_aligned(size, out), [&](auto is_aligned) {
    sums.store_row(is_aligned, half, out, index + Shape::warp_column(), exists ? size - Shape::warp_column() : 0);
  });
}

// A word whose bits from `start` up to `end` are set. Both may be any number.
INLINE uint64_t bits_between(int start, int end) {
  auto bits_from = [](int first) { return first >= 64 ? 0 : ~uint64_t(0) << max(first, 0); };
  return bits_from(start) & ~bits_from(end);
}

// Replaces the values in the lane's first (0) or second (1) row whose columns' bits are not set.
template <int STEP>
INLINE void mask_row(Sums<STEP> &scores, int half, uint64_t columns, float replacement) {
  uint64_t own = columns >> 2 * lane_column();
#pragma unroll
  for (int i = 0; i < STEP / 4; i++) {
    if (!(own >> (i / 2 * 8 + i % 2) & 1)) scores.values[i / 2][2 * half + i % 2] = replacement;
  }
}

// A block of queries of one head, and the tiles of keys that they see: first shared keys, then the first query's stem,
// and then their rows' own.
// The work is query heads in x and tokens in y. The last tokens see the most keys, so they go first.
template <class Shape>
struct QueryBlock {
  const Attention &problem;
  int head, key_head, first;
  // The lane's two tokens, with the first shared key and the first other key that each sees. A token past the end sees
  // what the last one does.
  int tokens[2], first_shared[2], first_own[2];
  int shared_start, shared_end, shared_steps, stem_start, stem_end, stem_steps, own_start, own_end, steps;

  __device__ __forceinline__ explicit QueryBlock(const Attention &attention) : problem(attention) {
    head = blockIdx.x;
    key_head = head / (problem.query_heads / problem.key_heads);
    first = (gridDim.y - 1 - blockIdx.y) * Shape::ROWS;
    int end = min(first + Shape::ROWS, problem.tokens);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      tokens[half] = first + Shape::warp_row() + lane_row() + 8 * half;
      int token = min(tokens[half], end - 1), position = *problem.positions.at(token, 1);
      first_shared[half] = position - problem.window + 1;
      first_own[half] = first_own_key(problem.past + token, position, problem.gap(token), problem.window);
    }
    int position = *problem.positions.at(first, 1);
    bool is_one_row = int(*problem.row_ends.at(first, 1)) >= end;
    shared_start = max(0, (is_one_row ? position : min(position, problem.shared)) - problem.window + 1);
    shared_end = min(problem.shared, problem.past + end);
    Range gap = problem.gap(first);
    // A later row of the first query's group may see more of their stem than that query does.
    stem_start = first_own_key(problem.past + first, position, gap,
                               is_one_row || !problem.gaps.data ? problem.window : position + 1);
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
  __device__ int first_own_key(int key, int position, Range gap, int window) const {
    int first_key = max(key - (position - problem.shared), key - window + 1);
    return first_key < gap.end ? first_key - (gap.end - gap.start) : first_key;
  }

  // The keys of a step. There may be more of them than it takes.
  __device__ Range keys(int step) const {
    if (step < shared_steps) return {shared_start + step * Shape::STEP, shared_end};
    if (step < stem_steps) return {stem_start + (step - shared_steps) * Shape::STEP, stem_end};
    return {own_start + (step - stem_steps) * Shape::STEP, own_end};
  }

  __device__ bool has_token(int half) const { return tokens[half] < problem.tokens; }
  __device__ size_t head_index(int half) const { return problem.query_index(tokens[half], head); }

  // Where a token's statistic (its log-sum-exp or δ) is, in a tensor of [query heads, tokens].
  __device__ size_t statistic_index(int half) const {
    return size_t(head) * problem.tokens + min(tokens[half], problem.tokens - 1);
  }

  // Whether this is the one lane that writes such a statistic.
  __device__ bool writes_statistic(int half) const {
    return has_token(half) && lane_column() == 0 && Shape::warp_column() == 0;
  }

  __device__ __forceinline__ void fill_queries(Tile<Shape::ROWS, Shape::SIZE> &tile, const In<Element> &x) const {
    tile.fill(problem.queries(x), problem.query_index(first, head), problem.tokens - first, problem.size);
  }

  __device__ __forceinline__ void fill_keys(Tile<Shape::STEP, Shape::SIZE> &tile, const In<Element> &x,
                                            Range keys) const {
    tile.fill(problem.keys(x), problem.key_index(keys.start, key_head), keys.end - keys.start, problem.size);
  }

  // Makes a step's products −∞ where the query does not see the key.
  __device__ __forceinline__ void mask(Sums<Shape::STEP> &products, int step) const {
    Range all = keys(step);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int token = min(tokens[half], problem.tokens - 1);
      int start = (step < shared_steps ? first_shared[half] : first_own[half]) - all.start;
      int end = min(all.end, problem.past + token + 1) - all.start;
      if (start <= 0 && end >= Shape::STEP && !problem.gaps.data) continue;
      Range gap = problem.gap(token);
      mask_row(products, half, bits_between(start, end) & ~bits_between(gap.start - all.start, gap.end - all.start),
               -INFINITY);
    }
  }
};
