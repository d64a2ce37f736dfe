// The gradients of the scan's inputs, from what the two sweeps have left. A block takes one chunk of one value head.
//
// Its warps take the two halves of the tokens and of the keys' columns, and all go through the values' columns. dG's
// sums over the scores equal dot products of q and k with parts of their gradients, which are at hand.
#pragma once
#include "scan.cuh"

constexpr int GRADIENT_DEPTH = IS_F32 ? 16 : 32, GRADIENT_STAGES = stages(2), KEY_HALF = MAX_KEY_SIZE / 2;

// Some of the values' columns.
struct ValueTiles {
  Tile<CHUNK, GRADIENT_DEPTH> dy, r, w;
  Tile<GRADIENT_DEPTH, MAX_KEY_SIZE> state, d_state;
};

struct ScanGradientTiles {
  ValueTiles stages[GRADIENT_STAGES];
  Tile<CHUNK, MAX_KEY_SIZE> q, k;
  // The queries' P, with the keys' below it.
  Tile<2 * CHUNK, CHUNK> p;
  Figures figures;
  // dG and each Uⱼ·Tⱼ, for each half of the keys' columns, and each warp's part of ⟨dS₁, S₀⟩.
  float d_sums[2][CHUNK], written[2][CHUNK], kept[TILE_WARPS];
};

constexpr Geometry SCAN_GRADIENT_GEOMETRY = tiled<ScanGradientTiles>();

struct SweptValues {
  In<Element> dy, r, w, saved, d_saved;
};

struct ScanGradients {
  // Each value head's part, as [tokens, value heads, key size].
  Out<Element> dq, dk;
  // It may be where W is.
  Out<Element> dv;
  Out<float> dg, d_beta;
};

using KeySums = Sums<KEY_HALF>;

INLINE KeySums read_keys(const Tile<CHUNK, MAX_KEY_SIZE> &tile, int row, int column) {
  KeySums keys;
#pragma unroll
  for (int k = 0; k < KEY_HALF; k += 16) keys.set(k, tile.left(row, column + k));
  return keys;
}

// This thread's part of ⟨dS₁, S₀⟩ in one stage.
INLINE float state_dot(ValueTiles &tiles) {
  float sum = 0.0f;
#pragma unroll
  for (int first = 0; first < GRADIENT_DEPTH * MAX_KEY_SIZE; first += TILE_THREADS * VECTOR) {
    int at = first + threadIdx.x * VECTOR, row = at / MAX_KEY_SIZE, column = at % MAX_KEY_SIZE;
    sum += dot(unpack(tiles.state.vector(row, column)), unpack(tiles.d_state.vector(row, column)));
  }
  return sum;
}

// The work is the chunks' places in x, and value heads in y.
KERNEL(scan_gradients, SCAN_GRADIENT_GEOMETRY, Scan scan, In<float> all_figures, SweptValues in, ScanGradients out) {
  Chunk chunk = scan.chunk_at(blockIdx.x);
  if (chunk.size <= 0) return;
  auto &tiles = shared_memory<ScanGradientTiles>();
  const Figures &figures = tiles.figures;
  int head = blockIdx.y, steps = divide_up(scan.value_size, GRADIENT_DEPTH);
  auto fill = [&](int step, int stage) {
    ValueTiles &to = tiles.stages[stage];
    int column = step * GRADIENT_DEPTH, columns = scan.value_size - column;
    size_t values = scan.value_index(chunk.first, head) + column, state = scan.saved_index(chunk, head, column);
    to.dy.fill(scan.values(in.dy), values, chunk.size, columns);
    to.r.fill(scan.values(in.r), values, chunk.size, columns);
    to.w.fill(scan.values(in.w), values, chunk.size, columns);
    to.state.fill({in.saved, scan.saved_width(), true}, state, columns, scan.key_size);
    to.d_state.fill({in.d_saved, scan.saved_width(), true}, state, columns, scan.key_size);
  };
  tiles.q.fill(scan.keys(scan.q), scan.key_index(chunk.first, head), chunk.size, scan.key_size);
  tiles.k.fill(scan.keys(scan.k), scan.key_index(chunk.first, head), chunk.size, scan.key_size);
  tiles.figures.fill(all_figures, scan.number(chunk, head));
  Pipeline<GRADIENT_STAGES>::start(steps, fill);

  // The first half's warps also take the queries' P, and the second half's the keys'.
  int row = warp_index() / 2 * 16, half_of_keys = warp_index() % 2, key_column = half_of_keys * KEY_HALF;
  // In the element-wise sums, four threads take a token.
  int token = threadIdx.x / 4;
  float skip = scan.skip_factor(head), kept = 0.0f, d_beta = 0.0f;
  // A key reads the state, is written to it, and is read by later tokens. The first two parts of dK begin here.
  KeySums dq, dk_reading, dk_written;
  Sums<CHUNK> p;
  Pipeline<GRADIENT_STAGES>::run(steps, fill, [&](int step, int stage) {
    ValueTiles &from = tiles.stages[stage];
#pragma unroll
    for (int k = 0; k < GRADIENT_DEPTH; k += 16) {
      Left dy = from.dy.left(row, k), w = from.w.left(row, k);
#pragma unroll
      for (int n = 0; n < KEY_HALF; n += 16) {
        Right state = from.state.right(k, key_column + n);
        dq.add_block(n, dy, state);
        dk_reading.add_block(n, w, state);
      }
      dk_written.add_product(from.r.left(row, k), from.d_state, k, key_column);
      p.add_product_transposed((half_of_keys ? from.w : from.dy).left(row, k), from.r, 0, k);
    }
    kept += state_dot(from);

    constexpr int N = GRADIENT_DEPTH / 4;
    int own = lane_column() * N, column = step * GRADIENT_DEPTH + own;
    Floats<N> w = unpack(from.w.vector<N>(token, own)), dv = unpack(from.dy.vector<N>(token, own));
    d_beta += dot(w, unpack(from.r.vector<N>(token, own)));
#pragma unroll
    for (int i = 0; i < N; i++) dv[i] = figures.beta[token] * w[i] + skip * dv[i];
    store(are_aligned(scan.value_size, out.dv), out.dv, scan.value_index(chunk.first + token, head) + column,
          token < chunk.size ? scan.value_size - column : 0, dv);
  });
  d_beta = lane_sum<4>(d_beta);
  if (token < chunk.size && lane_column() == 0)
    *out.d_beta.at(size_t(chunk.first + token) * scan.value_heads + head, 1) = d_beta;
  kept = lane_sum(kept);
  if (lane_index() == 0) tiles.kept[warp_index()] = kept;

    // The products were taken with W and R, so D's and U's factors are still to come.
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int i = row + 8 * half + lane_row();
    float of_w = scan.is_delta_rule ? -figures.beta[i] : 0.0f;
    dq.scale_row(half, figures.gamma[i]);
    dk_reading.scale_row(half, of_w * figures.gamma[i]);
    dk_written.scale_row(half, figures.e[i] * figures.beta[i]);
    p.scale_row(half, half_of_keys ? of_w : 1.0f);
  }
  p.each([&](int half, int j, float &value) {
    int i = row + 8 * half + lane_row();
    value = j + half_of_keys <= i ? value * figures.beta[j] * figures.decay(i, j) : 0.0f;
  });
  p.write(tiles.p, half_of_keys * CHUNK + row, 0);
  __syncthreads();

  KeySums dk_read;
#pragma unroll
  for (int k = 0; k < CHUNK; k += 16) {
    dq.add_product(tiles.p.left(row, k), tiles.k, k, key_column);
    dk_reading.add_product(tiles.p.left(CHUNK + row, k), tiles.k, k, key_column);
    dk_read.add_product(tiles.p.left_transposed(k, row), tiles.q, k, key_column);
    dk_read.add_product(tiles.p.left_transposed(CHUNK + k, row), tiles.k, k, key_column);
  }
  KeySums q = read_keys(tiles.q, row, key_column), k = read_keys(tiles.k, row, key_column);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float d_sum = dq.row_dot(half, q) + dk_reading.row_dot(half, k) - dk_read.row_dot(half, k);
    float written = dk_written.row_dot(half, k);
    if (lane_column() > 0) continue;
    tiles.d_sums[half_of_keys][row + 8 * half + lane_row()] = d_sum;
    tiles.written[half_of_keys][row + 8 * half + lane_row()] = written;
  }
  dk_read.add(dk_reading);
  dk_read.add(dk_written);
  bool is_aligned = are_aligned(scan.key_size, out.dq, out.dk);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int i = row + 8 * half + lane_row(), count = i < chunk.size ? scan.key_size - key_column : 0;
    size_t index = (size_t(chunk.first + i) * scan.value_heads + head) * scan.key_size + key_column;
    dq.store_row(is_aligned, half, out.dq, index, count);
    dk_read.store_row(is_aligned, half, out.dk, index, count);
  }
  __syncthreads();

  if (int t = threadIdx.x; t < chunk.size) {
    float dg = figures.gamma[CHUNK - 1] * (tiles.kept[0] + tiles.kept[1] + tiles.kept[2] + tiles.kept[3]);
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      dg += i < t ? tiles.written[0][i] + tiles.written[1][i] : tiles.d_sums[0][i] + tiles.d_sums[1][i];
    }
    *out.dg.at(size_t(chunk.first + t) * scan.value_heads + head, 1) = dg;
  }
}
