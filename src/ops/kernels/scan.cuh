// What the forward and backward kernels of the scan share. scan.rs has the formulas, and the names here follow them.
//
// The columns of a head's state never mix, so a block takes a slice of them, for one head and one segment of the batch.
// It keeps that slice in shared memory, in f32, and goes through the segment's chunks in turn. Each level of the batch's
// tree, which packing.rs describes, has a launch of its own: the prefix, its children, and the rows of stems. The work
// is a head's value size in x, value heads in y, and segments in z.
#pragma once
#include "warp_tile.cuh"

// fused/scan.rs has these three too.
constexpr int CHUNK = 32, SLICE = 32, MAX_KEY_SIZE = 128;
constexpr int SCAN_THREADS = F32_WARPS * WARP;
static_assert(CHUNK == SLICE && MAX_KEY_SIZE <= SCAN_THREADS);

// The padding puts the same column of neighbouring rows in different banks.
template <int ROWS>
using ScanMatrix = float[ROWS][SLICE + 1];

struct Scan {
  In<Element> q, k, v;
  // The skip may be absent.
  In<float> g, beta, skip;
  In<uint32_t> bounds, parents;
  int key_heads, value_heads, key_size, value_size, is_delta_rule, level;

  __device__ int segment() const { return (level > 0) + blockIdx.z; }
  __device__ int parent() const { return level == 0 ? 0 : *parents.at(segment(), 1); }
  __device__ bool is_in_level() const { return (parent() > 0) == (level == 2); }
  __device__ bool is_parent_of(int other) const { return other < int(parents.size) && int(*parents.at(other, 1)) == segment(); }
  __device__ int start() const { return *bounds.at(segment(), 1); }
  __device__ int end() const { return *bounds.at(segment() + 1, 1); }
  __device__ int readers() const { return is_delta_rule ? 2 * CHUNK : CHUNK; }
  __device__ float skip_factor() const { return skip.data ? *skip.at(blockIdx.y, 1) : 0.0f; }

  // Whether the head has this column of the slice.
  __device__ bool has_column(int column) const { return int(blockIdx.x) * SLICE + column < value_size; }
  // Where a token's column of the slice is, in a tensor that is shaped like v.
  __device__ size_t value_index(int token, int column) const {
    return (size_t(token) * value_heads + blockIdx.y) * value_size + blockIdx.x * SLICE + column;
  }

  // Where an element of the slice is, in a tensor of [states, value heads, key size, value size].
  __device__ size_t state_index(int state, int row, int column) const {
    return ((size_t(state) * value_heads + blockIdx.y) * key_size + row) * value_size + blockIdx.x * SLICE + column;
  }
  // The place of a chunk's S₀ among those that are saved. This leaves each segment enough, and needs no running sum.
  __device__ int saved_state(int first_token) const { return first_token / CHUNK + segment(); }

  __device__ float read_state(const In<float> &states, int state, int row, int column) const {
    return states.data && row < key_size && has_column(column) ? *states.at(state_index(state, row, column), 1) : 0.0f;
  }

  __device__ void write_state(const ScanMatrix<MAX_KEY_SIZE> &from, const Out<float> &states, int state) const {
    if (!states.data || !has_column(threadIdx.x % SLICE)) return;
    for (int row = threadIdx.x / SLICE; row < key_size; row += SCAN_THREADS / SLICE) {
      *states.at(state_index(state, row, threadIdx.x % SLICE), 1) = from[row][threadIdx.x % SLICE];
    }
  }
};

// One chunk's terms. Beyond the segment's end, all the inputs are zeros, which change nothing.
struct Chunk {
  // Q, with K below it.
  Element x[2 * CHUNK][MAX_KEY_SIZE + 8];
  // `reads` is γ·X·S₀.
  ScanMatrix<2 * CHUNK> scores, reads;
  ScanMatrix<CHUNK> r;
  // G is in units of log 2.
  float sums[CHUNK], beta[CHUNK], gamma[CHUNK], e[CHUNK];

  __device__ float reader(int i, int k) const { return float(x[i][k]); }
  __device__ float key(int j, int k) const { return float(x[CHUNK + j][k]); }
  __device__ float u(int j, int column) const { return beta[j] * r[j][column]; }

  // Γ between a reader and a key, or 0 outside the scores' triangles.
  __device__ float decay(int reader, int j) const {
    return j < reader % CHUNK + (reader < CHUNK) ? fast_exp2(sums[reader % CHUNK] - sums[j]) : 0.0f;
  }

  // Fills in the chunk that begins at the token `first`, whose S₀ is `state(row, column)`. It begins and ends with a barrier.
  template <class State>
  __device__ __forceinline__ void prepare(const Scan &scan, int first, State state) {
    int size = min(CHUNK, scan.end() - first), key_head = blockIdx.y / (scan.value_heads / scan.key_heads);
    __syncthreads();
#pragma unroll 1
    for (int at = threadIdx.x; at < 2 * CHUNK * MAX_KEY_SIZE / VECTOR; at += SCAN_THREADS) {
      int row = at / (MAX_KEY_SIZE / VECTOR), column = at % (MAX_KEY_SIZE / VECTOR) * VECTOR;
      size_t index = (size_t(first + row % CHUNK) * scan.key_heads + key_head) * scan.key_size + column;
      In<Element> from = row < CHUNK ? scan.q : scan.k;
      *reinterpret_cast<Packed<Element, VECTOR> *>(&x[row][column]) =
          load_packed(from, index, row % CHUNK < size ? scan.key_size - column : 0);
    }
    for (int i = threadIdx.x / SLICE, column = threadIdx.x % SLICE; i < CHUNK; i += SCAN_THREADS / SLICE) {
      r[i][column] = i < size && scan.has_column(column) ? float(*scan.v.at(scan.value_index(first + i, column), 1)) : 0.0f;
    }
    if (int i = threadIdx.x; i < CHUNK) {
      auto figure = [&](const In<float> &all, int j) { return *all.at(size_t(first + j) * scan.value_heads + blockIdx.y, 1); };
      float up_to = 0.0f, after = 0.0f;
#pragma unroll 1
      for (int j = 0; j < size; j++) (j <= i ? up_to : after) += figure(scan.g, j);
      sums[i] = LOG2_E * up_to, gamma[i] = fast_exp2(LOG2_E * up_to), e[i] = fast_exp2(LOG2_E * after);
      beta[i] = i < size ? figure(scan.beta, i) : 0.0f;
    }
    __syncthreads();
    auto readers = [&](int i, int k) { return reader(i, k); };
    for_each_tile(scan.readers(), CHUNK, [&](WarpTile &tile) {
      WarpTile of_state = tile;
      tile.add(scan.key_size, readers, [&](int k, int j) { return key(j, k); });
      tile.each([&](int i, int j, float sum) { scores[i][j] = sum * decay(i, j); });
      of_state.add(scan.key_size, readers, state);
      of_state.each([&](int i, int column, float sum) { reads[i][column] = sum * gamma[i % CHUNK]; });
    });
    __syncthreads();
    if (int column = threadIdx.x; scan.is_delta_rule && column < SLICE) {
      for (int i = 0; i < size; i++) {
        float rest = r[i][column] - reads[CHUNK + i][column];
        for (int j = 0; j < i; j++) rest -= scores[CHUNK + i][j] * u(j, column);
        r[i][column] = rest;
      }
    }
    __syncthreads();
  }
};
