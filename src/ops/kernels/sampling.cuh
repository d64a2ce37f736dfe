// Picks each row's next token, by the rules of pick.rs. A block takes a row.
//
// Nothing is sorted. Each token has a rank key that orders it as pick.rs does. The last token that top-k, top-p or the
// draw reaches is found by a histogram of the keys, then by one of the tokens in the bin that reaches it, and so on.
// Only the first two or three of those have many tokens.
#pragma once
#include "common.cuh"

constexpr int PICK_WARPS = 16, PICK_THREADS = PICK_WARPS * WARP, TOKEN_BITS = 20;
constexpr uint64_t TOKEN_MASK = (1 << TOKEN_BITS) - 1;
constexpr int BIN_BITS = 5, BINS = 1 << BIN_BITS;
// A thread loads this many scores together.
constexpr int SCORES_AT_ONCE = 8;

struct PickSums {
  // Each thread has a histogram of its own, so the order of the terms is fixed.
  float of_threads[BINS][PICK_THREADS];
  float of_bins[BINS], of_warps[PICK_WARPS];
};

constexpr Geometry PICK_GEOMETRY = {PICK_THREADS, sizeof(PickSums), 1, 1, 1, 1};

// The rows' rules are followed by three lists for each row, and one ends where the next begins: its penalised tokens,
// pairs of a token and the bits of its bias, and either nothing or a bit for each token that is 1 if it is allowed.
struct Rule {
  float temperature, top_p, min_p, penalty, draw;
  uint32_t top_k, first_penalized, first_bias, first_allowed, end;
};

template <bool IS_MAX>
INLINE float over_block(float value) {
  return block_reduce<IS_MAX>(value, shared_memory<PickSums>().of_warps);
}

// The better token has the larger key.
INLINE uint64_t rank_key(float score, int token) {
  uint32_t bits = __float_as_uint(score + 0.0f);
  return uint64_t(bits >> 31 ? ~bits : bits | 0x80000000u) << TOKEN_BITS | (TOKEN_MASK - token);
}

// The keys from `low` to `high`, both included.
struct KeyRange {
  uint64_t low, high;

  // Bin 0 has the highest keys, and each has 2^shift of them.
  __device__ int shift() const { return max(0, 64 - __clzll(high - low) - BIN_BITS); }

  __device__ KeyRange bin(int index) const {
    uint64_t top = high - (uint64_t(index) << shift()), depth = (uint64_t(1) << shift()) - 1;
    return {top - min(depth, top - low), top};
  }
};

// Adds up the threads' histograms, so that all can read the bins. The whole block must call it.
INLINE void sum_bins(PickSums &sums) {
  __syncthreads();
  for (int bin = warp_index(); bin < BINS; bin += PICK_WARPS) {
    float sum = 0.0f;
#pragma unroll
    for (int first = 0; first < PICK_THREADS; first += WARP) sum += sums.of_threads[bin][first + lane_index()];
    sum = lane_sum(sum);
    if (lane_index() == 0) sums.of_bins[bin] = sum;
  }
  __syncthreads();
}

// The first bin with any weight at which the bins add up to `target`, or else the last with any. `target` is left as
// what that bin must give.
INLINE int bin_reaching(const float (&bins)[BINS], float &target) {
  int chosen = 0;
  float before = 0.0f, sum = 0.0f;
  for (int bin = 0; bin < BINS && (sum < target || sum == 0.0f); bin++) {
    if (bins[bin] == 0.0f) continue;
    chosen = bin;
    before = sum;
    sum += bins[bin];
  }
  target -= before;
  return chosen;
}

// One row's scores. A thread takes every `PICK_THREADS`-th token. The whole block must call each method.
struct Scores {
  const float *values;
  // Room for the tokens that a search has left. Each thread keeps its own in the places of its tokens.
  uint32_t *candidates;
  int count;

  __device__ int own_tokens() const { return divide_up(count - int(threadIdx.x), PICK_THREADS); }

  // Calls `visit(token, score)` for the thread's first `own` tokens, or if they are `listed`, candidates.
  template <class Visit>
  __device__ __forceinline__ void each(int own, bool listed, Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < own; first += SCORES_AT_ONCE) {
      int tokens[SCORES_AT_ONCE];
      float scores[SCORES_AT_ONCE];
#pragma unroll
      for (int i = 0; i < SCORES_AT_ONCE; i++) {
        int place = min(first + i, own - 1) * PICK_THREADS + threadIdx.x;
        tokens[i] = listed ? candidates[place] : place;
      }
#pragma unroll
      for (int i = 0; i < SCORES_AT_ONCE; i++) scores[i] = values[tokens[i]];
#pragma unroll
      for (int i = 0; i < SCORES_AT_ONCE; i++) {
        if (first + i < own) visit(tokens[i], scores[i]);
      }
    }
  }

  // The best token among those that `admits(token, score)` lets in, the first among equals.
  template <class Admits>
  __device__ __forceinline__ int best(Admits admits) const {
    float best = -INFINITY;
    int first = count;
    each(own_tokens(), false, [&](int token, float score) {
      if (admits(token, score) && (score > best || first == count)) best = score, first = token;
    });
    float level = over_block<true>(best);
    return min(count - 1, int(-over_block<true>(-float(best == level ? first : count))));
  }

  __device__ int best() const {
    return best([](int, float) { return true; });
  }

  __device__ uint64_t key(int token) const { return rank_key(values[token], token); }

  // log Σ e^score
  __device__ float log_sum(float largest) const {
    float sum = 0.0f;
    each(own_tokens(), false, [&](int, float score) { sum += fast_exp2(LOG2_E * (score - largest)); });
    return largest + logf(over_block<false>(sum));
  }

  // The key of the token at which the weights in a range, from its best token on, first add up to `amount` plus this
  // `share` of them all. The best token's weight must not be zero.
  template <class Weight>
  __device__ __forceinline__ uint64_t key_reaching(KeyRange range, float amount, float share, Weight weight) const {
    auto &sums = shared_memory<PickSums>();
    int own = own_tokens();
#pragma unroll 1
    for (bool is_first = true; range.low < range.high; is_first = false) {
#pragma unroll
      for (int bin = 0; bin < BINS; bin++) sums.of_threads[bin][threadIdx.x] = 0.0f;
      int shift = range.shift(), kept = 0;
      each(own, !is_first, [&](int token, float score) {
        uint64_t depth = range.high - rank_key(score, token);
        if (depth > range.high - range.low) return;
        candidates[kept++ * PICK_THREADS + threadIdx.x] = token;
        sums.of_threads[depth >> shift][threadIdx.x] += weight(score);
      });
      own = kept;
      sum_bins(sums);
      for (int bin = 0; is_first && bin < BINS; bin++) amount += share * sums.of_bins[bin];
      range = range.bin(bin_reaching(sums.of_bins, amount));
    }
    return range.high;
  }
};

// `picked` gets pairs of a token and its log-probability: first the picked one, and then the likeliest `alternatives`.
// The first log-probability is NaN if the logits are not finite. `scratch` and `lists` have a place for each logit.
KERNEL(pick, PICK_GEOMETRY, In<Element> logits, In<uint32_t> rules, InOut<float> scratch, InOut<uint32_t> lists,
       Out<float> picked, int width, int alternatives) {
  constexpr int WORDS = sizeof(Rule) / sizeof(uint32_t);
  Rule rule = *reinterpret_cast<const Rule *>(rules.at(blockIdx.x * WORDS, WORDS));
  size_t start = size_t(blockIdx.x) * width;
  float *values = scratch.at(start, width);
  float *pairs = picked.at(blockIdx.x * (2 + 2 * alternatives), 2 + 2 * alternatives);
  with_alignment(are_aligned(width, logits, scratch), [&](auto is_aligned) {
#pragma unroll 4
    for (int token = threadIdx.x * VECTOR; token < width; token += PICK_THREADS * VECTOR) {
      store(is_aligned, scratch, start + token, width - token, load(is_aligned, logits, start + token, width - token));
    }
  });
  __syncthreads();
  Scores scores = {values, lists.at(start, width), width};
  int token = scores.best();
  float log_sum = scores.log_sum(values[token]);
  for (int rank = 0, next = token; rank < alternatives; rank++) {
    if (threadIdx.x == 0) pairs[2 + 2 * rank] = float(next), pairs[3 + 2 * rank] = values[next] - log_sum;
    uint64_t limit = scores.key(next);
    next = scores.best([&](int other, float score) { return rank_key(score, other) < limit; });
  }
  if (rule.first_penalized < rule.end) {
    for (uint32_t at = rule.first_penalized + threadIdx.x; at < rule.first_bias; at += PICK_THREADS) {
      float &score = values[*rules.at(at, 1)];
      score = score > 0.0f ? score / rule.penalty : score * rule.penalty;
    }
    __syncthreads();
    for (uint32_t at = rule.first_bias + 2 * threadIdx.x; at < rule.first_allowed; at += 2 * PICK_THREADS) {
      values[*rules.at(at, 1)] += __uint_as_float(*rules.at(at + 1, 1));
    }
    __syncthreads();
    if (rule.first_allowed < rule.end) {
#pragma unroll 4
      for (int other = threadIdx.x; other < width; other += PICK_THREADS) {
        bool is_allowed = *rules.at(rule.first_allowed + other / 32, 1) >> (other % 32) & 1;
        if (!is_allowed) values[other] = -INFINITY;
      }
      __syncthreads();
    }
    token = scores.best();
  }
  if (rule.temperature > 0.0f && log_sum == log_sum) {
    float largest = values[token], factor = fminf(LOG2_E / rule.temperature, 1e38f);
    auto weight = [&](float score) { return fast_exp2(factor * (score - largest)); };
    auto kept_weight = [&](float score) { return weight(score) >= rule.min_p ? weight(score) : 0.0f; };
    KeyRange kept = {0, scores.key(token)};
    if (rule.top_k > 0) kept.low = scores.key_reaching(kept, float(rule.top_k), 0.0f, [](float) { return 1.0f; });
    if (rule.top_p < 1.0f) kept.low = scores.key_reaching(kept, 0.0f, rule.top_p, weight);
    token = int(TOKEN_MASK - (scores.key_reaching(kept, 0.0f, rule.draw, kept_weight) & TOKEN_MASK));
  }
  if (threadIdx.x == 0) pairs[0] = float(token), pairs[1] = float(*logits.at(start + token, 1)) - log_sum;
}
