//! The steps that a graph is a list of. They are plain data: `builder` makes them, `validate` checks them, and `run`
//! executes them.

use std::sync::Arc;

use super::{Module, NormParameters};

pub(super) type SharedModule = Arc<dyn Module>;

/// The index in [`Step::modules`] of a step's only module, or of a loop's body.
pub(super) const BODY: usize = 0;
/// The index of a loop's halt condition.
pub(super) const HALT: usize = 1;
/// The index of the router of a switch or gate.
pub(super) const ROUTER: usize = 0;
/// The index of the first of the branches that follow a router.
pub(super) const FIRST_BRANCH: usize = 1;

/// How open branches become one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Merge {
    /// Their sum.
    Add,
    /// Their mean.
    Mean,
}

/// What a step does with its modules. Each variant is named after the builder's method that makes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StepOp {
    Through,
    Also,
    Fork,
    /// `None` while the branches are open.
    Split(Option<Merge>),
    /// A loop, with its greatest number of passes.
    Loop(HaltCheck, usize),
    Switch,
    Gate,
    Map {
        source: MapSource,
        batched: bool,
    },
}

/// When a loop evaluates its halt condition: never, before each pass, or after each pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HaltCheck {
    Never,
    Before,
    After,
}

/// The parts that a map applies its body to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MapSource {
    /// The rows of the stream.
    Rows,
    /// The rows of [`Step::over`].
    Tag,
    /// This many equal parts of the last dimension.
    Slices(usize),
}

/// One step of a graph. The stream is the tensor that passes from each step to the next.
pub(super) struct Step {
    pub op: StepOp,
    /// A router comes before its branches, and a loop's body before its condition.
    pub modules: Vec<SharedModule>,
    /// The tags whose values are passed to its modules as named inputs.
    pub using: Vec<String>,
    pub using_origin: BuilderCall,
    /// The tag whose rows a map runs over.
    pub over: Option<String>,
    /// The name of a fork's side output, or of a split's group of branches.
    pub inner_tag: Option<String>,
    /// Names for the stream after the step.
    pub tags: Vec<String>,
    pub origin: BuilderCall,
    /// The norm that it first applies to the stream, if it begins with one.
    pub leading_norm: Option<NormParameters>,
}

/// Which call of the builder made a step, for messages.
#[derive(Clone, Default)]
pub(super) struct BuilderCall {
    pub number: usize,
    pub call: &'static str,
    /// The config key that the call stands for, if the graph comes from a file.
    pub key: Option<String>,
}

impl BuilderCall {
    /// Locates `error` at this call's config key, or else at its number and name.
    pub fn blame(&self, error: crate::Error) -> crate::Error {
        match &self.key {
            Some(key) => error.at_key(key),
            None => error.within(format_args!("step {} (`{}`)", self.number, self.call)),
        }
    }
}

impl Step {
    /// The modules that `using` hands values to: every branch of a split, and otherwise only the body or the router.
    pub fn consumers(&self) -> &[SharedModule] {
        if matches!(self.op, StepOp::Split(_)) { &self.modules } else { &self.modules[..1] }
    }

    /// Whether `using` hands values to its `index`-th module.
    pub fn is_consumer(&self, index: usize) -> bool {
        index < self.consumers().len()
    }

    /// How many branches follow the router of a switch or gate.
    pub fn routed_branches(&self) -> usize {
        self.modules.len() - FIRST_BRANCH
    }

    /// The tags set inside the step: a fork's side output, or one for each branch.
    pub fn inner_tags(&self) -> Vec<String> {
        let Some(tag) = &self.inner_tag else {
            return Vec::new();
        };
        match self.op {
            StepOp::Split(_) => (0..self.modules.len()).map(|index| format!("{tag}_{index}")).collect(),
            _ => vec![tag.clone()],
        }
    }

    /// The tags set inside the step, and then those on the stream after it.
    pub fn all_tags(&self) -> Vec<String> {
        let mut tags = self.inner_tags();
        tags.extend_from_slice(&self.tags);
        tags
    }
}
