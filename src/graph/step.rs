//! The steps that a graph is a list of.

use std::sync::Arc;

use super::{Module, NormParameters};

pub(super) type Shared = Arc<dyn Module>;

/// How open branches become one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Merge {
    /// Their sum.
    Add,
    /// Their mean.
    Mean,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Op {
    Through,
    Also,
    Fork,
    /// `None` while the branches are open.
    Split(Option<Merge>),
    Loop(Halting, usize),
    Switch,
    Gate,
    Map {
        source: Source,
        batched: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Halting {
    Never,
    Before,
    After,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Rows,
    /// The rows of [`Step::over`].
    Tag,
    Slices(usize),
}

pub(super) struct Step {
    pub op: Op,
    /// A router comes before its branches, and a loop's body before its condition.
    pub modules: Vec<Shared>,
    pub using: Vec<String>,
    pub using_origin: Origin,
    pub over: Option<String>,
    /// A fork's side output, or a split's group of branches.
    pub inner_tag: Option<String>,
    /// Names for the stream after the step.
    pub tags: Vec<String>,
    pub origin: Origin,
    /// The norm that it first applies to the stream, if it begins with one.
    pub leading_norm: Option<NormParameters>,
}

/// Which call of the builder made a step, for messages.
#[derive(Clone, Default)]
pub(super) struct Origin {
    pub number: usize,
    pub call: &'static str,
    /// The place in a file that the call stands for.
    pub key: Option<String>,
}

impl Origin {
    pub fn blame(&self, error: crate::Error) -> crate::Error {
        match &self.key {
            Some(key) => error.at_key(key),
            None => error.within(format_args!("step {} (`{}`)", self.number, self.call)),
        }
    }
}

impl Step {
    /// The modules that `using` hands values to.
    pub fn consumers(&self) -> &[Shared] {
        if matches!(self.op, Op::Split(_)) { &self.modules } else { &self.modules[..1] }
    }

    /// The tags set inside the step: a fork's side output, or one for each branch.
    pub fn inner_tags(&self) -> Vec<String> {
        match (&self.inner_tag, self.op) {
            (Some(group), Op::Split(_)) => (0..self.modules.len()).map(|index| format!("{group}_{index}")).collect(),
            (tag, _) => tag.iter().cloned().collect(),
        }
    }
}
