// The three thin products of a LoRA branch, with dropout applied as the operands pass through registers.
//
//   project:   u[tokens, rank]   = scale · mask(x)·F      forward with F = Aᵀ, and backward with x = dy and F = B
//   expand:    y[tokens, width]  = bias + Σ mask(u·Fᵀ)    forward with F = B, and backward with u = du and F = Aᵀ
//   gradient:  G[width, rank]   += scale · mask(x)ᵀ·u     for dAᵀ with u = du, and for dB with x = dy
//
// cuBLAS cannot apply a mask, and would need a launch for each product. Here one launch takes a list of jobs, such as
// those of q, k and v. Factors are read in f32 where they lie in the optimiser's buffer, and gradients are added to its
// gradient buffer, so neither is ever copied.
//
// The kernels are bound by memory, so operands go straight from global memory into fragments. The order of a product's
// terms is free, and so is the numbering of its columns. Both are chosen so that each lane moves whole vectors.
#pragma once

#include "dropout.cuh"
#include "mma.cuh"

// The most jobs in one launch: `MOST_JOBS` in fused/lora.rs.
constexpr int MOST_JOBS = 8;
constexpr int LORA_WARPS = IS_F32 ? F32_WARPS : 16;

template <class Job>
struct Jobs {
  Job jobs[MOST_JOBS];
};

// An f32 matrix of [width, rank], which is stored either way round.
template <class Values>
struct Factor {
  Values values;
  int width, rank, width_stride, rank_stride;

  __device__ size_t index(int column, int r) const { return size_t(column) * width_stride + size_t(r) * rank_stride; }
};

// Adds up the N sums that each warp holds for the same results, in a fixed order.
template <int N>
struct WarpPartials {
  float values[LORA_WARPS][N][WARP];

  // Calls `finish(tile, row, column, sum)` once for each element of each 16 × 8 tile.
  template <class Finish>
  __device__ __forceinline__ void reduce(const float (&sums)[N / 4][4], Finish finish) {
#pragma unroll
    for (int i = 0; i < N; i++) values[warp_index()][i][threadIdx.x % WARP] = sums[i / 4][i % 4];
    __syncthreads();
    for (int i = warp_index(); i < N; i += LORA_WARPS) {
      float sum = 0.0f;
#pragma unroll
      for (int warp = 0; warp < LORA_WARPS; warp++) sum += values[warp][i][threadIdx.x % WARP];
      finish(i / 4, lane_row() + i % 4 / 2 * 8, 2 * lane_column() + i % 2, sum);
    }
  }
};

struct ProjectJob {
  In<Element> x;
  Factor<In<float>> factor;
  Mask mask;
  Out<Element> u;
  float scale;
};

constexpr Geometry PROJECT_GEOMETRY = {LORA_WARPS * WARP, sizeof(WarpPartials<16>), 16, 1, 32};

// The work is ranks in x, jobs in y and tokens in z. A block takes 32 tokens, and its warps share out the width.
KERNEL(lora_project, PROJECT_GEOMETRY, const __grid_constant__ Jobs<ProjectJob> list, int tokens) {
  const ProjectJob &job = list.jobs[blockIdx.y];
  int width = job.factor.width, rank = job.factor.rank;
  int first_rank = blockIdx.x * 16, first_token = blockIdx.z * 32;
  if (first_rank >= rank) return;
  int offsets[4] = {};
#pragma unroll
  for (int row = 0; row < 4; row++) {
    if (job.mask.drops()) offsets[row] = job.mask.offset(min(first_token + 8 * row + lane_row(), tokens - 1));
  }
  // Tile 2m + n has 16 tokens from 16m on, and 8 ranks from 8n on.
  float sums[4][4] = {};
  for (int start = warp_index() * 4 * VECTOR; start < width; start += LORA_WARPS * 4 * VECTOR) {
    int column = start + lane_column() * VECTOR;
    Packed<Element, VECTOR> x[4], factor[2];
#pragma unroll
    for (int row = 0; row < 4; row++) {
      int token = first_token + 8 * row + lane_row();
      x[row] = load_packed(job.x, size_t(token) * width + column, token < tokens ? width - column : 0);
    }
#pragma unroll
    for (int n = 0; n < 2; n++) {
      int r = first_rank + 8 * n + lane_row(), count = r < rank ? width - column : 0;
      factor[n] = pack<Element>(load(job.factor.values, job.factor.index(column, r), count, job.factor.width_stride));
    }
    if (job.mask.drops() && column < width) {
#pragma unroll
      for (int row = 0; row < 4; row++) apply_mask(x[row], job.mask.bits(offsets[row] + column));
    }
#pragma unroll
    for (int tile = 0; tile < 4; tile++) {
      auto &upper = x[tile / 2 * 2].pairs, &lower = x[tile / 2 * 2 + 1].pairs, &b = factor[tile % 2].pairs;
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        Pair a[4] = {upper[k], lower[k], upper[k + 1], lower[k + 1]};
        mma(sums[tile], a, b[k], b[k + 1]);
      }
    }
  }
  shared_memory<WarpPartials<16>>().reduce(sums, [&](int tile, int row, int column, float sum) {
    int token = first_token + tile / 2 * 16 + row, r = first_rank + tile % 2 * 8 + column;
    if (token < tokens && r < rank) *job.u.at(size_t(token) * rank + r, 1) = Element(job.scale * sum);
  });
}

struct ExpandTerm {
  In<Element> u;
  Factor<In<float>> factor;
  Mask mask;
  float scale;
};

struct ExpandJob {
  Out<Element> y;
  // It may be absent.
  In<float> bias;
  int width;
  // Its terms, in the launch's list of them.
  int first_term, end_term;
};

// A warp takes 32 columns of this many tiles of 16 tokens.
constexpr int EXPAND_TILES = 4;
constexpr Geometry EXPAND_GEOMETRY = {F32_WARPS * WARP, 0, F32_WARPS * 32, EXPAND_TILES * 16, 1};

// The work is columns in x, tokens in y and jobs in z.
KERNEL(lora_expand, EXPAND_GEOMETRY, const __grid_constant__ Jobs<ExpandJob> list,
       const __grid_constant__ Jobs<ExpandTerm> terms, int tokens) {
  const ExpandJob &job = list.jobs[blockIdx.z];
  int first_column = blockIdx.x * EXPAND_GEOMETRY.tile_x + warp_index() * 32, width = job.width;
  int first_token = blockIdx.y * EXPAND_GEOMETRY.tile_y;
  if (first_column >= width) return;
  // Column c of product n stands for column 8(c / 2) + 2n + c % 2, so a lane ends with 8 neighbours from here on.
  int column = first_column + lane_column() * VECTOR;
  Vector bias = load(job.bias, column, job.bias.data ? width - column : 0);
  Vector sums[2 * EXPAND_TILES];
#pragma unroll
  for (int row = 0; row < 2 * EXPAND_TILES; row++) sums[row] = bias;

  for (int index = job.first_term; index < job.end_term; index++) {
    const ExpandTerm &term = terms.jobs[index];
    int rank = term.factor.rank;
    for (int first_rank = 0; first_rank < rank; first_rank += 16) {
      int r = first_rank + 4 * lane_column();
      Packed<Element, 4> factor[4];
#pragma unroll
      for (int n = 0; n < 4; n++) {
        int own = first_column + lane_row() / 2 * 8 + 2 * n + lane_row() % 2, count = own < width ? rank - r : 0;
        factor[n] =
            pack<Element>(load<4>(term.factor.values, term.factor.index(own, r), count, term.factor.rank_stride));
      }
#pragma unroll
      for (int tile = 0; tile < EXPAND_TILES; tile++) {
        if (first_token + 16 * tile >= tokens) continue;
        Pair a[4];
        uint32_t kept[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
          int token = min(first_token + 16 * tile + 8 * half + lane_row(), tokens - 1);
          auto u = load_packed<4>(term.u, size_t(token) * rank + r, rank - r);
          a[half] = u.pairs[0], a[half + 2] = u.pairs[1];
          kept[half] = term.mask.drops() && column < width ? term.mask.bits(term.mask.offset(token) + column) : ~0u;
        }
#pragma unroll
        for (int n = 0; n < 4; n++) {
          float products[4] = {};
          mma(products, a, factor[n].pairs[0], factor[n].pairs[1]);
#pragma unroll
          for (int i = 0; i < 4; i++) {
            int element = 2 * n + i % 2;
            if (kept[i / 2] >> element & 1) sums[2 * tile + i / 2][element] += term.scale * products[i];
          }
        }
      }
    }
  }
#pragma unroll
  for (int row = 0; row < 2 * EXPAND_TILES; row++) {
    int token = first_token + 8 * row + lane_row();
    if (token < tokens) store(job.y, size_t(token) * width + column, width - column, sums[row]);
  }
}

struct GradientJob {
  In<Element> x, u;
  Mask mask;
  Factor<InOut<float>> sum;
  float scale;
};

// Element i of two vectors, as a pair.
template <class T>
INLINE PairOf<T> interleave(const Packed<T, VECTOR> &first, const Packed<T, VECTOR> &second, int i) {
  PairOf<T> a = first.pairs[i / 2], b = second.pairs[i / 2];
  if constexpr (sizeof(T) == 2)
    return i % 2 ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16;
  else
    return i % 2 ? float2{a.y, b.y} : float2{a.x, b.x};
}

constexpr Geometry GRADIENT_GEOMETRY = {LORA_WARPS * WARP, sizeof(WarpPartials<32>), 16, 1, 8 * VECTOR};

// The work is ranks in x, jobs in y and columns in z. A block takes 64 columns, and its warps share out the tokens.
KERNEL(lora_gradient, GRADIENT_GEOMETRY, const __grid_constant__ Jobs<GradientJob> list, int tokens) {
  const GradientJob &job = list.jobs[blockIdx.y];
  int width = job.sum.width, rank = job.sum.rank;
  int first_rank = blockIdx.x * 16, first_column = blockIdx.z * GRADIENT_GEOMETRY.tile_z;
  if (first_rank >= rank || first_column >= width) return;
  // The rows of tile i are ranks, and its column c stands for column 8c + i.
  int column = first_column + lane_row() * VECTOR;
  float sums[VECTOR][4] = {};
  for (int start = warp_index() * 16; start < tokens; start += LORA_WARPS * 16) {
    int token = start + 4 * lane_column();
    Packed<Element, VECTOR> x[4];
#pragma unroll
    for (int k = 0; k < 4; k++) {
      x[k] = load_packed(job.x, size_t(token + k) * width + column, token + k < tokens ? width - column : 0);
    }
    Pair a[4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int r = first_rank + 8 * half + lane_row();
      auto u = load_packed<4>(job.u, size_t(token) * rank + r, r < rank ? tokens - token : 0, rank);
      a[half] = u.pairs[0], a[half + 2] = u.pairs[1];
    }
    if (job.mask.drops() && column < width) {
#pragma unroll
      for (int k = 0; k < 4; k++) apply_mask(x[k], job.mask.bits(job.mask.offset(min(token + k, tokens - 1)) + column));
    }
#pragma unroll
    for (int i = 0; i < VECTOR; i++) mma(sums[i], a, interleave(x[0], x[1], i), interleave(x[2], x[3], i));
  }
  shared_memory<WarpPartials<32>>().reduce(sums, [&](int tile, int row, int c, float sum) {
    int own = first_column + VECTOR * c + tile, r = first_rank + row;
    if (own < width && r < rank) *job.sum.values.at(job.sum.index(own, r), 1) += job.scale * sum;
  });
}
