// An adapter's factors on experts: their copies for the grouped products, and their gradients.
//
// A is stored as [experts, rank, in], and B as [out, rank, experts], both in f32. So an expert's B is spread over the
// whole tensor, and the products take a copy in which each expert's factors are contiguous and in the element type.
// Experts without slots are left out of it, as most are for a decoded token.
#pragma once
#include "tile.cuh"

// The sizes of B, and the order of an expert's part in its contiguous form: [out, rank], or if transposed [rank, out].
struct Interleaved {
  // Expert e has the slots from offsets[e] up to offsets[e + 1].
  In<uint32_t> offsets;
  int experts, out, rank, is_transposed;

  __device__ bool has_slots(int expert) const {
    return load_constant(offsets.at(expert, 1)) < load_constant(offsets.at(expert + 1, 1));
  }
  __device__ int size() const { return out * rank; }

  // Where an element of an expert's contiguous form is stored.
  __device__ size_t stored_index(int expert, int element) const {
    return size_t(is_transposed ? element % out * rank + element / out : element) * experts + expert;
  }
};

// A block turns 32 elements of 32 experts round, so that it both reads and writes neighbours. The work is an expert's
// elements in x, and experts in y.
constexpr int TURN_ROUNDS = WARP / TILE_WARPS;
using TurnedTile = float[WARP][WARP + 1];
constexpr Geometry TURN_GEOMETRY = {TILE_THREADS, sizeof(TurnedTile), WARP, WARP};

// Calls `visit(round, cell, expert, element)` for the thread's part of the tile. A warp's lanes take neighbouring
// experts if `BY_EXPERT`, and otherwise neighbouring elements.
template <bool BY_EXPERT, class Visit>
INLINE void each_turned(const Interleaved &b, Visit visit) {
  auto &tile = shared_memory<TurnedTile>();
#pragma unroll
  for (int round = 0; round < TURN_ROUNDS; round++) {
    int other = round * TILE_WARPS + warp_index();
    int own_expert = BY_EXPERT ? lane_index() : other, own_element = BY_EXPERT ? other : lane_index();
    int expert = blockIdx.y * WARP + own_expert, element = blockIdx.x * WARP + own_element;
    bool is_needed = expert < b.experts && element < b.size() && b.has_slots(expert);
    if (is_needed) visit(round, tile[own_expert][own_element], expert, element);
  }
}

// Copies both factors. The blocks share out A's elements.
KERNEL(copy_expert_factors, TURN_GEOMETRY, Interleaved layout, In<float> a, In<float> b, Out<Element> copy_of_a,
       Out<Element> copy_of_b) {
  each_turned<true>(layout, [&](int, float &cell, int expert, int element) {
    cell = load_constant(b.at(layout.stored_index(expert, element), 1));
  });
  size_t block = size_t(blockIdx.y) * gridDim.x + blockIdx.x,
         stride = size_t(gridDim.x) * gridDim.y * TILE_THREADS * VECTOR;
  size_t of_an_expert = a.size / layout.experts;
  with_alignment(are_aligned(of_an_expert, a, copy_of_a), [&](auto is_aligned) {
    for (size_t index = (block * TILE_THREADS + threadIdx.x) * VECTOR; index < a.size; index += stride) {
      // Only an aligned vector is sure to be all of one expert.
      if (is_aligned && !layout.has_slots(index / of_an_expert)) continue;
      int count = elements_left(index, a.size);
      store(is_aligned, copy_of_a, index, count, load(is_aligned, a, index, count));
    }
  });
  __syncthreads();
  each_turned<false>(layout, [&](int, float cell, int expert, int element) {
    *copy_of_b.at(size_t(expert) * layout.size() + element, 1) = Element(cell);
  });
}

// Adds a gradient of B that is in the contiguous form to one that is stored as B is.
KERNEL(add_interleaved, TURN_GEOMETRY, Interleaved layout, In<Element> contiguous, InOut<float> sum) {
  each_turned<false>(layout, [&](int, float &cell, int expert, int element) {
    cell = float(*contiguous.at(size_t(expert) * layout.size() + element, 1));
  });
  float earlier[TURN_ROUNDS];
  each_turned<true>(layout, [&](int round, float, int expert, int element) {
    earlier[round] = *sum.at(layout.stored_index(expert, element), 1);
  });
  __syncthreads();
  each_turned<true>(layout, [&](int round, float cell, int expert, int element) {
    *sum.at(layout.stored_index(expert, element), 1) = earlier[round] + cell;
  });
}

constexpr int FACTOR_COLUMNS = IS_F32 ? 64 : 256, FACTOR_SLOTS = IS_F32 ? 16 : 64, FACTOR_STAGES = stages(2);

struct FactorGradientTiles {
  Tile<FACTOR_SLOTS, FACTOR_COLUMNS> x;
  Tile<FACTOR_SLOTS, 16> u;
};

constexpr Geometry FACTOR_GRADIENT_GEOMETRY = tiled<FactorGradientTiles[FACTOR_STAGES]>(FACTOR_COLUMNS, 16);

// For each expert that has slots, uᵀ·x over them is added to `sums`, or if those are absent it is written to `y`. u is
// [slots, rank], and x is [slots, width]. The work is the width in x, the rank in y and experts in z.
KERNEL(grouped_gradient, FACTOR_GRADIENT_GEOMETRY, In<uint32_t> offsets, In<Element> u, In<Element> x,
       InOut<float> sums, Out<Element> y, int rank, int width) {
  auto &all_tiles = shared_memory<FactorGradientTiles[FACTOR_STAGES]>();
  const uint32_t *range = offsets.at(blockIdx.z, 2);
  int first_slot = range[0], slots = range[1] - first_slot, steps = divide_up(slots, FACTOR_SLOTS);
  int first_column = blockIdx.x * FACTOR_COLUMNS, first_rank = blockIdx.y * 16;
  if (slots == 0) return;
  Source wide = Source::of(x, width), thin = Source::of(u, rank);
  auto fill = [&](int step, int stage) {
    size_t slot = first_slot + step * FACTOR_SLOTS;
    int rows = slots - step * FACTOR_SLOTS;
    all_tiles[stage].x.fill(wide, slot * width + first_column, rows, width - first_column);
    all_tiles[stage].u.fill(thin, slot * rank + first_rank, rows, rank - first_rank);
  };
  Pipeline<FACTOR_STAGES>::start(steps, fill);
  constexpr int WARP_COLUMNS = FACTOR_COLUMNS / TILE_WARPS;
  int warp_column = warp_index() * WARP_COLUMNS, columns = width - first_column - warp_column;
  auto index_of = [&](int half) {
    return (size_t(blockIdx.z) * rank + first_rank + 8 * half + lane_row()) * width + first_column + warp_column;
  };
  auto count_of = [&](int half) { return first_rank + 8 * half + lane_row() < rank ? columns : 0; };
  Sums<WARP_COLUMNS> result;
  result.each([&](int half, int column, float &value) {
    if (sums.data && column < count_of(half)) value = *sums.at(index_of(half) + column, 1);
  });

  auto multiply = [&](int, int stage) {
    if (columns <= 0) return;
#pragma unroll
    for (int k = 0; k < FACTOR_SLOTS; k += 16) {
      result.add_product(all_tiles[stage].u.left_transposed(k, 0), all_tiles[stage].x, k, warp_column);
    }
  };
  with_sources(wide, thin, [&] { Pipeline<FACTOR_STAGES>::run(steps, fill, multiply); });
  with_alignment(are_aligned(width, sums, y), [&](auto is_aligned) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (sums.data) {
        result.store_row(is_aligned, half, sums, index_of(half), count_of(half));
      } else {
        result.store_row(is_aligned, half, y, index_of(half), count_of(half));
      }
    }
  });
}
