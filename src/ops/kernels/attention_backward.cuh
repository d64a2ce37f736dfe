// Flash attention's backward pass, for a batch with no cached keys.
//
//   P = 2^(score − log_sum)    dP = dY·Vᵀ    δ = Σ dY ⊙ Y    dS = P ⊙ (dP − δ)
//   dQ = scale · dS·K          dK = scale · dSᵀ·Q            dV = Pᵀ·dY
//
// One kernel sums dQ over keys, and a second sums dK and dV over queries. Both compute P and dP, which costs two more
// products than a single kernel would, but needs no atomics, so the gradients are the same on every run.
#pragma once

#include "attention.cuh"

template <int SIZE>
using BackwardShape = std::conditional_t<IS_F32, Tiling<SIZE, SIZE <= 128 ? 1 : 4, 16>,
                                         Tiling<SIZE, SIZE <= 128 ? 1 : SIZE / 128,
                                                SIZE <= 64    ? 64
                                                : SIZE <= 128 ? 32
                                                              : 16>>;

template <class Shape>
using BackwardRows = WarpRows<Shape::SIZE, !IS_F32 && Shape::SIZE <= 64>;

struct BackwardInputs {
  In<Element> q, k, v, dy;
  // [query heads, tokens]
  In<float> log_sums;
};

template <class Shape>
struct QueryGradientTiles {
  Tile<Shape::ROWS, Shape::SIZE> q, dy;
  Tile<Shape::STEP, Shape::SIZE> k[Shape::STAGES], v[Shape::STAGES];
};

// Writes dQ, and δ as [query heads, tokens] for the second kernel.
template <class Shape>
INLINE void query_gradient(const Attention &problem, const BackwardInputs &in, const In<Element> &y,
                           const Out<Element> &dq, const Out<float> &deltas) {
  auto &tiles = shared_memory<QueryGradientTiles<Shape>>();
  QueryBlock<Shape> block(problem);
  auto fill = [&](int step, int stage) {
    block.fill_keys(tiles.k[stage], in.k, step);
    block.fill_keys(tiles.v[stage], in.v, step);
  };
  block.fill_queries(tiles.q, in.q);
  block.fill_queries(tiles.dy, in.dy);
  fill(0, 0);

  float log_sum[2], delta[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float sum = 0.0f;
    int size = block.tokens[half] < problem.tokens ? problem.size : 0;
    for (int column = lane_column() * VECTOR; column < size; column += 4 * VECTOR) {
      size_t index = block.head_index(half) + column;
      Vector output = load(y, index, size - column), gradient = load(in.dy, index, size - column);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) sum += output[i] * gradient[i];
    }
    delta[half] = lane_sum<4>(sum);
    log_sum[half] = *in.log_sums.at(block.statistic_index(half), 1);
    if (block.writes_statistic(half)) *deltas.at(block.statistic_index(half), 1) = delta[half];
  }
  wait_for_tiles();

  BackwardRows<Shape> queries(tiles.q.values[Shape::warp_row()]), gradients(tiles.dy.values[Shape::warp_row()]);
  WarpSums<Shape> result;
  for_each_step<Shape::STAGES>(block.steps, fill, [&](int step, int stage) {
    float scores[Shape::STEP / 8][4], dp[Shape::STEP / 8][4];
    queries.times_transposed(tiles.k[stage], scores);
    gradients.times_transposed(tiles.v[stage], dp);
    block.make_scores(scores, step);
#pragma unroll
    for (int n = 0; n < Shape::STEP / 8; n++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        scores[n][i] = problem.score_gradient(fast_exp2(scores[n][i] - log_sum[i / 2]), dp[n][i], delta[i / 2]);
      }
    }
    result.add_product(scores, tiles.k[stage]);
  });

#pragma unroll
  for (int half = 0; half < 2; half++) {
    result.scale_row(half, problem.scale);
    if (block.tokens[half] < problem.tokens) result.store_row(half, dq, block.head_index(half), problem.size);
  }
}

template <class Shape>
struct KeyGradientTiles {
  Tile<Shape::ROWS, Shape::SIZE> k, v;
  struct {
    Tile<Shape::STEP, Shape::SIZE> q, dy;
    float log_sums[Shape::STEP], deltas[Shape::STEP];
    int positions[Shape::STEP];
  } stages[Shape::STAGES];
};

// How the tiles of keys are dealt to blocks. The queries that see a tile may be shared out among several blocks: a
// prefix is seen by the whole batch, and a few key heads have too few tiles to fill a card. Such blocks write f32 sums,
// as [block, row of the tile, key heads · size], and another kernel adds those up.
struct KeyParts {
  int tile_rows;
  // The first `shared_tiles` have `shared_parts` blocks each. The others have `own_parts`, which is no more.
  int shared_tiles, shared_parts, own_parts;

  __device__ int parts(int tile) const { return tile < shared_tiles ? shared_parts : own_parts; }

  __device__ int first_block(int tile) const {
    return min(tile, shared_tiles) * shared_parts + max(tile - shared_tiles, 0) * own_parts;
  }

  __device__ int tile(int block) const {
    int own = block - shared_tiles * shared_parts;
    return own < 0 ? block / shared_parts : shared_tiles + own / own_parts;
  }
};

struct KeyGradients {
  Out<Element> dk, dv;
  // Absent if no tile has several blocks.
  Out<float> partial_dk, partial_dv;
};

// Writes dK and dV. A block takes a tile of keys, and its part of the queries that see them in the heads of their
// group. Its scores are transposed: rows are keys, and columns are queries. The work is key heads in x, and in y a
// tile's rows for each block.
template <class Shape>
INLINE void key_gradient(const Attention &problem, const BackwardInputs &in, const In<float> &deltas,
                         const KeyParts &split, const KeyGradients &out) {
  auto &tiles = shared_memory<KeyGradientTiles<Shape>>();
  int key_head = blockIdx.x, group = problem.query_heads / problem.key_heads;
  int tile = split.tile(blockIdx.y), parts = split.parts(tile), part = blockIdx.y - split.first_block(tile);
  int first = tile * Shape::ROWS, last = min(first + Shape::ROWS, problem.tokens) - 1;
  // Shared keys are seen from every row.
  int end = first < problem.shared ? problem.tokens : min(int(*problem.row_ends.at(last, 1)), last + problem.window);
  // So is a stem from every row of its group, and those may lie further off than the window is long.
#pragma unroll 1
  for (int key = first; problem.gaps.data && key <= last; key++) end = max(end, int(*problem.row_ends.at(key, 1)));
  int steps_in_head = (end - first + Shape::STEP - 1) / Shape::STEP;
  auto steps_before = [&](int part) { return int(size_t(group) * steps_in_head * part / parts); };
  int skipped = steps_before(part), steps = steps_before(part + 1) - skipped;
  auto first_query = [&](int step) { return first + (skipped + step) % steps_in_head * Shape::STEP; };

  auto fill = [&](int step, int stage) {
    auto &to = tiles.stages[stage];
    int head = key_head * group + (skipped + step) / steps_in_head, start = first_query(step);
    to.q.fill(in.q, problem.query_heads, head, problem.size, start, end);
    to.dy.fill(in.dy, problem.query_heads, head, problem.size, start, end);
    if (int column = threadIdx.x; column < Shape::STEP) {
      int token = min(start + column, end - 1);
      copy_async<4>(&to.log_sums[column], in.log_sums.at(size_t(head) * problem.tokens + token, 1));
      copy_async<4>(&to.deltas[column], deltas.at(size_t(head) * problem.tokens + token, 1));
      copy_async<4>(&to.positions[column], problem.positions.at(token, 1));
    }
  };
  tiles.k.fill(in.k, problem.key_heads, key_head, problem.size, first, problem.tokens);
  tiles.v.fill(in.v, problem.key_heads, key_head, problem.size, first, problem.tokens);
  fill(0, 0);

  // The lane's two keys. Each is seen by the queries from itself up to `seen_until`, whose position is below `horizon`.
  int keys[2], seen_until[2], horizon[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    keys[half] = first + Shape::warp_row() + lane_row() + 8 * half;
    seen_until[half] = keys[half] <= last ? min(int(*problem.row_ends.at(keys[half], 1)), end) : 0;
    horizon[half] = int(*problem.positions.at(min(keys[half], last), 1)) + problem.window;
  }
  wait_for_tiles();

  BackwardRows<Shape> key_rows(tiles.k.values[Shape::warp_row()]), value_rows(tiles.v.values[Shape::warp_row()]);
  WarpSums<Shape> key_sums, value_sums;
  for_each_step<Shape::STAGES>(steps, fill, [&](int step, int stage) {
    auto &queries = tiles.stages[stage];
    int start = first_query(step);
    float p[Shape::STEP / 8][4], ds[Shape::STEP / 8][4];
    key_rows.times_transposed(queries.q, p);
#pragma unroll
    for (int n = 0; n < Shape::STEP / 8; n++) {
#pragma unroll
      for (int i = 0; i < 4; i++) p[n][i] = fast_exp2(problem.score(p[n][i]) - queries.log_sums[score_column(n, i)]);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      // Two tokens' positions are never further apart than the tokens are.
      if (start >= keys[half] && start + Shape::STEP <= min(seen_until[half], keys[half] + problem.window)) continue;
#pragma unroll
      for (int n = 0; n < Shape::STEP / 8; n++) {
#pragma unroll
        for (int i = 2 * half; i < 2 * half + 2; i++) {
          int column = score_column(n, i), query = start + column;
          if (query < keys[half] || query >= seen_until[half] || queries.positions[column] >= horizon[half])
            p[n][i] = 0.0f;
        }
      }
    }
    value_sums.add_product(p, queries.dy);
    value_rows.times_transposed(queries.dy, ds);
#pragma unroll
    for (int n = 0; n < Shape::STEP / 8; n++) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        ds[n][i] = problem.score_gradient(p[n][i], ds[n][i], queries.deltas[score_column(n, i)]);
    }
    key_sums.add_product(ds, queries.q);
  });

#pragma unroll
  for (int half = 0; half < 2; half++) {
    if (keys[half] > last) continue;
    size_t row = parts == 1 ? keys[half] : size_t(blockIdx.y) * Shape::ROWS + keys[half] - first;
    size_t index = (row * problem.key_heads + key_head) * problem.size;
    key_sums.scale_row(half, problem.scale);
    if (parts == 1) {
      key_sums.store_row(half, out.dk, index, problem.size);
      value_sums.store_row(half, out.dv, index, problem.size);
    } else {
      key_sums.store_row(half, out.partial_dk, index, problem.size);
      value_sums.store_row(half, out.partial_dv, index, problem.size);
    }
  }
}

// Adds up the sums of the tiles that had several blocks, in order. Those tiles come first, and dk and dv are their
// keys. The work is those keys in x, key heads · size in y, and in z two: for dk and for dv.
KERNEL(attention_dkv_sum, ROWWISE, KeyParts split, In<float> partial_dk, In<float> partial_dv, Out<Element> dk,
       Out<Element> dv, int width) {
  int key = blockIdx.x, tile = key / split.tile_rows, column = rowwise_column();
  if (column >= width) return;
  In<float> partials = blockIdx.z == 0 ? partial_dk : partial_dv;
  Vector sum = {};
#pragma unroll 4
  for (int part = 0; part < split.parts(tile); part++) {
    size_t row = size_t(split.first_block(tile) + part) * split.tile_rows + key % split.tile_rows;
    sum = add(sum, load(partials, row * width + column, width - column));
  }
  store(blockIdx.z == 0 ? dk : dv, size_t(key) * width + column, width - column, sum);
}

template <class Shape>
constexpr Geometry QUERY_GRADIENT_GEOMETRY = {ATTENTION_THREADS, sizeof(QueryGradientTiles<Shape>), 1, Shape::ROWS};
template <class Shape>
constexpr Geometry KEY_GRADIENT_GEOMETRY = {ATTENTION_THREADS, sizeof(KeyGradientTiles<Shape>), 1, Shape::ROWS};

#define ATTENTION_BACKWARD(SIZE)                                                                                  \
  KERNEL(attention_dq_##SIZE, QUERY_GRADIENT_GEOMETRY<BackwardShape<SIZE>>, Attention problem, BackwardInputs in, \
         In<Element> y, Out<Element> dq, Out<float> deltas) {                                                     \
    query_gradient<BackwardShape<SIZE>>(problem, in, y, dq, deltas);                                              \
  }                                                                                                               \
  KERNEL(attention_dkv_##SIZE, KEY_GRADIENT_GEOMETRY<BackwardShape<SIZE>>, Attention problem, BackwardInputs in,  \
         In<float> deltas, KeyParts split, KeyGradients out) {                                                    \
    key_gradient<BackwardShape<SIZE>>(problem, in, deltas, split, out);                                           \
  }
FOR_EACH_HEAD_SIZE(ATTENTION_BACKWARD)
