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
constexpr int PROJECT_WARPS = IS_F32 ? F32_WARPS : 16, GRADIENT_WARPS = IS_F32 ? F32_WARPS : 16;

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

  // One element, or zero if there is none.
  __device__ float at(int column, int r) const {
    return column < width && r < rank ? load_constant(values.at(index(column, r), 1)) : 0.0f;
  }
};

// How a factor can be read: in aligned vectors along its width or along its rank, or an element at a time.
enum class Reading { ALONG_WIDTH, ALONG_RANK, SINGLY };

// As `with_alignment`, for the way to read a factor. Vectors are used only if the other operands are aligned too.
template <class Body>
INLINE void with_reading(const Factor<In<float>> &factor, bool are_others_aligned, Body body) {
  if (are_others_aligned && factor.width_stride == 1 && are_aligned(factor.width, factor.values)) {
    body(Known<Reading::ALONG_WIDTH>());
  } else if (are_others_aligned && factor.rank_stride == 1 && are_aligned<4>(factor.rank, factor.values)) {
    body(Known<Reading::ALONG_RANK>());
  } else {
    body(Known<Reading::SINGLY>());
  }
}

// The dropout offsets of `8·ROWS` tokens, of which the lane gets those of its rows. The whole warp must call it.
template <int ROWS>
INLINE void row_offsets(const Mask &mask, int first_token, int tokens, int (&offsets)[ROWS]) {
#pragma unroll
  for (int first = 0; first < ROWS; first += 4) {
    int own = mask.offset(min(first_token + 8 * first + lane_index(), tokens - 1));
#pragma unroll
    for (int row = 0; row < 4; row++) offsets[first + row] = from_lane(8 * row + lane_row(), own);
  }
}

struct ProjectJob {
  In<Element> x;
  Factor<In<float>> factor;
  Mask mask;
  Out<Element> u;
  float scale;
};

using ProjectPartials = WarpPartials<PROJECT_WARPS, 4>;
constexpr Geometry PROJECT_GEOMETRY = {PROJECT_WARPS * WARP, sizeof(ProjectPartials), 16, 1, 32, 1};

// Eight neighbouring columns of the ranks r and r + 1.
INLINE void load_two_ranks(Reading reading, const Factor<In<float>> &factor, int column, int r, Vector (&both)[2]) {
  if (reading == Reading::ALONG_WIDTH) {
#pragma unroll
    for (int n = 0; n < 2; n++) {
      both[n] = load(true, factor.values.from(column).from_row(r + n, factor.width), 0,
                     r + n < factor.rank ? factor.width - column : 0);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    Floats<2> pair = reading == Reading::SINGLY ? Floats<2>{factor.at(column + i, r), factor.at(column + i, r + 1)}
                                                : load<2>(true, factor.values.from(r).from_row(column + i, factor.rank),
                                                          0, column < factor.width ? factor.rank - r : 0);
    both[0][i] = pair[0];
    both[1][i] = pair[1];
  }
}

// The work is ranks in x, jobs in y and tokens in z. A block takes 32 tokens, and its warps share out the width.
KERNEL(lora_project, PROJECT_GEOMETRY, const __grid_constant__ Jobs<ProjectJob> list, int tokens) {
  const ProjectJob &job = list.jobs[blockIdx.y];
  int width = job.factor.width, rank = job.factor.rank;
  int first_rank = blockIdx.x * 16, first_token = blockIdx.z * 32;
  if (first_rank >= rank) return;
  int offsets[4] = {};
  if (job.mask.drops()) row_offsets(job.mask, first_token, tokens, offsets);
  // Tile 2m + n has 16 tokens from 16m on, and its column c stands for rank 2c + n.
  float sums[4][4] = {};
  with_reading(job.factor, are_aligned(width, job.x), [&](auto reading) {
    bool is_aligned = reading != Reading::SINGLY;
    constexpr int AT_ONCE = decltype(reading)() == Reading::SINGLY || IS_F32 ? 1 : 2, STEP = 4 * VECTOR;
#pragma unroll 1
    for (int start = warp_index() * AT_ONCE * STEP; start < width; start += PROJECT_WARPS * AT_ONCE * STEP) {
      Packed<Element, VECTOR> x[AT_ONCE][4];
      Vector factor[AT_ONCE][2];
#pragma unroll
      for (int part = 0; part < AT_ONCE; part++) {
        int column = start + part * STEP + lane_column() * VECTOR;
#pragma unroll
        for (int row = 0; row < 4; row++) {
          int token = first_token + 8 * row + lane_row();
          x[part][row] = load_packed(is_aligned, job.x.from(column).from_row(token, width), 0,
                                     token < tokens ? width - column : 0);
        }
        load_two_ranks(reading, job.factor, column, first_rank + 2 * lane_row(), factor[part]);
      }
      if (job.mask.drops()) {
#pragma unroll
        for (int i = 0; i < AT_ONCE * 4; i++) {
          int column = min(start + i / 4 * STEP + lane_column() * VECTOR, width - 1);
          apply_mask(x[i / 4][i % 4], job.mask.bits(offsets[i % 4] + column));
        }
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE * 4; i++) {
        int part = i / 4, tile = i % 4;
        mma_vectors(sums[tile], x[part][tile / 2 * 2], x[part][tile / 2 * 2 + 1],
                    pack<Element>(factor[part][tile % 2]));
      }
    }
  });
  shared_memory<ProjectPartials>().reduce(sums, [&](int tile, int row, int column, float sum) {
    int token = first_token + tile / 2 * 16 + row, r = first_rank + 2 * column + tile % 2;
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

// A warp takes 32 columns of this many rows of 8 tokens.
constexpr int EXPAND_ROWS = 8;
constexpr Geometry EXPAND_GEOMETRY = {F32_WARPS * WARP, 0, F32_WARPS * 32, EXPAND_ROWS * 8, 1, IS_F32 ? 1 : 3};

// Four neighbouring ranks of the columns c and c + 1.
INLINE void load_two_columns(Reading reading, const Factor<In<float>> &factor, int c, int r, Floats<4> *both) {
  if (reading == Reading::ALONG_RANK) {
#pragma unroll
    for (int n = 0; n < 2; n++) {
      both[n] =
          load<4>(true, factor.values.from(r).from_row(c + n, factor.rank), 0, c < factor.width ? factor.rank - r : 0);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    Floats<2> pair = reading == Reading::SINGLY ? Floats<2>{factor.at(c, r + i), factor.at(c + 1, r + i)}
                                                : load<2>(true, factor.values.from(c).from_row(r + i, factor.width), 0,
                                                          r < factor.rank ? factor.width - c : 0);
    both[0][i] = pair[0];
    both[1][i] = pair[1];
  }
}

// Adds a term to the lane's rows, of which it has the 8 columns from `first_column + 8·lane_column()` on.
INLINE void add_term(Reading reading, const ExpandTerm &term, int first_token, int tokens, int first_column,
                     Vector (&sums)[EXPAND_ROWS]) {
  int rank = term.factor.rank, column = min(first_column + lane_column() * VECTOR, term.factor.width - 1);
#pragma unroll 1
  for (int first_rank = 0; first_rank < rank; first_rank += 16) {
    int r = first_rank + 4 * lane_column();
    // Column c of product n stands for column 8(c / 2) + 4(c % 2) + n.
    Floats<4> factor[4];
    load_two_columns(reading, term.factor, first_column + 4 * lane_row(), r, factor);
    load_two_columns(reading, term.factor, first_column + 4 * lane_row() + 2, r, factor + 2);
    Packed<Element, 4> u[EXPAND_ROWS];
#pragma unroll
    for (int row = 0; row < EXPAND_ROWS; row++) {
      int token = min(first_token + 8 * row + lane_row(), tokens - 1);
      u[row] = load_packed<4>(reading != Reading::SINGLY, term.u.from(r).from_row(token, rank), 0, rank - r);
    }
    uint32_t kept[EXPAND_ROWS];
#pragma unroll
    for (int row = 0; row < EXPAND_ROWS; row++) kept[row] = ~0u;
    if (term.mask.drops()) {
      int offsets[EXPAND_ROWS];
      row_offsets(term.mask, first_token, tokens, offsets);
#pragma unroll
      for (int row = 0; row < EXPAND_ROWS; row++) kept[row] = term.mask.bits(offsets[row] + column);
    }
#pragma unroll
    for (int row = 0; row < EXPAND_ROWS; row += 2) {
      if (first_token + 8 * row >= tokens) break;
      Pair a[4] = {u[row].pairs[0], u[row + 1].pairs[0], u[row].pairs[1], u[row + 1].pairs[1]};
#pragma unroll
      for (int n = 0; n < 4; n++) {
        float products[4] = {};
        Packed<Element, 4> b = pack<Element>(factor[n]);
        mma(products, a, b.pairs[0], b.pairs[1]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          int element = 4 * (i % 2) + n;
          if (kept[row + i / 2] >> element & 1) sums[row + i / 2][element] += term.scale * products[i];
        }
      }
    }
  }
}

// The work is columns in x, tokens in y and jobs in z.
KERNEL(lora_expand, EXPAND_GEOMETRY, const __grid_constant__ Jobs<ExpandJob> list,
       const __grid_constant__ Jobs<ExpandTerm> terms, int tokens) {
  const ExpandJob &job = list.jobs[blockIdx.z];
  int first_column = blockIdx.x * EXPAND_GEOMETRY.tile_x + warp_index() * 32, width = job.width;
  int first_token = blockIdx.y * EXPAND_GEOMETRY.tile_y, column = first_column + lane_column() * VECTOR;
  if (first_column >= width) return;
  Vector sums[EXPAND_ROWS] = {};
#pragma unroll 1
  for (int index = job.first_term; index < job.end_term; index++) {
    ExpandTerm term = terms.jobs[index];
    with_reading(term.factor, width % VECTOR == 0 && are_aligned<4>(term.factor.rank, term.u),
                 [&](auto reading) { add_term(reading, term, first_token, tokens, first_column, sums); });
  }
  with_alignment(are_aligned(width, job.y, job.bias), [&](auto is_aligned) {
    Vector bias = load(is_aligned, job.bias, column, job.bias.data ? width - column : 0);
#pragma unroll
    for (int row = 0; row < EXPAND_ROWS; row++) {
      int token = first_token + 8 * row + lane_row();
      store(is_aligned, job.y, size_t(token) * width + column, token < tokens ? width - column : 0,
            add(sums[row], bias));
    }
  });
}

struct GradientJob {
  In<Element> x, u;
  Mask mask;
  Factor<InOut<float>> sum;
  // If the tokens are split into parts, a matrix like `sum` for each. `lora_gradient_sum` adds those to it.
  Out<float> partials;
  float scale;
};

// Element i of two vectors, as a pair.
template <class T, int N>
INLINE PairOf<T> interleave(const Packed<T, N> &first, const Packed<T, N> &second, int i) {
  PairOf<T> a = first.pairs[i / 2], b = second.pairs[i / 2];
  if constexpr (sizeof(T) == 2)
    return __byte_perm(a, b, i % 2 ? 0x7632 : 0x5410);
  else
    return i % 2 ? float2{a.y, b.y} : float2{a.x, b.x};
}

using GradientPartials = WarpPartials<GRADIENT_WARPS, VECTOR>;
constexpr Geometry GRADIENT_GEOMETRY = {GRADIENT_WARPS * WARP, sizeof(GradientPartials), 16, 1, 8 * VECTOR, 1};

// The work is ranks in x, jobs · parts in y and columns in z. A block takes 64 columns of one part of the tokens, which
// its warps share out 32 at a time.
KERNEL(lora_gradient, GRADIENT_GEOMETRY, const __grid_constant__ Jobs<GradientJob> list, int tokens, int parts) {
  const GradientJob &job = list.jobs[blockIdx.y / parts];
  int width = job.sum.width, rank = job.sum.rank, part = blockIdx.y % parts;
  int first_rank = blockIdx.x * 16, first_column = blockIdx.z * GRADIENT_GEOMETRY.tile_z;
  if (first_rank >= rank || first_column >= width) return;
  int part_tokens = divide_up(tokens, parts), end = min(tokens, (part + 1) * part_tokens);
  // Row g of tile i stands for rank 2g, row g + 8 for rank 2g + 1, and its column c for column 8c + i.
  int column = first_column + lane_row() * VECTOR, r = first_rank + 2 * lane_row();
  float sums[VECTOR][4] = {};
  with_alignment(are_aligned(width, job.x) && are_aligned<2>(rank, job.u), [&](auto is_aligned) {
#pragma unroll 1
    for (int start = part * part_tokens + warp_index() * WARP; start < end; start += GRADIENT_WARPS * WARP) {
      Packed<Element, VECTOR> x[8];
      Packed<Element, 2> u[8];
#pragma unroll
      for (int k = 0; k < 8; k++) {
        int token = start + 4 * k + lane_column();
        x[k] = load_packed(is_aligned, job.x.from(column).from_row(token, width), 0, token < end ? width - column : 0);
        u[k] = load_packed<2>(is_aligned, job.u.from(r).from_row(token, rank), 0, token < end ? rank - r : 0);
      }
      if (job.mask.drops()) {
        int own = job.mask.offset(min(start + lane_index(), end - 1));
#pragma unroll
        for (int k = 0; k < 8; k++)
          apply_mask(x[k], job.mask.bits(from_lane(4 * k + lane_column(), own) + min(column, width - 1)));
      }
#pragma unroll
      for (int k = 0; k < 8; k += 4) {
        Pair a[4] = {interleave(u[k], u[k + 1], 0), interleave(u[k], u[k + 1], 1), interleave(u[k + 2], u[k + 3], 0),
                     interleave(u[k + 2], u[k + 3], 1)};
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
          mma(sums[i], a, interleave(x[k], x[k + 1], i), interleave(x[k + 2], x[k + 3], i));
      }
    }
  });
  shared_memory<GradientPartials>().reduce(sums, [&](int tile, int row, int c, float sum) {
    int own = first_column + VECTOR * c + tile, own_rank = first_rank + row % 8 * 2 + row / 8;
    if (own >= width || own_rank >= rank) return;
    size_t index = job.sum.index(own, own_rank);
    if (parts == 1) {
      *job.sum.values.at(index, 1) += job.scale * sum;
    } else {
      *job.partials.at(part * job.sum.values.size + index, 1) = job.scale * sum;
    }
  });
}

struct GradientSum {
  In<float> partials;
  InOut<float> sum;
};

// Adds the parts to the sum in their order. The work is a sum's elements in x, and jobs in y.
KERNEL(lora_gradient_sum, ELEMENTWISE, const __grid_constant__ Jobs<GradientSum> list, int parts) {
  const GradientSum &job = list.jobs[blockIdx.y];
  size_t index = elementwise_index();
  int count = elements_left(index, job.sum.size);
  with_alignment(are_aligned(job.sum.size, job.sum, job.partials), [&](auto is_aligned) {
    Vector sum = load(is_aligned, job.sum, index, count);
#pragma unroll 4
    for (int part = 0; part < parts; part++)
      sum = add(sum, load(is_aligned, job.partials, part * job.sum.size + index, count));
    store(is_aligned, job.sum, index, count, sum);
  });
}
