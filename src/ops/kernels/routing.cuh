// Chooses each token's experts, and sorts the choices by expert. `Routing` in experts.rs describes the results.
//
// The host never learns the routing, so nothing waits for the card, and the launches do not depend on it.
#pragma once
#include "common.cuh"

struct Router {
  // [tokens, experts]
  In<Element> logits;
  // A factor on each expert's weight. It may be absent.
  In<float> scales;
  int tokens, experts, count, is_normalized;

  __device__ float logit(size_t token, int expert) const { return float(*logits.at(token * experts + expert, 1)); }
  __device__ float scale(int expert) const { return scales.data ? *scales.at(expert, 1) : 1.0f; }

  // e^(logit − largest)
  __device__ float term(size_t token, int expert, float largest) const {
    return fast_exp2(LOG2_E * (logit(token, expert) - largest));
  }

  // The sum of the terms of all the experts. The whole warp must call it.
  __device__ float total(size_t token, float largest) const {
    float sum = 0.0f;
    for (int expert = threadIdx.x % WARP; expert < experts; expert += WARP) sum += term(token, expert, largest);
    return lane_sum(sum);
  }
};

// A warp takes a token. Each round finds the best expert among those that rank after the one before.
KERNEL(top_k, WARPWISE, Router router, Out<uint32_t> choices, Out<float> weights) {
  size_t token = warpwise_row();
  if (token >= size_t(router.tokens)) return;
  int lane = threadIdx.x % WARP, chosen = -1;
  float level = INFINITY, largest = 0.0f, sum = 0.0f;
  for (int round = 0; round < router.count; round++) {
    float best = -INFINITY;
    int first = router.experts;
    for (int expert = lane; expert < router.experts; expert += WARP) {
      float logit = router.logit(token, expert);
      bool ranks_after = logit < level || (logit == level && expert > chosen);
      if (ranks_after && (logit > best || first == router.experts)) best = logit, first = expert;
    }
    level = lane_max(best);
    chosen = int(-lane_max(best == level ? -float(first) : -INFINITY));
    // Logits that are not numbers have no rank. Any expert will do, since its weight is not a number either.
    if (chosen >= router.experts) chosen = round;
    if (round == 0) largest = level;
    sum += router.term(token, chosen, largest);
    if (lane == round % WARP) *choices.at(token * router.count + round, 1) = chosen;
  }
  if (!router.is_normalized) sum = router.total(token, largest);
  for (int round = lane; round < router.count; round += WARP) {
    int expert = *choices.at(token * router.count + round, 1);
    *weights.at(token * router.count + round, 1) = router.term(token, expert, largest) / sum * router.scale(expert);
  }
}

constexpr int SORT_WARPS = 16, SORT_LOADS = 8;

// For each warp's run of the choices: how many are of a lower expert, and how many of the block's.
struct SortCounts {
  int lower[SORT_WARPS], own[SORT_WARPS];
};

constexpr Geometry SORT_GEOMETRY = {SORT_WARPS * WARP, sizeof(SortCounts)};

// Calls `visit(at, choice)` for the warp's run of the choices, 32 neighbours at a time. Past the end, a choice is no
// expert.
template <class Visit>
INLINE void each_choice(const In<uint32_t> &choices, Visit visit) {
  constexpr int STEP = SORT_LOADS * WARP;
  int size = choices.size, run = divide_up(size, SORT_WARPS * STEP) * STEP;
#pragma unroll 1
  for (int start = warp_index() * run; start < min(size, (warp_index() + 1) * run); start += STEP) {
    int first = start + lane_index();
    uint32_t loaded[SORT_LOADS];
#pragma unroll
    for (int i = 0; i < SORT_LOADS; i++) loaded[i] = first + i * WARP < size ? *choices.at(first + i * WARP, 1) : ~0u;
#pragma unroll
    for (int i = 0; i < SORT_LOADS; i++) visit(first + i * WARP, loaded[i]);
  }
}

// A block takes one expert. The work is experts.
KERNEL(sort_by_expert, SORT_GEOMETRY, In<uint32_t> choices, In<float> weights, Out<uint32_t> offsets,
       Out<uint32_t> rows, Out<uint32_t> starts, Out<uint32_t> places, Out<Element> sorted_weights, int count) {
  constexpr int THREADS = SORT_GEOMETRY.threads;
  auto &counts = shared_memory<SortCounts>();
  uint32_t expert = blockIdx.x;
  int lower = 0, own = 0;
  each_choice(choices, [&](int, uint32_t choice) {
    lower += choice < expert;
    own += choice == expert;
  });
  lower = lane_sum(lower);
  own = lane_sum(own);
  if (lane_index() == 0) {
    counts.lower[warp_index()] = lower;
    counts.own[warp_index()] = own;
  }
  __syncthreads();

  int next_slot = 0;
  for (int warp = 0; warp < SORT_WARPS; warp++)
    next_slot += counts.lower[warp] + (warp < warp_index() ? counts.own[warp] : 0);
  if (threadIdx.x == 0) *offsets.at(expert, 1) = next_slot;
  each_choice(choices, [&](int at, uint32_t choice) {
    uint32_t lanes = __ballot_sync(ALL_LANES, choice == expert);
    int slot = next_slot + __popc(lanes & ((1u << lane_index()) - 1));
    next_slot += __popc(lanes);
    if (choice != expert) return;
    *rows.at(slot, 1) = at / count;
    *sorted_weights.at(slot, 1) = Element(load_constant(weights.at(at, 1)));
    *places.at(at, 1) = slot;
  });
  if (expert > 0) return;
  for (size_t token = threadIdx.x; token < starts.size; token += THREADS) *starts.at(token, 1) = token * count;
  if (threadIdx.x == 0) *offsets.at(offsets.size - 1, 1) = choices.size;
}

// With p the softmax, and g the gradient of a chosen expert's p and otherwise 0: dlogit = p·(g − Σ p·g).
KERNEL(top_k_backward, WARPWISE, Router router, In<uint32_t> choices, In<uint32_t> places, In<Element> dy,
       Out<Element> d_logits) {
  size_t token = warpwise_row();
  if (token >= size_t(router.tokens)) return;
  const uint32_t *chosen = choices.at(token * router.count, router.count),
                 *slots = places.at(token * router.count, router.count);
  auto gradient = [&](int round) { return float(*dy.at(slots[round], 1)) * router.scale(chosen[round]); };
  float largest = router.logit(token, chosen[0]), sum = 0.0f, mean = 0.0f;
  for (int round = 0; round < router.count; round++) {
    float term = router.term(token, chosen[round], largest);
    sum += term, mean += term * gradient(round);
  }
  if (!router.is_normalized) sum = router.total(token, largest);
  for (int expert = threadIdx.x % WARP; expert < router.experts; expert += WARP) {
    float g = 0.0f;
    bool has_part = !router.is_normalized;
    for (int round = 0; round < router.count; round++) {
      if (int(chosen[round]) == expert) g = gradient(round), has_part = true;
    }
    float p = has_part ? router.term(token, expert, largest) / sum : 0.0f;
    *d_logits.at(token * router.experts + expert, 1) = Element(p * (g - mean / sum));
  }
}
