// What the scan's kernels share. scan.rs has the formulas, and the names here follow them.
//
// Only the state's recurrence is serial. All else is computed for every chunk and head at once:
//
//   scan_scores      in parallel   the decays, M, and the delta rule's solve
//   scan             in turn       the states, and from each its chunk's output
//   scan_backward    in turn       the states' gradients, and W
//   scan_gradients   in parallel   the gradients of the inputs
//
// The solve gives H = (I + N·β)⁻¹·N, with which both directions need only products:
//
//   Z = V − γ·K·S₀     R = Z − H·β·Z          X = Mᵀ·dY + T     W = X − Hᵀ·β·X
#pragma once
#include "tile.cuh"

// fused/scan.rs has these two too.
constexpr int CHUNK = 32, MAX_KEY_SIZE = 128;
static_assert(CHUNK == WARP);

// Some neighbouring tokens of one segment. Beyond its `size`, all the inputs count as zeros, which change nothing.
struct Chunk {
  // Its number among the batch's chunks. Some numbers have no tokens.
  int place;
  int first, size;
};

// A chunk's figures for each token. G is in units of log 2.
struct alignas(16) Figures {
  float sums[CHUNK], gamma[CHUNK], e[CHUNK], beta[CHUNK];

  // Γ between token i and an earlier or the same token j.
  __device__ float decay(int i, int j) const { return fast_exp2(sums[i] - sums[j]); }

  // Starts to copy the figures of this number. The whole block must call it.
  __device__ __forceinline__ void fill(const In<float> &all, size_t number) {
    if (threadIdx.x < CHUNK)
      copy_async<16>(reinterpret_cast<float4 *>(this) + threadIdx.x, all.from((number * CHUNK + threadIdx.x) * 4));
  }
};

// What `scan_scores` has made for each chunk and value head: M with H below it, and the `Figures`.
struct ChunkScores {
  In<Element> matrices;
  In<float> figures;
};

struct Scan {
  In<Element> q, k, v;
  // The skip may be absent.
  In<float> g, beta, skip;
  // The segments of the batch's tree, as in `TokenIndices` in packing.rs.
  In<uint32_t> bounds, parents;
  int key_heads, value_heads, key_size, value_size, is_delta_rule;

  __device__ int segments() const { return parents.size; }
  __device__ int chunks(int segment) const {
    return divide_up(*bounds.at(segment + 1, 1) - *bounds.at(segment, 1), CHUNK);
  }

  // A segment's first chunk. Its place leaves each segment enough, and needs no running sum.
  __device__ Chunk first_chunk(int segment) const {
    int start = *bounds.at(segment, 1);
    return {start / CHUNK + segment, start, int(*bounds.at(segment + 1, 1)) - start};
  }

  INLINE Chunk later_chunk(const Chunk &first, int distance) {
    return {first.place + distance, first.first + distance * CHUNK, min(CHUNK, first.size - distance * CHUNK)};
  }

  __device__ Chunk chunk_at(int place) const {
    int segment = 0;
    for (int after = segments(); after - segment > 1;) {
      int middle = (segment + after) / 2;
      (first_chunk(middle).place <= place ? segment : after) = middle;
    }
    Chunk first = first_chunk(segment);
    return later_chunk(first, place - first.place);
  }

  __device__ float skip_factor(int head) const { return skip.data ? *skip.at(head, 1) : 0.0f; }

  // Where a token's part begins for a value head: in q and k, and in a tensor that is shaped like v.
  __device__ size_t key_index(uint32_t token, uint32_t head) const {
    return size_t(token) * uint32_t(key_heads * key_size) + head / (value_heads / key_heads) * key_size;
  }
  __device__ size_t value_index(uint32_t token, uint32_t head) const {
    return size_t(token) * uint32_t(value_heads * value_size) + head * value_size;
  }

  __device__ Source keys(const In<Element> &x) const { return Source::of(x, key_size, key_heads); }
  __device__ Source values(const In<Element> &x) const { return Source::of(x, value_size, value_heads); }

  // The number of a chunk's scores, figures and saved state.
  __device__ size_t number(const Chunk &chunk, int head) const { return uint32_t(chunk.place * value_heads + head); }

  // A saved state is transposed, and its rows are padded to whole vectors.
  __device__ int saved_width() const { return divide_up(key_size, VECTOR) * VECTOR; }
  __device__ size_t saved_index(const Chunk &chunk, int head, int value_column) const {
    return number(chunk, head) * uint32_t(value_size * saved_width()) + uint32_t(value_column * saved_width());
  }
};
