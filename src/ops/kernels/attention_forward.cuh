// Flash attention's forward pass: y = softmax(scale · q·kᵀ)·v, with a running maximum and sum for each query.
//
// It also writes log₂ Σ 2^score for each head and query, from which the backward pass makes the probabilities again.
#pragma once

#include "attention.cuh"

template <int SIZE>
using ForwardShape = std::conditional_t<IS_F32, Tiling<SIZE, SIZE <= 128 ? 1 : 4, 16>,
                                        Tiling<SIZE, SIZE <= 256 ? 1 : 2, SIZE <= 128 ? 64 : 32>>;

template <class Shape>
constexpr bool HOLDS_QUERIES = !IS_F32 && Shape::SIZE <= 128;

// There is one tile of keys and one of values. Each is copied while the other is used.
template <class Shape, bool = HOLDS_QUERIES<Shape>>
struct ForwardTiles {
  Tile<Shape::ROWS, Shape::SIZE> q;
  Tile<Shape::STEP, Shape::SIZE> k, v;
};

// Queries that are held in registers only pass through shared memory, before the first values come.
template <class Shape>
struct ForwardTiles<Shape, true> {
  Tile<Shape::STEP, Shape::SIZE> k;
  union {
    Tile<Shape::ROWS, Shape::SIZE> q;
    Tile<Shape::STEP, Shape::SIZE> v;
  };
};

// For each of a lane's two rows: the largest score so far, and the lane's part of Σ 2^(score − largest).
struct RunningSoftmax {
  float largest[2], total[2];

  // Turns products into terms of that sum, and shrinks what the earlier terms have given by as much as they shrink.
  template <int STEP, int COLUMNS>
  __device__ __forceinline__ void weigh(Sums<STEP> &products, float factor, Sums<COLUMNS> &output) {
    float most[2] = {-INFINITY, -INFINITY}, shift[2];
    products.each([&](int half, int, float product) { most[half] = fmaxf(most[half], product); });
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float before = largest[half];
      largest[half] = fmaxf(before, factor * lane_max<4>(most[half]));
      // A row may have seen no key yet, and −∞ − −∞ is not a number.
      shift[half] = largest[half] == -INFINITY ? 0.0f : largest[half];
      float shrink = fast_exp2(before - shift[half]);
      total[half] *= shrink;
      output.scale_row(half, shrink);
    }
    products.each([&](int half, int, float &product) {
      product = fast_exp2(factor * product - shift[half]);
      total[half] += product;
    });
  }
};

template <class Shape>
INLINE void attention_forward(const Attention &problem, const In<Element> &q, const In<Element> &k,
                              const In<Element> &v, const Out<Element> &y, const Out<float> &log_sums) {
  auto &tiles = shared_memory<ForwardTiles<Shape>>();
  QueryBlock<Shape> block(problem);
  block.fill_queries(tiles.q, q);
  block.fill_keys(tiles.k, k, block.keys(0));
  wait_for_tiles();

  WarpRows<Shape, HOLDS_QUERIES<Shape>> queries(tiles.q);
  Sums<Shape::COLUMNS> output;
  // A sink is the first score, which one of a row's four lanes counts.
  float first = problem.sinks.data ? LOG2_E * *problem.sinks.at(block.head, 1) : -INFINITY;
  float counted = problem.sinks.data && lane_column() == 0;
  RunningSoftmax softmax = {{first, first}, {counted, counted}};
#pragma unroll 1
  for (int step = 0; step < block.steps; step++) {
    wait_for_tiles();
    block.fill_keys(tiles.v, v, block.keys(step));
    Sums<Shape::STEP> scores = queries.times_transposed(tiles.k);
    block.mask(scores, step);
    wait_for_tiles();
    if (step + 1 < block.steps) block.fill_keys(tiles.k, k, block.keys(step + 1));
    softmax.weigh(scores, problem.factor(), output);
    output.add_product(scores, tiles.v, 0, Shape::warp_column());
  }

#pragma unroll
  for (int half = 0; half < 2; half++) {
    float sum = lane_sum<4>(softmax.total[half]);
    output.scale_row(half, 1.0f / sum);
    store_head<Shape>(output, half, block.has_token(half), y, block.head_index(half), problem.size);
    if (block.writes_statistic(half)) *log_sums.at(block.statistic_index(half), 1) = softmax.largest[half] + log2f(sum);
  }
}

// With three blocks, heads of 96 and 128 would spill registers on sm_80.
constexpr unsigned forward_blocks(int size) {
  if (IS_F32 || size > 128) return 1;
  return size <= 64 ? 4 : 2;
}

template <class Shape>
constexpr Geometry FORWARD_GEOMETRY = tiled<ForwardTiles<Shape>>(1, Shape::ROWS, 1, forward_blocks(Shape::SIZE));

#define ATTENTION_FORWARD(SIZE)                                                                                   \
  KERNEL(attention_##SIZE, FORWARD_GEOMETRY<ForwardShape<SIZE>>, Attention problem, In<Element> q, In<Element> k, \
         In<Element> v, Out<Element> y, Out<float> log_sums) {                                                    \
    attention_forward<ForwardShape<SIZE>>(problem, q, k, v, y, log_sums);                                         \
  }
FOR_EACH_HEAD_SIZE(ATTENTION_FORWARD)
