// The part of the scan that needs no state: each chunk's figures, its M, and under the delta rule its H.
#pragma once
#include "scan.cuh"

// A warp takes one chunk of one value head.
struct ScoreTiles {
  Figures figures;
  // The padding puts the same column of neighbouring rows in different banks.
  alignas(16) float n[CHUNK][CHUNK + 4];
};

constexpr Geometry SCORES_GEOMETRY = tiled<ScoreTiles[TILE_WARPS]>(1, TILE_WARPS, 1, IS_F32 ? 1 : 4);

// A lane takes a token. The sums before and after it are both built up, since their difference would lose digits.
INLINE void compute_figures(const Scan &scan, const Chunk &chunk, int head, Figures &figures) {
  int i = lane_index();
  size_t index = size_t(chunk.first + i) * scan.value_heads + head;
  float total = i < chunk.size ? LOG2_E * *scan.g.at(index, 1) : 0.0f;
  figures.beta[i] = i < chunk.size ? *scan.beta.at(index, 1) : 0.0f;
  float up_to = total, after = 0.0f;
#pragma unroll
  for (int distance = 1; distance < CHUNK; distance *= 2) {
    float other = __shfl_xor_sync(ALL_LANES, total, distance);
    up_to += i & distance ? other : 0.0f;
    after += i & distance ? 0.0f : other;
    total += other;
  }
  figures.sums[i] = up_to;
  figures.gamma[i] = fast_exp2(up_to);
  figures.e[i] = fast_exp2(after);
  __syncwarp();
}

// Writes H = N − N·β·H, a row at a time. A lane takes a column.
INLINE void solve(const ScoreTiles &tiles, const Out<Element> &h) {
  float weighted[CHUNK];
#pragma unroll
  for (int i = 0; i < CHUNK; i++) {
    float value = tiles.n[i][lane_index()];
#pragma unroll
    for (int j = 0; j < i; j++) value -= tiles.n[i][j] * weighted[j];
    weighted[i] = tiles.figures.beta[i] * value;
    *h.at(i * CHUNK + lane_index(), 1) = Element(value);
  }
}

// The work is the chunks' places in x, and value heads in y.
KERNEL(scan_scores, SCORES_GEOMETRY, Scan scan, Out<Element> matrices, Out<float> figures) {
  Chunk chunk = scan.chunk_at(blockIdx.x);
  int head = blockIdx.y * TILE_WARPS + warp_index();
  if (chunk.size <= 0 || head >= scan.value_heads) return;
  ScoreTiles &tiles = shared_memory<ScoreTiles[TILE_WARPS]>()[warp_index()];
  size_t number = scan.number(chunk, head);
  compute_figures(scan, chunk, head, tiles.figures);
  store(true, figures, (number * CHUNK + lane_index()) * 4, 4,
        reinterpret_cast<Packed<float, 4> *>(&tiles.figures)[lane_index()]);

  // The upper and the lower 16 rows of Q·Kᵀ and of K·Kᵀ, without the block that lies above the diagonal.
  Sums<CHUNK> qk[2], kk[2];
  with_alignment(are_aligned(scan.key_size, scan.q, scan.k), [&](auto is_aligned) {
    size_t first = scan.key_index(chunk.first + lane_row(), head);
#pragma unroll 1
    for (int start = 0; start < scan.key_size; start += 4 * VECTOR) {
      int column = start + lane_column() * VECTOR;
      Packed<Element, VECTOR> q[4], k[4];
#pragma unroll
      for (int part = 0; part < 4; part++) {
        size_t index = first + 8 * part * scan.key_heads * scan.key_size + column;
        int count = 8 * part + lane_row() < chunk.size ? scan.key_size - column : 0;
        q[part] = load_packed(is_aligned, scan.q, index, count);
        k[part] = load_packed(is_aligned, scan.k, index, count);
      }
#pragma unroll
      for (int m = 0; m < 2; m++) {
#pragma unroll
        for (int n = 0; n < 2 * m + 2; n++) {
          mma_vectors(qk[m].values[n], q[2 * m], q[2 * m + 1], k[n]);
          mma_vectors(kk[m].values[n], k[2 * m], k[2 * m + 1], k[n]);
        }
      }
    }
  });

  Out<Element> own = matrices.from(number * 2 * CHUNK * CHUNK);
#pragma unroll
  for (int m = 0; m < 2; m++) {
    qk[m].each([&](int half, int j, float &value) {
      int i = 16 * m + 8 * half + lane_row();
      value = j <= i ? value * tiles.figures.decay(i, j) : 0.0f;
    });
    kk[m].each([&](int half, int j, float value) {
      int i = 16 * m + 8 * half + lane_row();
      tiles.n[i][j] = j < i ? value * tiles.figures.decay(i, j) : 0.0f;
    });
#pragma unroll
    for (int half = 0; half < 2; half++)
      qk[m].store_row(true, half, own, (16 * m + 8 * half + lane_row()) * CHUNK, CHUNK);
  }
  __syncwarp();
  if (scan.is_delta_rule) solve(tiles, own.from(CHUNK * CHUNK));
}
