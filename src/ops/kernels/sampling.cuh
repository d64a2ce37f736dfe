// Picks each row's next token, by the rules of pick.rs. A block takes a row.
//
// Nothing is sorted. Each token has a rank key that orders it as pick.rs does, and the last token that top-k, top-p or
// the draw reaches is found by a binary search over those keys.
#pragma once
#include "common.cuh"

constexpr int PICK_WARPS = 16, PICK_THREADS = PICK_WARPS * WARP, TOKEN_BITS = 20;
constexpr uint64_t TOKEN_MASK = (1 << TOKEN_BITS) - 1;
constexpr Geometry PICK_GEOMETRY = {PICK_THREADS, PICK_WARPS * sizeof(float)};

// The rows' rules are followed by their penalised tokens, of which this row's are from `first` up to `end`.
struct Rule {
  float temperature, top_p, min_p, penalty, draw;
  uint32_t top_k, first, end;
};

// Each thread gets the block's maximum or its sum.
template <bool IS_MAX>
INLINE float over_block(float value) {
  auto &of_warps = shared_memory<float[PICK_WARPS]>();
  value = IS_MAX ? lane_max(value) : lane_sum(value);
  __syncthreads();
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
  __syncthreads();
  value = of_warps[0];
  for (int warp = 1; warp < PICK_WARPS; warp++) value = IS_MAX ? fmaxf(value, of_warps[warp]) : value + of_warps[warp];
  return value;
}

// The better token has the larger key.
INLINE uint64_t rank_key(float score, int token) {
  uint32_t bits = __float_as_uint(score + 0.0f);
  return uint64_t(bits >> 31 ? ~bits : bits | 0x80000000u) << TOKEN_BITS | (TOKEN_MASK - token);
}

// One row's scores. The whole block must call each method.
struct Scores {
  const float *values;
  int count;

  // The best token whose key is below `limit`.
  __device__ int best_below(uint64_t limit) const {
    float best = -INFINITY;
    int first = count;
    for (int token = threadIdx.x; token < count; token += PICK_THREADS) {
      if (rank_key(values[token], token) < limit && (values[token] > best || first == count)) best = values[token], first = token;
    }
    float level = over_block<true>(best);
    return min(count - 1, int(-over_block<true>(-float(best == level ? first : count))));
  }

  // The sum of `weight(score)` over the tokens whose keys are at least `least`.
  template <class Weight>
  __device__ __forceinline__ float sum_from(uint64_t least, Weight weight) const {
    float sum = 0.0f;
    for (int token = threadIdx.x; token < count; token += PICK_THREADS) {
      if (rank_key(values[token], token) >= least) sum += weight(values[token]);
    }
    return over_block<false>(sum);
  }

  // The key of the token at which the weights, from the best token on, first add up to `target`.
  template <class Weight>
  __device__ __forceinline__ uint64_t key_reaching(float target, Weight weight) const {
    uint64_t key = 0;
#pragma unroll 1
    for (int bit = 31 + TOKEN_BITS; bit >= 0; bit--) {
      float sum = sum_from(key | uint64_t(1) << bit, weight);
      if (sum >= target && sum > 0.0f) key |= uint64_t(1) << bit;
    }
    return key;
  }
};

// `picked` gets pairs of a token and its log-probability: first the picked one, and then the likeliest `alternatives`.
// The first log-probability is NaN if the logits are not finite.
KERNEL(pick, PICK_GEOMETRY, In<Element> logits, In<uint32_t> rules, InOut<float> scratch, Out<float> picked, int width, int alternatives) {
  constexpr int WORDS = sizeof(Rule) / sizeof(uint32_t);
  Rule rule = *reinterpret_cast<const Rule *>(rules.at(blockIdx.x * WORDS, WORDS));
  const Element *row = logits.at(size_t(blockIdx.x) * width, width);
  float *values = scratch.at(size_t(blockIdx.x) * width, width);
  float *pairs = picked.at(blockIdx.x * (2 + 2 * alternatives), 2 + 2 * alternatives);
  for (int token = threadIdx.x; token < width; token += PICK_THREADS) values[token] = float(row[token]);
  __syncthreads();
  Scores scores = {values, width};
  int token = scores.best_below(~uint64_t(0));
  float largest = values[token];
  float log_sum = largest + logf(scores.sum_from(0, [&](float score) { return fast_exp2(LOG2_E * (score - largest)); }));
  for (int rank = 0, next = token; rank < alternatives; rank++) {
    if (threadIdx.x == 0) pairs[2 + 2 * rank] = float(next), pairs[3 + 2 * rank] = values[next] - log_sum;
    next = scores.best_below(rank_key(values[next], next));
  }
  if (rule.first < rule.end) {
    for (uint32_t at = rule.first + threadIdx.x; at < rule.end; at += PICK_THREADS) {
      float &score = values[*rules.at(at, 1)];
      score = score > 0.0f ? score / rule.penalty : score * rule.penalty;
    }
    __syncthreads();
    token = scores.best_below(~uint64_t(0));
    largest = values[token];
  }
  if (rule.temperature > 0.0f && log_sum == log_sum) {
    auto weight = [&](float score) { return fast_exp2(LOG2_E * ((score - largest) / rule.temperature)); };
    auto kept_weight = [&](float score) { return weight(score) >= rule.min_p ? weight(score) : 0.0f; };
    uint64_t last = rule.top_k > 0 ? scores.key_reaching(float(rule.top_k), [](float) { return 1.0f; }) : 0;
    if (rule.top_p < 1.0f) last = scores.key_reaching(rule.top_p * scores.sum_from(last, weight), weight);
    uint64_t drawn = scores.key_reaching(rule.draw * scores.sum_from(last, kept_weight), kept_weight);
    if (drawn > 0) token = int(TOKEN_MASK - (drawn & TOKEN_MASK));
  }
  if (threadIdx.x == 0) pairs[0] = float(token), pairs[1] = float(row[token]) - log_sum;
}
