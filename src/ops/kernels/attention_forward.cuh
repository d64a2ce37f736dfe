// Flash attention's forward pass: y = softmax(scale · q·kᵀ)·v, with a running maximum and sum for each query.
//
// It also writes log₂ Σ 2^score for each head and query, from which the backward pass makes the probabilities again.
#pragma once

#include "attention.cuh"

template <int SIZE>
using ForwardShape = std::conditional_t<IS_F32, Tiling<SIZE, SIZE <= 128 ? 1 : 4, 16>,
                                        Tiling<SIZE, SIZE <= 256 ? 1 : 2,
                                               SIZE <= 96    ? 64
                                               : SIZE <= 128 ? 32
                                                             : 16>>;

template <class Shape>
struct ForwardTiles {
  Tile<Shape::ROWS, Shape::SIZE> q;
  Tile<Shape::STEP, Shape::SIZE> k[Shape::STAGES], v[Shape::STAGES];
};

template <class Shape>
INLINE void attention_forward(const Attention &problem, const In<Element> &q, const In<Element> &k,
                              const In<Element> &v, const Out<Element> &y, const Out<float> &log_sums) {
  auto &tiles = shared_memory<ForwardTiles<Shape>>();
  QueryBlock<Shape> block(problem);
  auto fill = [&](int step, int stage) {
    block.fill_keys(tiles.k[stage], k, step);
    block.fill_keys(tiles.v[stage], v, step);
  };
  block.fill_queries(tiles.q, q);
  fill(0, 0);
  wait_for_tiles();

  WarpRows<Shape::SIZE, !IS_F32 && Shape::SIZE <= 128> queries(tiles.q.values[Shape::warp_row()]);
  WarpSums<Shape> output;
  // For the lane's two rows: the largest score so far, and this lane's part of Σ 2^(score − largest). A sink is
  // the first score, which one of a row's four lanes counts.
  float first = problem.sinks.data ? LOG2_E * *problem.sinks.at(block.head, 1) : -INFINITY;
  float counted = problem.sinks.data && lane_column() == 0;
  float largest[2] = {first, first}, total[2] = {counted, counted};
  for_each_step<Shape::STAGES>(block.steps, fill, [&](int step, int stage) {
    float scores[Shape::STEP / 8][4];
    queries.times_transposed(tiles.k[stage], scores);
    block.make_scores(scores, step);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float most = largest[half];
#pragma unroll
      for (int n = 0; n < Shape::STEP / 8; n++) most = fmaxf(most, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
      most = lane_max<4>(most);
      // A row may have seen no key yet, and −∞ − −∞ is not a number.
      float shift = most == -INFINITY ? 0.0f : most;
      float shrink = fast_exp2(largest[half] - shift);
      largest[half] = most;
      total[half] *= shrink;
      output.scale_row(half, shrink);
#pragma unroll
      for (int n = 0; n < Shape::STEP / 8; n++) {
#pragma unroll
        for (int i = 2 * half; i < 2 * half + 2; i++) total[half] += scores[n][i] = fast_exp2(scores[n][i] - shift);
      }
    }
    output.add_product(scores, tiles.v[stage]);
  });

#pragma unroll
  for (int half = 0; half < 2; half++) {
    float sum = lane_sum<4>(total[half]);
    output.scale_row(half, 1.0f / sum);
    if (block.tokens[half] < problem.tokens) output.store_row(half, y, block.head_index(half), problem.size);
    if (block.writes_statistic(half)) *log_sums.at(block.statistic_index(half), 1) = largest[half] + log2f(sum);
  }
}

template <class Shape>
constexpr Geometry FORWARD_GEOMETRY = {ATTENTION_THREADS, sizeof(ForwardTiles<Shape>), 1, Shape::ROWS};

#define ATTENTION_FORWARD(SIZE)                                                                                   \
  KERNEL(attention_##SIZE, FORWARD_GEOMETRY<ForwardShape<SIZE>>, Attention problem, In<Element> q, In<Element> k, \
         In<Element> v, Out<Element> y, Out<float> log_sums) {                                                    \
    attention_forward<ForwardShape<SIZE>>(problem, q, k, v, y, log_sums);                                         \
  }
FOR_EACH_HEAD_SIZE(ATTENTION_FORWARD)
