// The scan's forward pass. The backward pass runs it too, with no output, to get each chunk's S₀.
#pragma once
#include "scan.cuh"

struct ScanForwardTiles {
  alignas(16) Chunk chunk;
  ScanMatrix<MAX_KEY_SIZE> state;
};

constexpr Geometry SCAN_FORWARD_GEOMETRY = {SCAN_THREADS, sizeof(ScanForwardTiles), SLICE};

// A segment begins with its parent's state in `first`, or with zeros. One that has children writes its last state to
// its own place in `last`, and so does an only row, to the first place. Any of the four may be absent.
KERNEL(scan, SCAN_FORWARD_GEOMETRY, Scan scan, In<float> first, Out<float> last, Out<float> saved, Out<Element> y) {
  if (!scan.is_in_level()) return;
  bool is_parent = scan.is_parent_of(scan.segment() + 1), keeps_last = last.data && (is_parent || scan.parents.size == 2);
  auto &tiles = shared_memory<ScanForwardTiles>();
  Chunk &chunk = tiles.chunk;
  auto &state = tiles.state;
  for (int row = threadIdx.x / SLICE, column = threadIdx.x % SLICE; row < MAX_KEY_SIZE; row += SCAN_THREADS / SLICE) {
    state[row][column] = scan.read_state(first, scan.parent(), row, column);
  }
  for (int token = scan.start(), end = scan.end(); token < end; token += CHUNK) {
    chunk.prepare(scan, token, [&](int row, int column) { return state[row][column]; });
    scan.write_state(state, saved, scan.saved_state(token));
    for_each_tile(y.data ? CHUNK : 0, SLICE, [&](WarpTile &tile) {
      tile.add(CHUNK, [&](int i, int j) { return chunk.scores[i][j]; }, [&](int j, int column) { return chunk.u(j, column); });
      tile.each([&](int i, int column, float sum) {
        if (token + i >= end || !scan.has_column(column)) return;
        size_t index = scan.value_index(token + i, column);
        if (scan.skip.data) sum += scan.skip_factor() * float(*scan.v.at(index, 1));
        *y.at(index, 1) = Element(sum + chunk.reads[i][column]);
      });
    });
    if (token + CHUNK >= end && !keeps_last) return;
    __syncthreads();
    for_each_tile(scan.key_size, SLICE, [&](WarpTile &tile) {
      tile.add(CHUNK, [&](int row, int j) { return chunk.key(j, row); }, [&](int j, int column) { return chunk.e[j] * chunk.u(j, column); });
      tile.each([&](int row, int column, float sum) { state[row][column] = chunk.gamma[CHUNK - 1] * state[row][column] + sum; });
    });
  }
  __syncthreads();
  if (keeps_last) scan.write_state(state, last, is_parent ? scan.segment() : 0);
}
