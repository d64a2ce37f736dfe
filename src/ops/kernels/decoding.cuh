// The cache of keys and values, and attention for rows that have one new token. cache_slots.rs describes the slots.
#pragma once
#include "tile.cuh"

// The work is tokens in x and columns in y.
KERNEL(write_cache, ROWWISE, In<uint32_t> slots, In<Element> k, In<Element> v, Out<Element> keys, Out<Element> values,
       int width) {
  int column = rowwise_column(), count = width - column;
  if (count <= 0) return;
  size_t from = size_t(blockIdx.x) * width + column, to = size_t(*slots.at(blockIdx.x, 1)) * width + column;
  with_alignment(are_aligned(width, k, v, keys, values), [&](auto is_aligned) {
    store(is_aligned, keys, to, count, load_packed(is_aligned, k, from, count));
    store(is_aligned, values, to, count, load_packed(is_aligned, v, from, count));
  });
}

// A row's keys are split into spans of this many, from the first that it sees. So its result does not depend on the
// other rows. A block takes one span for up to 16 query heads that share their keys, as the rows of its products.
constexpr int SPAN = 32 * TILE_WARPS, SPAN_COLUMNS = 16 * TILE_WARPS, SPAN_STAGES = stages(3);

struct Decoding {
  In<uint32_t> slots, starts;
  // A score for each query head. It may be absent.
  In<float> sinks;
  int query_heads, key_heads, size, window;
  // How many spans the longest row has.
  int spans;
  float scale;

  // The row's keys are those in the slots from `start` up to `end`.
  __device__ int end(int row) const { return *starts.at(row + 1, 1); }
  __device__ int start(int row) const { return max(int(*starts.at(row, 1)), end(row) - window); }
};

// Attention over each span by itself, if there are several: [rows, query heads, spans], and for the outputs the head's
// size.
template <class Values>
struct SpanResults {
  Values outputs, log_sums;
};

struct SpanTiles {
  // Some columns of the queries and the keys, or in later steps of the values.
  struct {
    Tile<16, SPAN_COLUMNS> q;
    Tile<SPAN, SPAN_COLUMNS> cached;
  } stages[SPAN_STAGES];
  Tile<16, SPAN> p;
  uint32_t slots[SPAN];
  // For each warp's keys and each head: the largest score, and the sum of the terms in p.
  float largest[TILE_WARPS][16], totals[TILE_WARPS][16];
};

constexpr Geometry SPAN_GEOMETRY = tiled<SpanTiles>(16, 1, SPAN);

// Writes 2^(score − largest) to `tiles.p`, for the warp's 32 keys of `count`. `largest` comes with the sinks' scores.
INLINE void weigh_span(SpanTiles &tiles, Sums<32> &products, int count, float factor, float (&largest)[2]) {
  float most[2] = {-INFINITY, -INFINITY}, total[2] = {};
  products.each([&](int half, int key, float &value) {
    value = 32 * warp_index() + key < count ? factor * value : -INFINITY;
    most[half] = fmaxf(most[half], value);
  });
#pragma unroll
  for (int half = 0; half < 2; half++) {
    most[half] = lane_max<4>(most[half]);
    if (lane_column() == 0) tiles.largest[warp_index()][8 * half + lane_row()] = most[half];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * TILE_WARPS; i++)
    largest[i % 2] = fmaxf(largest[i % 2], tiles.largest[i / 2][i % 2 * 8 + lane_row()]);
  products.each([&](int half, int, float &value) {
    value = fast_exp2(value - largest[half]);
    total[half] += value;
  });
  products.write(tiles.p, 0, 32 * warp_index());
#pragma unroll
  for (int half = 0; half < 2; half++) {
    total[half] = lane_sum<4>(total[half]);
    if (lane_column() == 0) tiles.totals[warp_index()][8 * half + lane_row()] = total[half];
  }
}

// The work is in x each key head's query heads, rounded up to a multiple of 16, in y rows, and in z the most keys that
// a row sees. With one span it writes y, and otherwise `out`.
KERNEL(decoding_attention, SPAN_GEOMETRY, Decoding problem, In<Element> q, In<Element> keys, In<Element> values,
       Out<Element> y, SpanResults<Out<float>> out) {
  auto &tiles = shared_memory<SpanTiles>();
  int row = blockIdx.y, span = blockIdx.z, size = problem.size;
  int first_key = problem.start(row) + span * SPAN, count = min(SPAN, problem.end(row) - first_key);
  if (count <= 0) return;
  int group = problem.query_heads / problem.key_heads, key_head = blockIdx.x / divide_up(group, 16);
  int skipped = blockIdx.x % divide_up(group, 16) * 16, first_head = key_head * group + skipped,
      heads = group - skipped;
  size_t first_query = size_t(row) * problem.query_heads + first_head;
  tiles.slots[threadIdx.x] = *problem.slots.at(first_key + min(int(threadIdx.x), count - 1), 1);
  __syncthreads();

  int slices = divide_up(size, SPAN_COLUMNS);
  auto fill = [&](int step, int stage) {
    bool is_of_keys = step < slices;
    int column = (is_of_keys ? step : step - slices) * SPAN_COLUMNS;
    if (is_of_keys) tiles.stages[stage].q.fill(Source::of(q, size), first_query * size + column, heads, size - column);
    Source cached = Source::of(is_of_keys ? keys : values, size, problem.key_heads);
    tiles.stages[stage].cached.fill(cached, key_head * size + column, count, size - column, tiles.slots);
  };
  Pipeline<SPAN_STAGES>::start(2 * slices, fill);
  // The sinks belong to the first span.
  float sinks[2], largest[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    bool has_sink = problem.sinks.data && span == 0 && 8 * half + lane_row() < heads;
    sinks[half] = has_sink ? LOG2_E * *problem.sinks.at(first_head + 8 * half + lane_row(), 1) : -INFINITY;
    largest[half] = sinks[half];
  }

  Sums<32> products;
  Pipeline<SPAN_STAGES>::run(2 * slices, fill, [&](int step, int stage) {
    auto &from = tiles.stages[stage];
    if (step < slices) {
      // The warps share out the keys.
      int depth = 32 * warp_index() < count ? min(SPAN_COLUMNS, size - step * SPAN_COLUMNS) : 0;
      for (int k = 0; k < depth; k += 16)
        products.add_product_transposed(from.q.left(0, k), from.cached, 32 * warp_index(), k);
      if (step == slices - 1) weigh_span(tiles, products, count, problem.scale * LOG2_E, largest);
      return;
    }
    // The warps share out the values' columns.
    int column = (step - slices) * SPAN_COLUMNS + 16 * warp_index();
    if (column >= size) return;
    Sums<16> output;
    for (int k = 0; k < count; k += 16) output.add_product(tiles.p.left(0, k), from.cached, k, 16 * warp_index());
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int head = 8 * half + lane_row();
      if (head >= heads) continue;
      float total = fast_exp2(sinks[half] - largest[half]);
#pragma unroll
      for (int warp = 0; warp < TILE_WARPS; warp++) total += tiles.totals[warp][head];
      output.scale_row(half, 1.0f / total);
      size_t place = (first_query + head) * problem.spans + span;
      if (problem.spans == 1) {
        output.store_row(false, half, y, place * size + column, size - column);
      } else {
        output.store_row(false, half, out.outputs, place * size + column, size - column);
        if (column == 0 && lane_column() == 0) *out.log_sums.at(place, 1) = largest[half] + log2f(total);
      }
    }
  });
}

constexpr Geometry JOIN_GEOMETRY = {64, 0, 1, 1, 64};

// Weighs the spans' outputs by their sums, in order. The work is query heads in x, rows in y and a head's size in z.
KERNEL(decoding_join, JOIN_GEOMETRY, Decoding problem, SpanResults<In<float>> in, Out<Element> y) {
  int row = blockIdx.y, column = blockIdx.z * JOIN_GEOMETRY.threads + threadIdx.x;
  if (column >= problem.size) return;
  size_t query = size_t(row) * problem.query_heads + blockIdx.x, first = query * problem.spans;
  int spans = divide_up(problem.end(row) - problem.start(row), SPAN);
  float largest = -INFINITY, sum = 0.0f, total = 0.0f;
#pragma unroll 8
  for (int span = 0; span < spans; span++) largest = fmaxf(largest, *in.log_sums.at(first + span, 1));
#pragma unroll 8
  for (int span = 0; span < spans; span++) {
    float weight = fast_exp2(*in.log_sums.at(first + span, 1) - largest);
    sum += weight * *in.outputs.at((first + span) * problem.size + column, 1);
    total += weight;
  }
  *y.at(query * problem.size + column, 1) = Element(sum / total);
}
