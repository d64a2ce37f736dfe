//! What `build` checks once it has all the steps: references, widths and limits.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{
    Graph, Module, Operation,
    flow::Flow,
    module::{Role, Width},
    step::{Halting, Op, Source, Step},
};
use crate::{
    error::{Result, bail, input_error},
    text::{quote, suggest},
};

pub const MAX_NESTING: usize = 64;
const MAX_NODES: usize = 100_000;
const MAX_PASSES: usize = 10_000;

/// How large a module is with all that is inside it. A graph keeps its own, so shared parts are never walked twice.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    nesting: usize,
    nodes: usize,
    /// The most times that loops run any one node.
    passes: usize,
}

impl Extent {
    const LEAF: Self = Self { nesting: 0, nodes: 1, passes: 1 };

    fn of(module: &dyn Module) -> Self {
        match Graph::of(module) {
            Some(graph) => graph.flow.extent,
            None => module.children().iter().fold(Self::LEAF, |sum, child| sum.and(Self::of(&**child))),
        }
    }

    fn and(self, other: Self) -> Self {
        let nodes = self.nodes.saturating_add(other.nodes);
        Self { nesting: self.nesting.max(other.nesting), nodes, passes: self.passes.max(other.passes) }
    }
}

pub(super) fn validate(mut flow: Flow) -> Result<Flow> {
    let groups = flow.steps.iter().filter(|step| matches!(step.op, Op::Split(_)));
    let groups: HashMap<_, _> = groups.filter_map(|step| Some((step.inner_tag.clone()?, step.inner_tags()))).collect();
    let later = flow.steps.iter().flat_map(|step| step.inner_tags().into_iter().chain(step.tags.clone())).collect();
    let inputs = flow.inputs.iter().map(|name| (name.clone(), Width::Unknown));
    let tags = inputs.chain(flow.input_tags.iter().map(|name| (name.clone(), Width::Same))).collect();
    let mut walk = Walk { input: None, takes_ids: false, stream: Width::Same, tags, later, extent: Extent::LEAF };
    for step in &mut flow.steps {
        step.using = step.using.drain(..).flat_map(|name| groups.get(&name).cloned().unwrap_or(vec![name])).collect();
        flow.remembered.extend(step.using.iter().filter(|name| !walk.tags.contains_key(*name)).cloned());
        walk.handed(step).map_err(|error| step.using_origin.blame(error))?;
        walk.step(step).map_err(|error| step.origin.blame(error))?;
    }
    flow.takes_ids = walk.takes_ids;
    flow.extent = Extent { nesting: walk.extent.nesting + 1, ..walk.extent };
    flow.input = walk.input;
    flow.output = Some(walk.stream);
    Ok(flow)
}

struct Walk {
    /// The width that the graph's input must have.
    input: Option<usize>,
    takes_ids: bool,
    /// `Same` here means the same as the graph's input.
    stream: Width,
    tags: HashMap<String, Width>,
    later: HashSet<String>,
    extent: Extent,
}

impl Walk {
    fn step(&mut self, step: &Step) -> Result<()> {
        self.limits(step)?;
        self.references(step)?;
        let (x, modules) = (self.stream, &step.modules);
        self.stream = match step.op {
            Op::Through => self.apply(&*modules[0], x)?,
            Op::Also => {
                let y = self.apply(&*modules[0], x)?;
                self.agree(x, y, "the stream and what `also` adds to it")?
            }
            Op::Fork => {
                let side = self.apply(&*modules[0], x)?;
                self.tags.extend(step.inner_tags().into_iter().map(|tag| (tag, side)));
                x
            }
            Op::Split(_) => {
                let y = self.branches(modules, x)?;
                self.tags.extend(step.inner_tags().into_iter().map(|tag| (tag, y)));
                y
            }
            Op::Loop(halting, passes) => {
                let y = self.apply(&*modules[0], x)?;
                let repeats = passes > 1 || halting == Halting::Before;
                let y = if repeats { self.agree(x, y, "what a loop's body takes and gives")? } else { y };
                if let Some(halt) = modules.get(1) {
                    self.apply(&**halt, y)?;
                }
                y
            }
            Op::Switch | Op::Gate => {
                let routes = self.apply(&*modules[0], x)?;
                let count = modules.len() - 1;
                if let Operation::FixedRouter { branch } = modules[0].describe().operation
                    && branch >= count
                {
                    bail!("the router chooses branch {branch}, and the branches are 0 to {}", count - 1);
                }
                if step.op == Op::Gate {
                    self.agree(Width::Known(count), routes, "the branches and the router's weights")?;
                }
                self.branches(&modules[1..], x)?
            }
            Op::Map { source: Source::Slices(count), .. } => self.slices(&*modules[0], count)?,
            Op::Map { .. } => self.apply(&*modules[0], step.over.as_ref().map_or(x, |tag| self.tags[tag]))?,
        };
        self.tags.extend(step.tags.iter().map(|tag| (tag.clone(), self.stream)));
        Ok(())
    }

    fn limits(&mut self, step: &Step) -> Result<()> {
        let start = if step.op == Op::Through { Extent::default() } else { Extent::LEAF };
        let mut inner = step.modules.iter().fold(start, |sum, module| sum.and(Extent::of(&**module)));
        if let Op::Loop(_, passes) = step.op {
            inner.passes = inner.passes.saturating_mul(passes);
        }
        self.extent = self.extent.and(inner);
        match self.extent {
            Extent { nesting: MAX_NESTING.., .. } => bail!("graphs nest more than {MAX_NESTING} deep"),
            Extent { nodes, .. } if nodes > MAX_NODES => bail!("the graph has more than {MAX_NODES} nodes"),
            Extent { passes, .. } if passes > MAX_PASSES => {
                bail!("loops make {passes} passes, counting those inside others, and the most is {MAX_PASSES}")
            }
            _ => Ok(()),
        }
    }

    /// Checks what `using` hands to the step.
    fn handed(&mut self, step: &Step) -> Result<()> {
        let adds = step.consumers().iter().any(|module| module.describe().role == Role::AddsInputs);
        for name in &step.using {
            match self.tags.get(name) {
                Some(&width) if adds && !matches!(step.op, Op::Map { .. }) => {
                    self.agree(self.stream, width, &format!("the stream and {}", quote(name)))?;
                }
                None if !self.later.contains(name) => {
                    let known: BTreeSet<_> = self.tags.keys().chain(&self.later).collect();
                    let error = input_error!("nothing is tagged {}; {}", quote(name), suggest(name, known));
                    return Err(
                        error.note("A nested flow sees only its own tags, and those that it declares as `input`.")
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn references(&self, step: &Step) -> Result<()> {
        if let Some(name) = step.over.as_ref().filter(|name| !self.tags.contains_key(*name)) {
            bail!("a map runs over an earlier tag, and nothing before it is tagged {}", quote(name));
        }
        for (index, module) in step.modules.iter().enumerate() {
            let handed = if index < step.consumers().len() { step.using.len() } else { 0 };
            if let Some(wanted) = Graph::of(&**module).map(|graph| graph.flow.inputs.len()).filter(|&n| n != handed) {
                bail!("the nested graph declares {wanted} more inputs, and `using` hands it {handed}");
            }
        }
        Ok(())
    }

    fn resolve(&self, width: Width) -> Width {
        if width == Width::Same { self.input.map_or(width, Width::Known) } else { width }
    }

    /// The width that `module` gives for `x`.
    fn apply(&mut self, module: &dyn Module, x: Width) -> Result<Width> {
        let about = module.describe();
        match self.resolve(x) {
            Width::Known(width) if about.role == Role::TakesIds => {
                bail!("{} takes token ids, but gets a width of {width}", about.name())
            }
            Width::Same => self.takes_ids |= about.role == Role::TakesIds,
            _ => {}
        }
        match (about.input, self.resolve(x)) {
            (Some(takes), Width::Known(gets)) if takes != gets => {
                bail!("{} takes a width of {takes}, but gets {gets}", about.name())
            }
            (Some(takes), Width::Same) => self.input = Some(takes),
            _ => {}
        }
        Ok(if about.output == Width::Same { about.input.map_or(x, Width::Known) } else { about.output })
    }

    fn agree(&mut self, a: Width, b: Width, what: &str) -> Result<Width> {
        Ok(match (self.resolve(a), self.resolve(b)) {
            (Width::Known(a), Width::Known(b)) if a != b => bail!("{what} differ in width: {a} and {b}"),
            (Width::Known(width), Width::Same) | (Width::Same, Width::Known(width)) => {
                self.input = Some(width);
                Width::Known(width)
            }
            (Width::Unknown, other) | (other, _) => other,
        })
    }

    fn branches(&mut self, modules: &[std::sync::Arc<dyn Module>], x: Width) -> Result<Width> {
        modules.iter().try_fold(Width::Unknown, |sofar, module| {
            let y = self.apply(&**module, x)?;
            self.agree(sofar, y, "the branches")
        })
    }

    fn slices(&mut self, body: &dyn Module, count: usize) -> Result<Width> {
        let about = body.describe();
        if let Some(part) = about.input {
            self.agree(self.stream, Width::Known(part.saturating_mul(count)), "the stream and the slices together")?;
        }
        Ok(match (self.resolve(self.stream), about.output) {
            (Width::Known(width), _) if width % count != 0 => bail!("a width of {width} has no {count} equal slices"),
            (_, Width::Known(part)) => Width::Known(part.saturating_mul(count)),
            (stream, Width::Same) => stream,
            (_, Width::Unknown) => Width::Unknown,
        })
    }
}
