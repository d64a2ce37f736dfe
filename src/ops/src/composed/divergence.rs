//! The divergence of two models' logits in plain candle calls. `crate::divergence` has the formulas.

use candle_core::{DType, Result, Tensor};
use candle_nn::ops::log_softmax;

use crate::divergence::{Divergence, LEAST_LOG_PROB};

/// Each row's divergence. With a `weight`, also the gradient of `weight · Σ divergence` by the student's logits.
pub fn divergence(
    logits: &Tensor,
    teacher_logits: &Tensor,
    divergence: Divergence,
    weight: Option<f32>,
) -> Result<(Tensor, Option<Tensor>)> {
    let log_p = log_probs(logits)?;
    let log_q = log_probs(teacher_logits)?;
    let log_m = log_mixture(&log_p, &log_q, divergence)?;
    let p = log_p.exp()?;
    let q = log_q.exp()?;

    let student_gap = (&log_p - &log_m)?;
    let student_kl = (&p * &student_gap)?.sum_keepdim(1)?;
    let teacher_kl = (&q * (&log_q - &log_m)?)?.sum_keepdim(1)?;
    let student_weight = f64::from(divergence.student_weight());
    let teacher_weight = f64::from(divergence.teacher_weight());
    let losses = ((&student_kl * student_weight)? + (teacher_kl * teacher_weight)?)?.squeeze(1)?;
    let Some(weight) = weight else { return Ok((losses, None)) };

    let gradient = if divergence.is_forward() {
        (p - q)?
    } else {
        ((p * student_gap.broadcast_sub(&student_kl)?)? * student_weight)?
    };
    Ok((losses, Some((gradient * f64::from(weight))?.to_dtype(logits.dtype())?)))
}

fn log_probs(logits: &Tensor) -> Result<Tensor> {
    let log_probs = log_softmax(&logits.to_dtype(DType::F32)?, 1)?;
    // Unlike `maximum`, this keeps a NaN.
    let floor = Tensor::full(LEAST_LOG_PROB, log_probs.shape(), log_probs.device())?;
    log_probs.lt(&floor)?.where_cond(&floor, &log_probs)
}

fn log_mixture(log_p: &Tensor, log_q: &Tensor, divergence: Divergence) -> Result<Tensor> {
    if divergence.is_forward() {
        return Ok(log_p.clone());
    }
    if divergence.is_reverse() {
        return Ok(log_q.clone());
    }

    let beta = f64::from(divergence.beta);
    let of_student = (log_p + (1.0 - beta).ln())?;
    let of_teacher = (log_q + beta.ln())?;
    // log(eᵃ + eᵇ) = max(a, b) + log(1 + e^−|a − b|)
    let smaller_share = (&of_student - &of_teacher)?.abs()?.neg()?.exp()?;
    of_student.maximum(&of_teacher)? + (smaller_share + 1.0)?.log()?
}
