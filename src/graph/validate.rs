//! The checks that `build` makes once it has all the steps: references to tags, widths, and limits on size.
//!
//! Widths are inferred in one pass over the steps. A width that is not known passes every check, and is left to the
//! forward pass.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{
    Graph, Module, Operation,
    flow::{Flow, GraphSize},
    module::{Role, Width},
    step::{HaltCheck, MapSource, Step, StepOp},
};
use crate::{
    error::{Result, bail, input_error},
    text::{plural, quote},
};

/// How deep graphs may nest, which bounds the recursion of everything that walks them.
pub const MAX_NESTING: usize = 64;
const MAX_NODES: usize = 100_000;
const MAX_PASSES: usize = 10_000;

impl GraphSize {
    const LEAF: Self = Self { nesting: 0, nodes: 1, passes: 1 };

    fn of(module: &dyn Module) -> Self {
        match Graph::of(module) {
            Some(graph) => graph.flow.size,
            None => module.children().iter().fold(Self::LEAF, |sum, child| sum.combine(Self::of(&**child))),
        }
    }

    /// The size of two parts side by side.
    fn combine(self, other: Self) -> Self {
        let nodes = self.nodes.saturating_add(other.nodes);
        Self { nesting: self.nesting.max(other.nesting), nodes, passes: self.passes.max(other.passes) }
    }
}

/// Checks a graph, expands tag groups in `using`, and fills in its widths, size and forward references.
pub(super) fn validate(mut flow: Flow) -> Result<Flow> {
    let groups = flow.steps.iter().filter(|step| matches!(step.op, StepOp::Split(_)));
    let groups: HashMap<_, _> = groups.filter_map(|step| Some((step.inner_tag.clone()?, step.inner_tags()))).collect();
    let all_tags = flow.steps.iter().flat_map(|step| step.inner_tags().into_iter().chain(step.tags.clone())).collect();
    let inputs = flow.inputs.iter().map(|name| (name.clone(), Width::Unknown));
    let tags = inputs.chain(flow.input_tags.iter().map(|name| (name.clone(), Width::Same))).collect();
    let mut validator =
        Validator { input: None, takes_ids: false, stream: Width::Same, tags, all_tags, size: GraphSize::LEAF };
    for step in &mut flow.steps {
        step.using = step.using.drain(..).flat_map(|name| groups.get(&name).cloned().unwrap_or(vec![name])).collect();
        flow.forward_referenced.extend(step.using.iter().filter(|name| !validator.tags.contains_key(*name)).cloned());
        validator.check_using(step).map_err(|error| step.using_origin.blame(error))?;
        validator.step(step).map_err(|error| step.origin.blame(error))?;
    }
    flow.takes_ids = validator.takes_ids;
    flow.size = GraphSize { nesting: validator.size.nesting + 1, ..validator.size };
    flow.input = validator.input;
    flow.output = Some(validator.stream);
    Ok(flow)
}

/// What is known so far in the pass over one graph's steps.
struct Validator {
    /// The width that the graph's input must have.
    input: Option<usize>,
    takes_ids: bool,
    /// The width after the steps so far. `Same` here means the same as the graph's input.
    stream: Width,
    tags: HashMap<String, Width>,
    /// Every tag that any step sets, which is what a forward reference may name.
    all_tags: HashSet<String>,
    size: GraphSize,
}

impl Validator {
    fn step(&mut self, step: &Step) -> Result<()> {
        self.check_limits(step)?;
        self.check_references(step)?;
        let (x, modules) = (self.stream, &step.modules);
        self.stream = match step.op {
            StepOp::Through => self.output_width(&*modules[0], x)?,
            StepOp::Also => {
                let y = self.output_width(&*modules[0], x)?;
                self.unify(x, y, "the input of `also` and the output that is added to it")?
            }
            StepOp::Fork => {
                let side = self.output_width(&*modules[0], x)?;
                self.tags.extend(step.inner_tags().into_iter().map(|tag| (tag, side)));
                x
            }
            StepOp::Split(_) => {
                let y = self.branches(modules, x)?;
                self.tags.extend(step.inner_tags().into_iter().map(|tag| (tag, y)));
                y
            }
            StepOp::Loop(halting, passes) => {
                let y = self.output_width(&*modules[0], x)?;
                let repeats = passes > 1 || halting == HaltCheck::Before;
                let y = if repeats { self.unify(x, y, "the input and the output of a loop's body")? } else { y };
                if let Some(halt) = modules.get(1) {
                    self.output_width(&**halt, y)?;
                }
                y
            }
            StepOp::Switch | StepOp::Gate => {
                let routes = self.output_width(&*modules[0], x)?;
                let count = modules.len() - 1;
                if let Operation::FixedRouter { branch } = modules[0].describe().operation
                    && branch >= count
                {
                    bail!("the router chooses branch {branch}, and the branches are 0 to {}", count - 1);
                }
                if step.op == StepOp::Gate {
                    if let Width::Known(weights) = self.resolve(routes)
                        && weights != count
                    {
                        bail!("the gate has {count} branches, but its router gives {}", plural(weights, "weight"));
                    }
                    self.unify(Width::Known(count), routes, "the branches and the router's weights")?;
                }
                self.branches(&modules[1..], x)?
            }
            StepOp::Map { source: MapSource::Slices(count), .. } => self.slices(&*modules[0], count)?,
            StepOp::Map { .. } => {
                self.output_width(&*modules[0], step.over.as_ref().map_or(x, |tag| self.tags[tag]))?
            }
        };
        self.tags.extend(step.tags.iter().map(|tag| (tag.clone(), self.stream)));
        Ok(())
    }

    /// Adds the step to the graph's size, and fails if that is over a limit.
    fn check_limits(&mut self, step: &Step) -> Result<()> {
        let start = if step.op == StepOp::Through { GraphSize::default() } else { GraphSize::LEAF };
        let mut inner = step.modules.iter().fold(start, |sum, module| sum.combine(GraphSize::of(&**module)));
        if let StepOp::Loop(_, passes) = step.op {
            inner.passes = inner.passes.saturating_mul(passes);
        }
        self.size = self.size.combine(inner);
        match self.size {
            GraphSize { nesting: MAX_NESTING.., .. } => bail!("graphs nest more than {MAX_NESTING} deep"),
            GraphSize { nodes, .. } if nodes > MAX_NODES => bail!("the graph has more than {MAX_NODES} nodes"),
            GraphSize { passes, .. } if passes > MAX_PASSES => {
                bail!("loops make {passes} passes, counting those inside others, and the most is {MAX_PASSES}")
            }
            _ => Ok(()),
        }
    }

    /// Checks that the tags in the step's `using` exist, and that those to be added to the stream have its width.
    fn check_using(&mut self, step: &Step) -> Result<()> {
        let adds = step.consumers().iter().any(|module| module.describe().role == Role::AddsInputs);
        for name in &step.using {
            match self.tags.get(name) {
                Some(&width) if adds && !matches!(step.op, StepOp::Map { .. }) => {
                    self.unify(self.stream, width, &format!("the step's input and {}", quote(name)))?;
                }
                None if !self.all_tags.contains(name) => {
                    let known: BTreeSet<_> = self.tags.keys().chain(&self.all_tags).collect();
                    let error = input_error!("nothing is tagged {}", quote(name)).with_candidates(name, known);
                    return Err(
                        error.note("A nested graph sees only its own tags, and those that it declares as `input`.")
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Checks that a map's tag is set earlier, and that a nested graph gets as many inputs as it declares.
    fn check_references(&self, step: &Step) -> Result<()> {
        if let Some(name) = step.over.as_ref().filter(|name| !self.tags.contains_key(*name)) {
            bail!("a map runs over an earlier tag, and nothing before it is tagged {}", quote(name));
        }
        for (index, module) in step.modules.iter().enumerate() {
            let given = if index < step.consumers().len() { step.using.len() } else { 0 };
            if let Some(wanted) = Graph::of(&**module).map(|graph| graph.flow.inputs.len()).filter(|&n| n != given) {
                bail!("the nested graph declares {}, but `using` hands it {given}", plural(wanted, "extra input"));
            }
        }
        Ok(())
    }

    /// Replaces `Same` by the graph's input width, once that is known.
    fn resolve(&self, width: Width) -> Width {
        if width == Width::Same { self.input.map_or(width, Width::Known) } else { width }
    }

    /// Checks that `module` takes the width `x`, and returns the width of its output.
    fn output_width(&mut self, module: &dyn Module, x: Width) -> Result<Width> {
        let description = module.describe();
        match self.resolve(x) {
            Width::Known(width) if description.role == Role::TakesIds => {
                bail!("{} takes token ids, but gets a width of {width}", description.name())
            }
            Width::Same => self.takes_ids |= description.role == Role::TakesIds,
            _ => {}
        }
        match (description.input, self.resolve(x)) {
            (Some(takes), Width::Known(gets)) if takes != gets => {
                bail!("{} takes a width of {takes}, but gets {gets}", description.name())
            }
            (Some(takes), Width::Same) => self.input = Some(takes),
            _ => {}
        }
        Ok(if description.output == Width::Same {
            description.input.map_or(x, Width::Known)
        } else {
            description.output
        })
    }

    /// Requires two widths to be equal, and returns the better known. `what` names them in the error.
    fn unify(&mut self, a: Width, b: Width, what: &str) -> Result<Width> {
        Ok(match (self.resolve(a), self.resolve(b)) {
            (Width::Known(a), Width::Known(b)) if a != b => bail!("{what} differ in width: {a} and {b}"),
            (Width::Known(width), Width::Same) | (Width::Same, Width::Known(width)) => {
                self.input = Some(width);
                Width::Known(width)
            }
            (Width::Unknown, other) | (other, _) => other,
        })
    }

    /// The output width that all the branches must share.
    fn branches(&mut self, modules: &[std::sync::Arc<dyn Module>], x: Width) -> Result<Width> {
        modules.iter().try_fold(Width::Unknown, |common, module| {
            let y = self.output_width(&**module, x)?;
            self.unify(common, y, "the branches")
        })
    }

    /// The output width of a map of `body` over `count` slices of the stream.
    fn slices(&mut self, body: &dyn Module, count: usize) -> Result<Width> {
        let description = body.describe();
        if let Some(part) = description.input {
            self.unify(
                self.stream,
                Width::Known(part.saturating_mul(count)),
                "the map's input and all its slices together",
            )?;
        }
        Ok(match (self.resolve(self.stream), description.output) {
            (Width::Known(width), _) if width % count != 0 => {
                bail!("a width of {width} cannot be cut into {count} equal slices")
            }
            (_, Width::Known(part)) => Width::Known(part.saturating_mul(count)),
            (stream, Width::Same) => stream,
            (_, Width::Unknown) => Width::Unknown,
        })
    }
}
