// The cache of keys and values, and attention for rows that have one new token. cache_slots.rs describes the slots.
#pragma once
#include "common.cuh"

// The work is tokens in x and columns in y.
KERNEL(write_cache, ROWWISE, In<uint32_t> slots, In<Element> k, In<Element> v, Out<Element> keys, Out<Element> values, int width) {
  int column = rowwise_column(), count = width - column;
  if (count <= 0) return;
  size_t from = size_t(blockIdx.x) * width + column, to = size_t(*slots.at(blockIdx.x, 1)) * width + column;
  store(keys, to, count, load(k, from, count));
  store(values, to, count, load(v, from, count));
}

struct Decoding {
  In<uint32_t> slots, starts;
  // A score for each query head. It may be absent.
  In<float> sinks;
  int query_heads, key_heads, size, window;
  float scale;
};

// fused/decoding.rs has a copy of `MAX_HEAD_SIZE`.
constexpr int DECODING_WARPS = 8, MAX_HEAD_SIZE = 512;
// A warp loads this many keys at once, to hide the memory's latency.
constexpr int KEYS_AT_ONCE = 4;

// What each warp has found among its keys: the largest score, the sum of 2^(score − largest), and the values so weighted.
struct DecodingSums {
  float largest[DECODING_WARPS], total[DECODING_WARPS], values[DECODING_WARPS][MAX_HEAD_SIZE];
};
constexpr Geometry DECODING_GEOMETRY = {DECODING_WARPS * WARP, sizeof(DecodingSums)};

// The work is query heads in x and rows in y. The warps share out the keys, and a warp's lanes the columns of a head.
KERNEL(decoding_attention, DECODING_GEOMETRY, Decoding problem, In<Element> q, In<Element> keys, In<Element> values, Out<Element> y) {
  auto &sums = shared_memory<DecodingSums>();
  int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, size = problem.size;
  int key_head = blockIdx.x / (problem.query_heads / problem.key_heads);
  int end = *problem.starts.at(blockIdx.y + 1, 1), start = max(int(*problem.starts.at(blockIdx.y, 1)), end - problem.window);
  size_t own = (size_t(blockIdx.y) * problem.query_heads + blockIdx.x) * size;
  for (int column = lane; column < size; column += WARP) sums.values[warp][column] = 0.0f;
  float largest = -INFINITY, total = 0.0f;
  for (int first = start + warp * KEYS_AT_ONCE; first < end; first += DECODING_WARPS * KEYS_AT_ONCE) {
    size_t places[KEYS_AT_ONCE];
    Floats<KEYS_AT_ONCE> scores = {};
#pragma unroll
    for (int i = 0; i < KEYS_AT_ONCE; i++) {
      places[i] = (size_t(*problem.slots.at(min(first + i, end - 1), 1)) * problem.key_heads + key_head) * size;
    }
    for (int column = lane; column < size; column += WARP) {
      float query = float(*q.at(own + column, 1));
#pragma unroll
      for (int i = 0; i < KEYS_AT_ONCE; i++) scores[i] += query * float(*keys.at(places[i] + column, 1));
    }
    float before = largest;
#pragma unroll
    for (int i = 0; i < KEYS_AT_ONCE; i++) {
      float score = lane_sum(scores[i]) * problem.scale * LOG2_E;
      scores[i] = first + i < end ? score : -INFINITY;
      largest = fmaxf(largest, scores[i]);
    }
    float keep = fast_exp2(before - largest);
    total *= keep;
#pragma unroll
    for (int i = 0; i < KEYS_AT_ONCE; i++) scores[i] = fast_exp2(scores[i] - largest), total += scores[i];
    for (int column = lane; column < size; column += WARP) {
      float sum = sums.values[warp][column] * keep;
#pragma unroll
      for (int i = 0; i < KEYS_AT_ONCE; i++) sum += scores[i] * float(*values.at(places[i] + column, 1));
      sums.values[warp][column] = sum;
    }
  }
  if (lane == 0) sums.largest[warp] = largest, sums.total[warp] = total;
  __syncthreads();
  float sink = problem.sinks.data ? *problem.sinks.at(blockIdx.x, 1) * LOG2_E : -INFINITY;
  largest = sink;
  for (int other = 0; other < DECODING_WARPS; other++) largest = fmaxf(largest, sums.largest[other]);
  for (int column = threadIdx.x; column < size; column += DECODING_GEOMETRY.threads) {
    float sum = 0.0f, denominator = fast_exp2(sink - largest);
    for (int other = 0; other < DECODING_WARPS; other++) {
      float factor = fast_exp2(sums.largest[other] - largest);
      sum += factor * sums.values[other][column], denominator += factor * sums.total[other];
    }
    *y.at(own + column, 1) = Element(sum / denominator);
  }
}
