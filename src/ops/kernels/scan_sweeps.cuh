// The serial part of the scan: through a segment's chunks with the state, and back through them with its gradient.
//
// The columns of a head's state never mix. A warp takes 16 of them, and keeps their transpose in its registers, in f32.
// Every product is then taken transposed, and has the one before it as its left operand, so the warps never wait for
// each other's results. Each level of the batch's tree, which packing.rs describes, has a launch of its own: the
// prefix, its children, and the rows of stems. The work is a head's value size in x, value heads in y, and segments in
// z.
#pragma once
#include "scan.cuh"

constexpr int SWEEP_COLUMNS = 16 * TILE_WARPS, SWEEP_STAGES = stages(3);

struct SweepTiles {
  Tile<CHUNK, MAX_KEY_SIZE> q, k;
  // The block's columns of V, or backward of dY.
  Tile<CHUNK, SWEEP_COLUMNS> values;
  // M, with H below it.
  Tile<2 * CHUNK, CHUNK> scores;
  Figures figures;
};

constexpr Geometry SWEEP_GEOMETRY = tiled<SweepTiles[SWEEP_STAGES]>(SWEEP_COLUMNS);

// A warp's columns of a state, and those of a chunk's tokens. Both are transposed.
using State = Sums<MAX_KEY_SIZE>;
using ChunkValues = Sums<CHUNK>;

// One block's part of a sweep.
struct Sweep {
  const Scan &scan;
  int level;

  __device__ int head() const { return blockIdx.y; }
  __device__ int segment() const { return (level > 0) + blockIdx.z; }
  __device__ int parent() const { return level == 0 ? 0 : *scan.parents.at(segment(), 1); }
  __device__ bool is_in_level() const { return (parent() > 0) == (level == 2); }
  __device__ bool is_parent_of(int other) const {
    return other < scan.segments() && int(*scan.parents.at(other, 1)) == segment();
  }
  __device__ int block_column() const { return blockIdx.x * SWEEP_COLUMNS; }
  __device__ int warp_column() const { return block_column() + 16 * warp_index(); }
  __device__ bool has_columns() const { return warp_column() < scan.value_size; }

  // Calls `visit(value, index)` for each of the lane's values in a tensor of [states, value heads, key size, value
  // size].
  template <class Visit>
  __device__ __forceinline__ void each_in_state(State &state, int number, Visit visit) const {
    size_t first = (size_t(number) * scan.value_heads + head()) * scan.key_size * scan.value_size;
    state.each([&](int half, int row, float &value) {
      int column = warp_column() + 8 * half + lane_row();
      if (row < scan.key_size && column < scan.value_size) visit(value, first + (row * scan.value_size + column));
    });
  }

  __device__ __forceinline__ void add_state(State &state, const In<float> &states, int number) const {
    State other;
    each_in_state(other, number, [&](float &value, size_t index) { value = load_constant(states.at(index, 1)); });
    state.add(other);
  }

  __device__ __forceinline__ void write_state(State &state, const Out<float> &states, int number) const {
    each_in_state(state, number, [&](float value, size_t index) { *states.at(index, 1) = value; });
  }

  // Writes a chunk's state, or its gradient, for `scan_gradients`.
  __device__ __forceinline__ void save(const State &state, const Out<Element> &saved, const Chunk &chunk) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int column = warp_column() + 8 * half + lane_row();
      state.store_row(true, half, saved, scan.saved_index(chunk, head(), column),
                      column < scan.value_size ? scan.saved_width() : 0);
    }
  }

  __device__ __forceinline__ void fill(SweepTiles &tiles, const Chunk &chunk, const ChunkScores &scores,
                                       const In<Element> &values, bool needs_queries) const {
    size_t keys = scan.key_index(chunk.first, head()), number = scan.number(chunk, head());
    if (needs_queries) tiles.q.fill(scan.keys(scan.q), keys, chunk.size, scan.key_size);
    tiles.k.fill(scan.keys(scan.k), keys, chunk.size, scan.key_size);
    tiles.values.fill(scan.values(values), scan.value_index(chunk.first, head()) + block_column(), chunk.size,
                      scan.value_size - block_column());
    tiles.scores.fill({scores.matrices, CHUNK, true}, number * 2 * CHUNK * CHUNK,
                      scan.is_delta_rule ? 2 * CHUNK : CHUNK, CHUNK);
    tiles.figures.fill(scores.figures, number);
  }

  __device__ __forceinline__ ChunkValues read_values(const SweepTiles &tiles) const {
    ChunkValues values;
#pragma unroll
    for (int token = 0; token < CHUNK; token += 16)
      values.set(token, tiles.values.left_transposed(token, 16 * warp_index()));
    return values;
  }

  // Writes to a tensor that is shaped like v. The values are turned round in the place of those that the warp has read.
  __device__ __forceinline__ void write_values(ChunkValues &values, SweepTiles &tiles, const Out<Element> &out,
                                               const Chunk &chunk) const {
    __syncwarp();
    values.each([&](int half, int token, float value) {
      tiles.values.values[token][16 * warp_index() + 8 * half + lane_row()] = Element(value);
    });
    __syncwarp();
#pragma unroll
    for (int first = 0; first < CHUNK; first += 16) {
      int token = first + lane_index() / 2, column = warp_column() + lane_index() % 2 * VECTOR;
      store(are_aligned(scan.value_size, out), out, scan.value_index(chunk.first + token, head()) + column,
            token < chunk.size ? scan.value_size - column : 0, tiles.values.vector(token, column - block_column()));
    }
  }
};

INLINE void scale_state(State &state, const Figures &figures) {
  state.scale_row(0, figures.gamma[CHUNK - 1]);
  state.scale_row(1, figures.gamma[CHUNK - 1]);
}

// Any of these may be absent. There is either `y`, or `saved` with `r`.
struct SweepResults {
  Out<float> last;
  // Each chunk's S₀.
  Out<Element> saved;
  // R, which without the delta rule is V, and so absent.
  Out<Element> r;
  Out<Element> y;
};

// A segment begins with its parent's state in `first`, or with zeros. One that has children writes its last state to
// its own place in `last`, and so does an only row, to the first place.
KERNEL(scan, SWEEP_GEOMETRY, const __grid_constant__ Scan scan, int level, ChunkScores scores, In<float> first,
       SweepResults out) {
  Sweep sweep = {scan, level};
  if (!sweep.is_in_level()) return;
  auto &all_tiles = shared_memory<SweepTiles[SWEEP_STAGES]>();
  int steps = scan.chunks(sweep.segment());
  Chunk first_chunk = scan.first_chunk(sweep.segment());
  auto fill = [&](int step, int stage) {
    sweep.fill(all_tiles[stage], Scan::later_chunk(first_chunk, step), scores, scan.v, out.y.data);
  };
  Pipeline<SWEEP_STAGES>::start(steps, fill);
  State state;
  if (first.data) sweep.add_state(state, first, sweep.parent());
  float skip = scan.skip_factor(sweep.head());

  Pipeline<SWEEP_STAGES>::run(steps, fill, [&](int step, int stage) {
    if (!sweep.has_columns()) return;
    SweepTiles &tiles = all_tiles[stage];
    const Figures &figures = tiles.figures;
    Chunk chunk = Scan::later_chunk(first_chunk, step);
    if (out.saved.data) sweep.save(state, out.saved, chunk);

    ChunkValues v = sweep.read_values(tiles), r = v;
    if (scan.is_delta_rule) {
      ChunkValues known;
      known.add_product_transposed(state, tiles.k);
      r.add(known.times_columns(figures.gamma), -1.0f);
      r.add_product_transposed(r.times_columns(figures.beta, -1.0f), tiles.scores, CHUNK);
    }
    ChunkValues u = r.times_columns(figures.beta);
    ChunkValues result = r;
    if (out.y.data) {
      ChunkValues read;
      read.add_product_transposed(state, tiles.q);
      result = read.times_columns(figures.gamma);
      result.add_product_transposed(u, tiles.scores);
      result.add(v, skip);
    }
    if (out.y.data || out.r.data) sweep.write_values(result, tiles, out.y.data ? out.y : out.r, chunk);

    scale_state(state, figures);
    state.add_product(u.times_columns(figures.e), tiles.k);
  });

  bool is_parent = sweep.is_parent_of(sweep.segment() + 1);
  if (out.last.data && (is_parent || scan.segments() == 2))
    sweep.write_state(state, out.last, is_parent ? sweep.segment() : 0);
}

// A segment begins with the sum of its children's dS₀ in `d_last`, and writes its own to its place in `d_first`. Either
// may be absent. `d_saved` gets each chunk's dS₁.
KERNEL(scan_backward, SWEEP_GEOMETRY, const __grid_constant__ Scan scan, int level, ChunkScores scores, In<Element> dy,
       In<float> d_last, Out<float> d_first, Out<Element> d_saved, Out<Element> all_w) {
  Sweep sweep = {scan, level};
  if (!sweep.is_in_level()) return;
  auto &all_tiles = shared_memory<SweepTiles[SWEEP_STAGES]>();
  int steps = scan.chunks(sweep.segment());
  Chunk first_chunk = scan.first_chunk(sweep.segment());
  auto chunk_of = [&](int step) { return Scan::later_chunk(first_chunk, steps - 1 - step); };
  auto fill = [&](int step, int stage) { sweep.fill(all_tiles[stage], chunk_of(step), scores, dy, true); };
  Pipeline<SWEEP_STAGES>::start(steps, fill);
  State d_state;
#pragma unroll 1
  for (int child = sweep.segment() + 1; d_last.data && child < scan.segments(); child++) {
    if (sweep.is_parent_of(child)) sweep.add_state(d_state, d_last, child);
  }

  Pipeline<SWEEP_STAGES>::run(steps, fill, [&](int step, int stage) {
    if (!sweep.has_columns()) return;
    SweepTiles &tiles = all_tiles[stage];
    const Figures &figures = tiles.figures;
    sweep.save(d_state, d_saved, chunk_of(step));

    ChunkValues d = sweep.read_values(tiles), w;
    w.add_product_transposed(d_state, tiles.k);
    w = w.times_columns(figures.e);
    w.add_product(d, tiles.scores);
    scale_state(d_state, figures);
    d_state.add_product(d.times_columns(figures.gamma), tiles.q);
    if (scan.is_delta_rule) {
      w.add_product(w.times_columns(figures.beta, -1.0f), tiles.scores, CHUNK);
      d_state.add_product(w.times_columns(figures.beta, -1.0f).times_columns(figures.gamma), tiles.k);
    }
    sweep.write_values(w, tiles, all_w, chunk_of(step));
  });

  if (d_first.data) sweep.write_state(d_state, d_first, sweep.segment());
}
