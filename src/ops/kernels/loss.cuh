// Cross-entropy of logits [rows, vocabulary], with a block for each row. The work is rows.
//
// One pass keeps a running maximum and sum. In training, a second pass overwrites the logits with their gradient.
#pragma once

#include "common.cuh"

constexpr int LOSS_WARPS = 16;

struct LossPartials {
  float largest[LOSS_WARPS], sums[LOSS_WARPS];
};

constexpr Geometry LOSS_GEOMETRY = {LOSS_WARPS * WARP, sizeof(LossPartials), 1, 1, 1, 2};

// e^(x − largest), which is 0 for x = −∞ even if nothing larger has been seen.
INLINE float relative_exp(float x, float largest) { return x == -INFINITY ? 0.0f : fast_exp2((x - largest) * LOG2_E); }

// Calls `visit(logits, is_aligned, column, count)` for each of this thread's vectors in the block's row. With a
// vocabulary of odd size the row begins anywhere, so only its two ends are not aligned.
template <class Logits, class Visit>
INLINE void each_logit_vector(const Logits &logits, int width, Visit visit) {
  constexpr int AT_ONCE = IS_F32 ? 2 : 4, STEP = LOSS_GEOMETRY.threads * VECTOR;
  Logits row = logits.from(size_t(blockIdx.x) * width);
  int start = min(width, int(-(reinterpret_cast<size_t>(row.data) / sizeof(Element)) % VECTOR));
  int end = start + (width - start) / VECTOR * VECTOR;
#pragma unroll 1
  for (int first = start + threadIdx.x * VECTOR; first < end; first += AT_ONCE * STEP) {
    Packed<Element, VECTOR> vectors[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) vectors[i] = load_packed(true, row, first + i * STEP, end - first - i * STEP);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      if (first + i * STEP < end) visit(unpack(vectors[i]), true, first + i * STEP, VECTOR);
    }
  }
  if (threadIdx.x >= 2) return;
  int column = threadIdx.x == 0 ? 0 : end, count = threadIdx.x == 0 ? start : width - end;
  visit(load(false, row, column, count), false, column, count);
}

// A row's softmax is e^(logit − largest) / sum.
struct Softmax {
  float largest, sum;

  // Counts the first `count` logits of a vector too.
  __device__ __forceinline__ void add(Vector x, int count) {
    float most = largest;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) most = fmaxf(most, x[i] = i < count ? x[i] : -INFINITY);
    sum *= relative_exp(largest, most);
    largest = most;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) sum += relative_exp(x[i], largest);
  }
};

// Writes the row's loss. It ends with a barrier, after which no thread reads another thread's logits.
template <class Logits>
INLINE Softmax row_loss(const Logits &logits, int width, uint32_t target, const Out<float> &losses) {
  size_t start = size_t(blockIdx.x) * width;
  float target_logit = target < uint32_t(width) ? float(*logits.at(start + target, 1)) : NAN;
  Softmax own = {-INFINITY, 0.0f};
  each_logit_vector(logits, width, [&](Vector x, bool, int, int count) { own.add(x, count); });
  auto &partials = shared_memory<LossPartials>();
  float warp_largest = lane_max(own.largest), warp_sum = lane_sum(own.sum * relative_exp(own.largest, warp_largest));
  if (threadIdx.x % WARP == 0) {
    partials.largest[threadIdx.x / WARP] = warp_largest, partials.sums[threadIdx.x / WARP] = warp_sum;
  }
  __syncthreads();
  Softmax row = {-INFINITY, 0.0f};
  for (int warp = 0; warp < LOSS_WARPS; warp++) row.largest = fmaxf(row.largest, partials.largest[warp]);
  for (int warp = 0; warp < LOSS_WARPS; warp++)
    row.sum += partials.sums[warp] * relative_exp(partials.largest[warp], row.largest);
  if (threadIdx.x == 0) *losses.at(blockIdx.x, 1) = row.largest - target_logit + logf(row.sum);
  return row;
}

KERNEL(cross_entropy, LOSS_GEOMETRY, In<Element> logits, In<uint32_t> targets, Out<float> losses, int width) {
  row_loss(logits, width, *targets.at(blockIdx.x, 1), losses);
}

// Also overwrites the logits with weight · (softmax − one-hot).
KERNEL(cross_entropy_gradient, LOSS_GEOMETRY, InOut<Element> logits, In<uint32_t> targets, Out<float> losses, int width,
       float weight) {
  uint32_t target = *targets.at(blockIdx.x, 1);
  Softmax row = row_loss(logits, width, target, losses);
  size_t start = size_t(blockIdx.x) * width;
  float factor = weight / row.sum;
  each_logit_vector(logits, width, [&](Vector x, bool is_aligned, int column, int count) {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      x[i] = factor * relative_exp(x[i], row.largest) - (uint32_t(column + i) == target ? weight : 0.0f);
    }
    store(is_aligned, logits, start + column, count, x);
  });
}
