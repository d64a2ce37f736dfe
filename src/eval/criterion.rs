//! [`Criterion`], which says what a set's rows are judged by.

use std::rc::Rc;

use serde::Serialize;

use super::{preference::Preference, rewards::SetRewards, teaching::TeacherJudge};
use crate::{error::Result, graph::Pause};

/// The objective by which the rows of one set are judged. Clones share the reference model's scores and the reward programs.
#[derive(Clone, Default)]
pub enum Criterion {
    /// The cross-entropy alone, which is computed in any case.
    #[default]
    Loss,
    Preference(Rc<Preference>),
    Rewards(Rc<SetRewards>),
    Teacher(Rc<TeacherJudge>),
}

/// What the loss is by which mixes are compared on a set.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LossKind {
    CrossEntropy,
    ObjectiveLoss,
    NegativeReward,
    Divergence,
}

impl Criterion {
    pub fn loss_kind(&self) -> LossKind {
        match self {
            Self::Loss => LossKind::CrossEntropy,
            Self::Preference(_) => LossKind::ObjectiveLoss,
            Self::Rewards(_) => LossKind::NegativeReward,
            Self::Teacher(_) => LossKind::Divergence,
        }
    }

    pub fn has_rewards(&self) -> bool {
        matches!(self, Self::Rewards(_))
    }

    /// For a caller that must neither generate replies nor start a program.
    pub fn without_rewards(self) -> Self {
        if self.has_rewards() { Self::Loss } else { self }
    }

    /// Ends any reward programs. It fails if their answers turn out not to be trusted.
    pub fn finish(&self, pause: Pause) -> Result<()> {
        match self {
            Self::Rewards(rewards) => rewards.finish(pause),
            Self::Loss | Self::Preference(_) | Self::Teacher(_) => Ok(()),
        }
    }
}
