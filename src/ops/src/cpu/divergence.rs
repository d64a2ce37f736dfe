//! The divergence of two models' logits on the CPU, with one task for each row. `crate::divergence` has the formulas.
//!
//! A row stays in the cache for its few passes, and nothing but the gradient is stored.

use super::{
    parallel::for_each,
    simd::{exp, log_one_plus, log_sum_exp, sum_pairs, vectorised},
};
use crate::divergence::{Divergence, LEAST_LOG_PROB};

/// The divergence of each row of `logits: [rows, width]` from that row of the teacher's.
pub fn losses(logits: &[f32], teacher: &[f32], width: usize, divergence: Divergence) -> Vec<f32> {
    let mut losses = vec![0.0; logits.len() / width];
    let rows = logits.chunks_exact(width).zip(teacher.chunks_exact(width)).zip(&mut losses);
    for_each(rows, logits.len(), |((row, teacher_row), loss)| {
        *loss = vectorised!(RowDivergence::of(row, teacher_row, divergence)).loss;
    });
    losses
}

/// The same, but it also replaces `logits` by `weight` times their gradient.
pub fn differentiate(
    logits: &mut [f32],
    teacher: &[f32],
    width: usize,
    divergence: Divergence,
    weight: f32,
) -> Vec<f32> {
    let work = logits.len();
    let mut losses = vec![0.0; logits.len() / width];
    let rows = logits.chunks_exact_mut(width).zip(teacher.chunks_exact(width)).zip(&mut losses);
    for_each(rows, work, |((row, teacher_row), loss)| {
        let found = vectorised!(RowDivergence::of(row, teacher_row, divergence));
        vectorised!(found.write_gradient(row, teacher_row, weight));
        *loss = found.loss;
    });
    losses
}

/// Turns one row's logits into log-probabilities.
#[derive(Clone, Copy)]
struct Distribution {
    log_sum: f32,
}

impl Distribution {
    #[inline(always)]
    fn log_prob(self, logit: f32) -> f32 {
        let log_prob = logit - self.log_sum;
        // Unlike `max`, this keeps a NaN.
        if log_prob < LEAST_LOG_PROB { LEAST_LOG_PROB } else { log_prob }
    }
}

/// The logarithms of the student's and the teacher's shares in the mixture.
#[derive(Clone, Copy)]
struct Mixture {
    log_student_share: f32,
    log_teacher_share: f32,
}

impl Mixture {
    fn of(Divergence { beta }: Divergence) -> Self {
        Self { log_student_share: (1.0 - beta).ln(), log_teacher_share: beta.ln() }
    }

    /// log m. With a β of 1 the student's share is −∞, and this is log q.
    #[inline(always)]
    fn log_prob(self, log_p: f32, log_q: f32) -> f32 {
        let of_student = log_p + self.log_student_share;
        let of_teacher = log_q + self.log_teacher_share;
        let larger = if of_student > of_teacher { of_student } else { of_teacher };
        larger + log_one_plus(exp(-(of_student - of_teacher).abs()))
    }
}

/// One row's divergence, with what its gradient needs.
struct RowDivergence {
    divergence: Divergence,
    student: Distribution,
    teacher: Distribution,
    /// KL(p‖m)
    student_kl: f32,
    loss: f32,
}

impl RowDivergence {
    #[inline(always)]
    fn of(logits: &[f32], teacher_logits: &[f32], divergence: Divergence) -> Self {
        let student = Distribution { log_sum: log_sum_exp(logits) };
        let teacher = Distribution { log_sum: log_sum_exp(teacher_logits) };
        if divergence.is_forward() {
            let loss = sum_pairs(
                logits,
                teacher_logits,
                #[inline(always)]
                |logit, teacher_logit| {
                    let log_q = teacher.log_prob(teacher_logit);
                    exp(log_q) * (log_q - student.log_prob(logit))
                },
            );
            return Self { divergence, student, teacher, student_kl: 0.0, loss };
        }

        let mixture = Mixture::of(divergence);
        let student_kl = kl_from_mixture(logits, student, teacher_logits, teacher, mixture);
        let mut loss = divergence.student_weight() * student_kl;
        if !divergence.is_reverse() {
            // The teacher's term is the student's with their roles exchanged.
            let exchanged = Mixture::of(Divergence { beta: 1.0 - divergence.beta });
            loss += divergence.teacher_weight() * kl_from_mixture(teacher_logits, teacher, logits, student, exchanged);
        }
        Self { divergence, student, teacher, student_kl, loss }
    }

    #[inline(always)]
    fn write_gradient(&self, logits: &mut [f32], teacher_logits: &[f32], weight: f32) {
        let Self { divergence, student, teacher, student_kl, .. } = *self;
        if divergence.is_forward() {
            for (logit, &teacher_logit) in logits.iter_mut().zip(teacher_logits) {
                *logit = weight * (exp(student.log_prob(*logit)) - exp(teacher.log_prob(teacher_logit)));
            }
            return;
        }

        let mixture = Mixture::of(divergence);
        let factor = weight * divergence.student_weight();
        for (logit, &teacher_logit) in logits.iter_mut().zip(teacher_logits) {
            let log_p = student.log_prob(*logit);
            let log_m = mixture.log_prob(log_p, teacher.log_prob(teacher_logit));
            *logit = factor * exp(log_p) * (log_p - log_m - student_kl);
        }
    }
}

/// KL(p‖m) of one row.
#[inline(always)]
fn kl_from_mixture(
    logits: &[f32],
    student: Distribution,
    teacher_logits: &[f32],
    teacher: Distribution,
    mixture: Mixture,
) -> f32 {
    sum_pairs(
        logits,
        teacher_logits,
        #[inline(always)]
        |logit, teacher_logit| {
            let log_p = student.log_prob(logit);
            exp(log_p) * (log_p - mixture.log_prob(log_p, teacher.log_prob(teacher_logit)))
        },
    )
}
