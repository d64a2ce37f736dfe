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

constexpr int BACKWARD_STAGES = stages(2);

template <class Shape>
using BackwardRows = WarpRows<Shape, !IS_F32 && Shape::SIZE <= 64>;

struct BackwardInputs {
  In<Element> q, k, v, dy;
  // [query heads, tokens]
  In<float> log_sums;
};

template <class Shape>
struct QueryGradientTiles {
  Tile<Shape::ROWS, Shape::SIZE> q, dy;
  Tile<Shape::STEP, Shape::SIZE> k[BACKWARD_STAGES], v[BACKWARD_STAGES];
};

// Writes dQ, and δ as [query heads, tokens] for the second kernel.
template <class Shape>
INLINE void query_gradient(const Attention &problem, const BackwardInputs &in, const In<Element> &y,
                           const Out<Element> &dq, const Out<float> &deltas) {
  auto &tiles = shared_memory<QueryGradientTiles<Shape>>();
  QueryBlock<Shape> block(problem);
  auto fill = [&](int step, int stage) {
    block.fill_keys(tiles.k[stage], in.k, block.keys(step));
    block.fill_keys(tiles.v[stage], in.v, block.keys(step));
  };
  block.fill_queries(tiles.q, in.q);
  block.fill_queries(tiles.dy, in.dy);
  Pipeline<BACKWARD_STAGES>::start(block.steps, fill);

  float log_sum[2], delta[2] = {};
  with_alignment(are_aligned(problem.size, y, in.dy), [&](auto is_aligned) {
    constexpr int UNROLL = decltype(is_aligned)() ? 2 : 1;
#pragma unroll UNROLL
    for (int start = 0; start < Shape::SIZE; start += 4 * VECTOR) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        int column = start + lane_column() * VECTOR, count = block.has_token(half) ? problem.size - column : 0;
        size_t index = block.head_index(half) + column;
        delta[half] += dot(load(is_aligned, y, index, count), load(is_aligned, in.dy, index, count));
      }
    }
  });
#pragma unroll
  for (int half = 0; half < 2; half++) {
    delta[half] = lane_sum<4>(delta[half]);
    log_sum[half] = *in.log_sums.at(block.statistic_index(half), 1);
    if (block.writes_statistic(half)) *deltas.at(block.statistic_index(half), 1) = delta[half];
  }
  wait_for_tiles();

  BackwardRows<Shape> queries(tiles.q), gradients(tiles.dy);
  Sums<Shape::COLUMNS> result;
  Pipeline<BACKWARD_STAGES>::run(block.steps, fill, [&](int step, int stage) {
    Sums<Shape::STEP> scores = queries.times_transposed(tiles.k[stage]);
    block.mask(scores, step);
    Sums<Shape::STEP> dp = gradients.times_transposed(tiles.v[stage]);
    scores.each([&](int half, int, float &value) { value = fast_exp2(problem.factor() * value - log_sum[half]); });
    dp.each([&](int half, int, float &value) { value -= delta[half]; });
    scores.multiply(dp);
    result.add_product(scores, tiles.k[stage], 0, Shape::warp_column());
  });

#pragma unroll
  for (int half = 0; half < 2; half++) {
    result.scale_row(half, problem.scale);
    store_head<Shape>(result, half, block.has_token(half), dq, block.head_index(half), problem.size);
  }
}

template <class Shape>
struct KeyGradientTiles {
  Tile<Shape::ROWS, Shape::SIZE> k, v;
  struct {
    Tile<Shape::STEP, Shape::SIZE> q, dy;
    float log_sums[Shape::STEP], deltas[Shape::STEP];
    int positions[Shape::STEP];
  } stages[BACKWARD_STAGES];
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
  int steps_in_head = divide_up(end - first, Shape::STEP);
  auto steps_before = [&](int part) { return int(size_t(group) * steps_in_head * part / parts); };
  int skipped = steps_before(part), steps = steps_before(part + 1) - skipped;
  // The steps go through one head's queries, and then through the next head's.
  int first_start = first + skipped % steps_in_head * Shape::STEP;
  auto next_start = [&](int start) { return start + Shape::STEP < end ? start + Shape::STEP : first; };

  int filled_head = key_head * group + skipped / steps_in_head, filled_start = first_start;
  auto fill = [&](int, int stage) {
    auto &to = tiles.stages[stage];
    size_t corner = problem.query_index(filled_start, filled_head);
    to.q.fill(problem.queries(in.q), corner, end - filled_start, problem.size);
    to.dy.fill(problem.queries(in.dy), corner, end - filled_start, problem.size);
    if (int column = threadIdx.x; column < Shape::STEP) {
      int token = min(filled_start + column, end - 1);
      size_t statistic = size_t(filled_head) * problem.tokens + token;
      copy_async<4>(&to.log_sums[column], in.log_sums.from(statistic));
      copy_async<4>(&to.deltas[column], deltas.from(statistic));
      copy_async<4>(&to.positions[column], problem.positions.from(token));
    }
    filled_start = next_start(filled_start);
    filled_head += filled_start == first;
  };
  tiles.k.fill(problem.keys(in.k), problem.key_index(first, key_head), problem.tokens - first, problem.size);
  tiles.v.fill(problem.keys(in.v), problem.key_index(first, key_head), problem.tokens - first, problem.size);
  Pipeline<BACKWARD_STAGES>::start(steps, fill);

  // The lane's two keys. Each is seen by the queries from itself up to `seen_until`, whose position is below `horizon`.
  int keys[2], seen_until[2], horizon[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    keys[half] = first + Shape::warp_row() + lane_row() + 8 * half;
    seen_until[half] = keys[half] <= last ? min(int(*problem.row_ends.at(keys[half], 1)), end) : 0;
    horizon[half] = int(*problem.positions.at(min(keys[half], last), 1)) + problem.window;
  }
  wait_for_tiles();

  BackwardRows<Shape> key_rows(tiles.k), value_rows(tiles.v);
  Sums<Shape::COLUMNS> key_sums, value_sums;
  int start = first_start;
  Pipeline<BACKWARD_STAGES>::run(steps, fill, [&](int, int stage) {
    auto &queries = tiles.stages[stage];
    Sums<Shape::STEP> p = key_rows.times_transposed(queries.q);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (start >= keys[half] && start + Shape::STEP <= seen_until[half]) continue;
      mask_row(p, half, bits_between(keys[half] - start, seen_until[half] - start), -INFINITY);
    }
    // Two tokens' positions are never further apart than the tokens are.
    if (min(start + Shape::STEP, end) > first + problem.window) {
      p.each([&](int half, int column, float &value) {
        value = queries.positions[column] < horizon[half] ? value : -INFINITY;
      });
    }
    Sums<Shape::STEP> ds = value_rows.times_transposed(queries.dy);
    p.each(
        [&](int, int column, float &value) { value = fast_exp2(problem.factor() * value - queries.log_sums[column]); });
    value_sums.add_product(p, queries.dy, 0, Shape::warp_column());
    ds.each([&](int, int column, float &value) { value -= queries.deltas[column]; });
    ds.multiply(p);
    key_sums.add_product(ds, queries.q, 0, Shape::warp_column());
    start = next_start(start);
  });

#pragma unroll
  for (int half = 0; half < 2; half++) {
    bool exists = keys[half] <= last;
    key_sums.scale_row(half, problem.scale);
    if (parts == 1) {
      size_t index = problem.key_index(keys[half], key_head);
      store_head<Shape>(key_sums, half, exists, out.dk, index, problem.size);
      store_head<Shape>(value_sums, half, exists, out.dv, index, problem.size);
    } else {
      size_t index = problem.key_index(blockIdx.y * Shape::ROWS + keys[half] - first, key_head);
      store_head<Shape>(key_sums, half, exists, out.partial_dk, index, problem.size);
      store_head<Shape>(value_sums, half, exists, out.partial_dv, index, problem.size);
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
  with_alignment(are_aligned(width, partials, dk, dv), [&](auto is_aligned) {
    Vector sum = {};
#pragma unroll 4
    for (int part = 0; part < split.parts(tile); part++) {
      size_t row = size_t(split.first_block(tile) + part) * split.tile_rows + key % split.tile_rows;
      sum = add(sum, load(is_aligned, partials, row * width + column, width - column));
    }
    store(is_aligned, blockIdx.z == 0 ? dk : dv, size_t(key) * width + column, width - column, sum);
  });
}

template <class Shape>
constexpr Geometry QUERY_GRADIENT_GEOMETRY = tiled<QueryGradientTiles<Shape>>(1, Shape::ROWS, 1,
                                                                              !IS_F32 && Shape::SIZE <= 128 ? 3 : 1);
template <class Shape>
constexpr Geometry KEY_GRADIENT_GEOMETRY = tiled<KeyGradientTiles<Shape>>(1, Shape::ROWS);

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
