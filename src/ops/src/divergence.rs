//! The divergence of a student's next-token distribution p from a teacher's q, as TRL's distillation trainer has it.
//!
//! ```text
//! β = 0       KL(q‖p)                       gradient by the student's logits: p − q
//! β = 1       KL(p‖q)                       p·(log p − log q − KL(p‖q))
//! otherwise   β·KL(q‖m) + (1 − β)·KL(p‖m)   (1 − β)·p·(log p − log m − KL(p‖m))
//! ```
//!
//! m = (1 − β)·p + β·q is their mixture. The first two are the last with m = p and m = q, and a weight of 1 on the term
//! that is not 0. So each backend computes one formula.

/// A log-probability is raised to this. A token that one model rules out then costs much, and not an infinite amount.
pub const LEAST_LOG_PROB: f32 = -1e4;

/// TRL's `beta`, from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Divergence {
    pub beta: f32,
}

impl Divergence {
    /// KL(teacher ‖ student).
    pub const FORWARD: Self = Self { beta: 0.0 };

    pub(crate) fn is_forward(self) -> bool {
        self.beta == 0.0
    }

    pub(crate) fn is_reverse(self) -> bool {
        self.beta == 1.0
    }

    /// The weight of KL(q‖m).
    pub(crate) fn teacher_weight(self) -> f32 {
        1.0 - self.student_weight()
    }

    /// The weight of KL(p‖m).
    pub(crate) fn student_weight(self) -> f32 {
        if self.is_forward() || self.is_reverse() { self.beta } else { 1.0 - self.beta }
    }
}
