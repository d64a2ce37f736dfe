// The divergence of a student's logits [rows, vocabulary] from a teacher's. divergence.rs has the formulas. A block
// takes a row, and the work is rows.
//
// One pass finds both softmaxes' denominators, and a second the divergence. In training, a third overwrites the
// student's logits with their gradient.
#pragma once

#include "loss.cuh"

// `LEAST_LOG_PROB` in divergence.rs.
constexpr float LEAST_LOG_PROB = -1e4f;

struct DivergencePartials {
  float of_warps[LOSS_WARPS];
};

constexpr Geometry DIVERGENCE_GEOMETRY = {LOSS_WARPS * WARP, sizeof(DivergencePartials), 1, 1, 1, 1};

// The logarithms of p, q and m for one token.
struct LogProbs {
  float student, teacher, mixture;
};

struct Divergence {
  In<Element> teacher;
  int width;
  float beta, student_weight;

  // Calls `visit(logits, teacher's logits, is_aligned, index, count)` for each of this thread's vectors in the row.
  template <class Logits, class Visit>
  __device__ __forceinline__ void each_vector(const Logits &logits, Visit visit) const {
    size_t start = size_t(blockIdx.x) * width;
    with_alignment(are_aligned(width, logits, teacher), [&](auto is_aligned) {
#pragma unroll 2
      for (int column = threadIdx.x * VECTOR; column < width; column += DIVERGENCE_GEOMETRY.threads * VECTOR) {
        int count = width - column;
        Vector own = load(is_aligned, logits, start + column, count);
        Vector taught = load(is_aligned, teacher, start + column, count);
        visit(own, taught, is_aligned, start + column, count);
      }
    });
  }
};

template <bool IS_MAX>
INLINE float over_row(float value) {
  return block_reduce<IS_MAX>(value, shared_memory<DivergencePartials>().of_warps);
}

// log Σ e^logit of the whole row, from each thread's part of it.
INLINE float row_log_sum(const Softmax &part) {
  float largest = over_row<true>(part.largest);
  return largest + logf(over_row<false>(part.sum * relative_exp(part.largest, largest)));
}

// One row's divergence, with what its gradient needs.
struct RowDivergence {
  float beta, log_student_share, log_teacher_share;
  float student_log_sum, teacher_log_sum;
  // KL(p‖m)
  float student_kl;

  __device__ __forceinline__ LogProbs log_probs(float logit, float teacher_logit) const {
    // Unlike `fmaxf`, this keeps a NaN.
    auto raised = [](float log_prob) { return log_prob < LEAST_LOG_PROB ? LEAST_LOG_PROB : log_prob; };
    float log_p = raised(logit - student_log_sum), log_q = raised(teacher_logit - teacher_log_sum);
    if (beta == 0.0f) return {log_p, log_q, log_p};
    if (beta == 1.0f) return {log_p, log_q, log_q};
    float a = log_p + log_student_share, b = log_q + log_teacher_share;
    return {log_p, log_q, fmaxf(a, b) + logf(1.0f + fast_exp2(-LOG2_E * fabsf(a - b)))};
  }
};

// Writes the row's divergence.
template <class Logits>
INLINE RowDivergence row_divergence(const Divergence &problem, const Logits &logits, const Out<float> &losses) {
  Softmax student = {-INFINITY, 0.0f}, teacher = student;
  problem.each_vector(logits, [&](Vector own, Vector taught, bool, size_t, int count) {
    student.add(own, count);
    teacher.add(taught, count);
  });
  RowDivergence row = {problem.beta, logf(1.0f - problem.beta), logf(problem.beta)};
  row.student_log_sum = row_log_sum(student);
  row.teacher_log_sum = row_log_sum(teacher);

  float student_kl = 0.0f, teacher_kl = 0.0f;
  problem.each_vector(logits, [&](Vector own, Vector taught, bool, size_t, int count) {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      if (i >= count) continue;
      LogProbs of = row.log_probs(own[i], taught[i]);
      student_kl += fast_exp2(LOG2_E * of.student) * (of.student - of.mixture);
      teacher_kl += fast_exp2(LOG2_E * of.teacher) * (of.teacher - of.mixture);
    }
  });
  row.student_kl = over_row<false>(student_kl);
  teacher_kl = over_row<false>(teacher_kl);
  if (threadIdx.x == 0)
    *losses.at(blockIdx.x, 1) = problem.student_weight * row.student_kl + (1.0f - problem.student_weight) * teacher_kl;
  return row;
}

KERNEL(divergence, DIVERGENCE_GEOMETRY, Divergence problem, In<Element> logits, Out<float> losses) {
  row_divergence(problem, logits, losses);
}

// Also overwrites the logits with `weight` times their gradient.
KERNEL(divergence_gradient, DIVERGENCE_GEOMETRY, Divergence problem, InOut<Element> logits, Out<float> losses,
       float weight) {
  RowDivergence row = row_divergence(problem, logits, losses);
  problem.each_vector(logits, [&](Vector own, Vector taught, bool is_aligned, size_t index, int count) {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      LogProbs of = row.log_probs(own[i], taught[i]);
      float p = fast_exp2(LOG2_E * of.student);
      own[i] = weight * (problem.beta == 0.0f ? p - fast_exp2(LOG2_E * of.teacher)
                                              : problem.student_weight * p * (of.student - of.mixture - row.student_kl));
    }
    store(is_aligned, logits, index, count, own);
  });
}
