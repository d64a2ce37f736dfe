// The scan's backward pass, from the last chunk of a segment to the first.
//
// Every slice of every value head has a part in dq, dk, dg and dβ. The blocks write their parts in f32, and a second
// kernel adds those up in order.
#pragma once
#include "scan.cuh"

struct ScanBackwardTiles {
  alignas(16) Chunk chunk;
  ScanMatrix<MAX_KEY_SIZE> d_state;
  // D. Its lower half first holds T.
  ScanMatrix<2 * CHUNK> d;
  ScanMatrix<CHUNK> w;
  // dG, each Uⱼ·Tⱼ, and each row's part of ⟨dS₁, S₀⟩.
  float d_sums[CHUNK], written[CHUNK], kept[MAX_KEY_SIZE];
};

constexpr Geometry SCAN_BACKWARD_GEOMETRY = {SCAN_THREADS, sizeof(ScanBackwardTiles), SLICE};

struct ScanGradients {
  // [tokens, value heads, slices, key size], and the next two without the key size.
  Out<float> dq, dk, dg, d_beta;
  Out<Element> dv;
};

// A segment writes its dS₀ to its place in `d_first`, and begins with the sum of its children's in `d_last`. Either may be
// absent.
KERNEL(scan_backward, SCAN_BACKWARD_GEOMETRY, Scan scan, In<float> saved, In<Element> dy, In<float> d_last,
       Out<float> d_first, ScanGradients out) {
  if (!scan.is_in_level()) return;
  auto &tiles = shared_memory<ScanBackwardTiles>();
  Chunk &chunk = tiles.chunk;
  auto &d_state = tiles.d_state;
  auto &d = tiles.d;
  auto &w = tiles.w;
  // P takes the place of the reads, once those have been used.
  auto &p = chunk.reads;
  int thread = threadIdx.x, own_column = thread % SLICE, start = scan.start(), end = scan.end(), readers = scan.readers();
  for (int row = thread / SLICE; row < MAX_KEY_SIZE; row += SCAN_THREADS / SLICE) {
    float sum = 0.0f;
    for (int child = scan.segment() + 1; d_last.data && child < int(scan.parents.size); child++) {
      if (scan.is_parent_of(child)) sum += scan.read_state(d_last, child, row, own_column);
    }
    d_state[row][own_column] = sum;
  }

  for (int token = start + (end - start + CHUNK - 1) / CHUNK * CHUNK - CHUNK; token >= start; token -= CHUNK) {
    int size = min(CHUNK, end - token), place = scan.saved_state(token);
    auto state = [&](int row, int column) { return scan.read_state(saved, place, row, column); };
    auto part = [&](int i) { return (size_t(token + i) * scan.value_heads + blockIdx.y) * gridDim.x + blockIdx.x; };
    auto decayed = [&](int i, int column) { return chunk.gamma[i % CHUNK] * d[i][column]; };
    chunk.prepare(scan, token, state);
    for (int i = thread / SLICE; i < CHUNK; i += SCAN_THREADS / SLICE) {
      d[i][own_column] = i < size && scan.has_column(own_column) ? float(*dy.at(scan.value_index(token + i, own_column), 1)) : 0.0f;
    }
    __syncthreads();

    // T, and W but for the delta rule's term.
    for_each_tile(CHUNK, SLICE, [&](WarpTile &tile) {
      tile.add(scan.key_size, [&](int j, int k) { return chunk.key(j, k); }, [&](int k, int column) { return d_state[k][column]; });
      tile.each([&](int j, int column, float &sum) { d[CHUNK + j][column] = sum *= chunk.e[j]; });
      tile.add(CHUNK, [&](int j, int i) { return chunk.scores[i][j]; }, [&](int i, int column) { return d[i][column]; });
      tile.each([&](int j, int column, float sum) { w[j][column] = sum; });
    });
    __syncthreads();
    float kept = 0.0f, written = 0.0f;
    for (int column = 0; column < SLICE; column++) {
      if (thread < scan.key_size) kept += d_state[thread][column] * state(thread, column);
      if (thread < CHUNK) written += chunk.u(thread, column) * d[CHUNK + thread][column];
    }
    tiles.kept[thread] = kept;
    if (thread < CHUNK) tiles.written[thread] = written;
    __syncthreads();

    // W, dV and the lower half of D.
    for (int j = CHUNK - 1; thread < SLICE && j >= 0; j--) {
      float sum = w[j][thread];
      for (int i = j + 1; scan.is_delta_rule && i < size; i++) sum += chunk.scores[CHUNK + i][j] * d[CHUNK + i][thread];
      w[j][thread] = sum, d[CHUNK + j][thread] = -chunk.beta[j] * sum;
      if (j < size && scan.has_column(thread)) {
        *out.dv.at(scan.value_index(token + j, thread), 1) = Element(chunk.beta[j] * sum + scan.skip_factor() * d[j][thread]);
      }
    }
    __syncthreads();
    float d_sum = 0.0f;
    if (thread < size) {
      float d_beta = 0.0f;
      for (int column = 0; column < SLICE; column++) {
        d_beta += w[thread][column] * chunk.r[thread][column];
        for (int i = thread; i < readers; i += CHUNK) d_sum += d[i][column] * chunk.reads[i][column];
      }
      *out.d_beta.at(part(thread), 1) = d_beta;
    }
    __syncthreads();

    // D·Uᵀ, its part of dG, and then P.
    for_each_tile(readers, CHUNK, [&](WarpTile &tile) {
      tile.add(SLICE, [&](int i, int column) { return d[i][column]; }, [&](int column, int j) { return chunk.u(j, column); });
      tile.each([&](int i, int j, float sum) { p[i][j] = sum; });
    });
    __syncthreads();
    if (thread < CHUNK) {
      for (int half = 0; half < readers; half += CHUNK) {
        for (int j = 0; j < thread; j++) d_sum += p[half + thread][j] * chunk.scores[half + thread][j];
        for (int i = thread + 1; i < CHUNK; i++) d_sum -= p[half + i][thread] * chunk.scores[half + i][thread];
      }
      tiles.d_sums[thread] = d_sum;
    }
    __syncthreads();
    for (int i = thread / CHUNK; i < readers; i += SCAN_THREADS / CHUNK) p[i][own_column] *= chunk.decay(i, own_column);
    if (thread < size) {
      float dg = 0.0f;
      for (int row = 0; row < scan.key_size; row++) dg += tiles.kept[row];
      dg *= chunk.gamma[CHUNK - 1];
      for (int i = 0; i < size; i++) dg += i < thread ? tiles.written[i] : tiles.d_sums[i];
      *out.dg.at(part(thread), 1) = dg;
    }
    __syncthreads();

    // dQ, with dK below it.
    for_each_tile(2 * CHUNK, scan.key_size, [&](WarpTile &tile) {
      if (tile.row < readers) {
        tile.add(SLICE, decayed, [&](int column, int k) { return state(k, column); });
        tile.add(CHUNK, [&](int i, int j) { return p[i][j]; }, [&](int j, int k) { return chunk.key(j, k); });
      }
      if (tile.row >= CHUNK) {
        tile.add(readers, [&](int j, int i) { return p[i][j - CHUNK]; }, [&](int i, int k) { return chunk.reader(i, k); });
        tile.add(SLICE, [&](int j, int column) { return chunk.e[j - CHUNK] * chunk.u(j - CHUNK, column); },
                 [&](int column, int k) { return d_state[k][column]; });
      }
      Out<float> to = tile.row < CHUNK ? out.dq : out.dk;
      tile.each([&](int i, int k, float sum) {
        if (i % CHUNK < size && k < scan.key_size) *to.at(part(i % CHUNK) * scan.key_size + k, 1) = sum;
      });
    });
    __syncthreads();
    for_each_tile(scan.key_size, SLICE, [&](WarpTile &tile) {
      tile.add(readers, [&](int k, int i) { return chunk.reader(i, k); }, decayed);
      tile.each([&](int k, int column, float sum) { d_state[k][column] = chunk.gamma[CHUNK - 1] * d_state[k][column] + sum; });
    });
  }
  __syncthreads();
  scan.write_state(d_state, d_first, scan.segment());
}

constexpr Geometry PARTS_GEOMETRY = {256, 0, 256};

// Adds up `parts: [rows, count, width]` over its middle index, into whichever result is there. The work is its elements.
KERNEL(sum_parts, PARTS_GEOMETRY, In<float> parts, Out<Element> rounded, Out<float> exact, int count, int width) {
  size_t index = size_t(blockIdx.x) * PARTS_GEOMETRY.threads + threadIdx.x;
  if (index >= parts.size / count) return;
  float sum = 0.0f;
  for (int part = 0; part < count; part++) sum += *parts.at((index / width * count + part) * width + index % width, 1);
  if (rounded.data) *rounded.at(index, 1) = Element(sum);
  else *exact.at(index, 1) = sum;
}
