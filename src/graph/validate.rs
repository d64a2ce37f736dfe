//! The checks that `build` makes once it has all the steps: references to tags, widths, and limits on size.
//!
//! Widths are inferred in one pass over the steps. A width that is not known passes every check, and is left to the
//! forward pass.
//!
//! The stream is the tensor that passes from each step to the next. A tag names a value, and a step's `using` lists the
//! tags that its modules get as extra inputs. A tag that only a later step sets is a forward reference, and gives the
//! value from the previous call.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{
    Graph, Module, Operation,
    flow::{Flow, GraphSize},
    module::{Role, Width},
    step::{BODY, FIRST_BRANCH, HALT, HaltCheck, MapSource, ROUTER, SharedModule, Step, StepOp},
};
use crate::{
    error::{Error, Result, bail, input_error},
    text::{plural, quote},
};

/// How deep graphs may nest, which bounds the recursion of everything that walks them.
pub const MAX_NESTING: usize = 64;
const MAX_NODES: usize = 100_000;
const MAX_PASSES: usize = 10_000;

impl GraphSize {
    const LEAF: Self = Self { nesting: 0, nodes: 1, passes: 1 };

    fn of(module: &dyn Module) -> Self {
        if let Some(graph) = Graph::of(module) {
            return graph.flow.size;
        }

        let mut size = Self::LEAF;
        for child in module.children() {
            size = size.combine(Self::of(&*child));
        }
        size
    }

    fn of_step(step: &Step) -> Self {
        // A plain step is not a node besides its module.
        let mut size = if step.op == StepOp::Through { Self::default() } else { Self::LEAF };
        for module in &step.modules {
            size = size.combine(Self::of(&**module));
        }
        if let StepOp::Loop(_, passes) = step.op {
            size.passes = size.passes.saturating_mul(passes);
        }
        size
    }

    /// The size of two parts side by side.
    fn combine(self, other: Self) -> Self {
        Self {
            nesting: self.nesting.max(other.nesting),
            nodes: self.nodes.saturating_add(other.nodes),
            passes: self.passes.max(other.passes),
        }
    }
}

/// Checks a graph, expands tag groups in `using`, and fills in its widths, size and forward references.
pub(super) fn validate(mut flow: Flow) -> Result<Flow> {
    let groups = tag_groups(&flow.steps);
    let mut validator = Validator::new(&flow);

    for step in &mut flow.steps {
        step.using = expand_groups(&step.using, &groups);
        for name in &step.using {
            let is_set_earlier = validator.tags.contains_key(name);
            if !is_set_earlier {
                flow.forward_referenced.insert(name.clone());
            }
        }

        validator.check_using(step).map_err(|error| step.using_origin.blame(error))?;
        validator.add_step(step).map_err(|error| step.origin.blame(error))?;
    }

    flow.takes_ids = validator.takes_ids;
    flow.size = GraphSize { nesting: validator.size.nesting + 1, ..validator.size };
    flow.input = validator.input;
    flow.output = Some(validator.stream);
    Ok(flow)
}

/// The tags that each group's name stands for: one for each branch of the split that has that name.
fn tag_groups(steps: &[Step]) -> HashMap<String, Vec<String>> {
    let mut groups = HashMap::new();
    for step in steps {
        if matches!(step.op, StepOp::Split(_))
            && let Some(group) = &step.inner_tag
        {
            groups.insert(group.clone(), step.inner_tags());
        }
    }
    groups
}

/// The names, with each group's tags in place of the group.
fn expand_groups(names: &[String], groups: &HashMap<String, Vec<String>>) -> Vec<String> {
    let mut expanded = Vec::new();
    for name in names {
        match groups.get(name) {
            Some(tags) => expanded.extend_from_slice(tags),
            None => expanded.push(name.clone()),
        }
    }
    expanded
}

/// What is known so far in the pass over one graph's steps.
struct Validator {
    /// The width that the graph's input must have.
    input: Option<usize>,
    takes_ids: bool,
    /// The width after the steps so far. `Same` here means the same as the graph's input.
    stream: Width,
    /// The width of each tag that has been set so far.
    tags: HashMap<String, Width>,
    /// Every tag that any step sets, which is what a forward reference may name.
    all_tags: HashSet<String>,
    size: GraphSize,
}

impl Validator {
    /// What is known before the graph's first step.
    fn new(flow: &Flow) -> Self {
        let mut tags = HashMap::new();
        for name in &flow.inputs {
            tags.insert(name.clone(), Width::Unknown);
        }
        for name in &flow.input_tags {
            tags.insert(name.clone(), Width::Same);
        }

        let all_tags = flow.steps.iter().flat_map(Step::all_tags).collect();
        Self { input: None, takes_ids: false, stream: Width::Same, tags, all_tags, size: GraphSize::LEAF }
    }

    /// Checks the next step, and takes in its size, its tags and the width of its output.
    fn add_step(&mut self, step: &Step) -> Result<()> {
        self.size = self.size.combine(GraphSize::of_step(step));
        self.check_limits()?;
        self.check_references(step)?;

        self.stream = self.infer_step(step)?;
        self.set_tags(&step.tags, self.stream);
        Ok(())
    }

    fn set_tags(&mut self, names: &[String], width: Width) {
        for name in names {
            self.tags.insert(name.clone(), width);
        }
    }

    /// Fails if the graph's size is over a limit.
    fn check_limits(&self) -> Result<()> {
        let GraphSize { nesting, nodes, passes } = self.size;
        // `nesting` does not count this graph yet, which adds one level.
        if nesting >= MAX_NESTING {
            bail!("graphs nest more than {MAX_NESTING} deep");
        }
        if nodes > MAX_NODES {
            bail!("the graph has more than {MAX_NODES} nodes");
        }
        if passes > MAX_PASSES {
            bail!("loops make {passes} passes, counting those inside others, and the most is {MAX_PASSES}");
        }
        Ok(())
    }

    /// Checks that the tags in the step's `using` exist, and that those to be added to the stream have its width.
    fn check_using(&mut self, step: &Step) -> Result<()> {
        let adds_inputs = step.consumers().iter().any(|module| module.describe().role == Role::AddsInputs);
        // A map's body gets only a part of the stream, or of a tag, so the stream's width says nothing there.
        let adds_to_stream = adds_inputs && !matches!(step.op, StepOp::Map { .. });

        for name in &step.using {
            if let Some(&width) = self.tags.get(name) {
                if adds_to_stream {
                    self.unify(self.stream, width, &format!("the step's input and {}", quote(name)))?;
                }
            } else if !self.all_tags.contains(name) {
                return Err(self.unknown_tag_error(name));
            }
        }
        Ok(())
    }

    fn unknown_tag_error(&self, name: &str) -> Error {
        let known: BTreeSet<_> = self.tags.keys().chain(&self.all_tags).collect();
        input_error!("nothing is tagged {}", quote(name))
            .with_candidates(name, known)
            .note("A nested graph sees only its own tags, and those that it declares as `input`.")
    }

    /// Checks that a map's tag is set earlier, and that a nested graph gets as many inputs as it declares.
    fn check_references(&self, step: &Step) -> Result<()> {
        if let Some(name) = &step.over
            && !self.tags.contains_key(name)
        {
            bail!("a map runs over an earlier tag, and nothing before it is tagged {}", quote(name));
        }

        for (index, module) in step.modules.iter().enumerate() {
            let Some(nested) = Graph::of(&**module) else {
                continue;
            };
            let declared = nested.flow.inputs.len();
            let given = if step.is_consumer(index) { step.using.len() } else { 0 };
            if declared != given {
                bail!("the nested graph declares {}, but `using` hands it {given}", plural(declared, "extra input"));
            }
        }
        Ok(())
    }

    /// Checks the widths in a step, and returns the width of its output.
    fn infer_step(&mut self, step: &Step) -> Result<Width> {
        let x = self.stream;
        let first_module = &*step.modules[0];
        match step.op {
            StepOp::Through => self.infer_module(first_module, x),
            StepOp::Also => {
                let y = self.infer_module(first_module, x)?;
                self.unify(x, y, "the input of `also` and the output that is added to it")
            }
            StepOp::Fork => {
                let side = self.infer_module(first_module, x)?;
                self.set_tags(&step.inner_tags(), side);
                Ok(x)
            }
            StepOp::Split(_) => {
                let y = self.infer_branches(&step.modules, x)?;
                self.set_tags(&step.inner_tags(), y);
                Ok(y)
            }
            StepOp::Loop(halt_check, passes) => self.infer_loop(step, halt_check, passes),
            StepOp::Switch | StepOp::Gate => {
                self.check_router(step)?;
                self.infer_branches(&step.modules[FIRST_BRANCH..], x)
            }
            StepOp::Map { source: MapSource::Slices(count), .. } => self.infer_slices(first_module, count),
            StepOp::Map { .. } => {
                let row = match &step.over {
                    Some(tag) => self.tags[tag],
                    None => x,
                };
                self.infer_module(first_module, row)
            }
        }
    }

    /// Checks that `module` takes the width `x`, and returns the width of its output.
    fn infer_module(&mut self, module: &dyn Module, x: Width) -> Result<Width> {
        let description = module.describe();
        // If this is `Same`, the module gets the graph's own input, so what it needs is what the graph needs.
        let given = self.resolve(x);

        if description.role == Role::TakesIds {
            match given {
                Width::Known(width) => bail!("{} takes token ids, but gets a width of {width}", description.name()),
                Width::Same => self.takes_ids = true,
                Width::Unknown => {}
            }
        }

        if let Some(takes) = description.input {
            match given {
                Width::Known(gets) if gets != takes => {
                    bail!("{} takes a width of {takes}, but gets {gets}", description.name())
                }
                Width::Same => self.input = Some(takes),
                Width::Known(_) | Width::Unknown => {}
            }
        }

        if description.output == Width::Same {
            // It keeps its input's width, which is known for certain if it states one.
            return Ok(description.input.map_or(x, Width::Known));
        }
        Ok(description.output)
    }

    /// The output width of a loop over the stream.
    fn infer_loop(&mut self, step: &Step, halt_check: HaltCheck, passes: usize) -> Result<Width> {
        let mut y = self.infer_module(&*step.modules[BODY], self.stream)?;

        // A body that may run twice, or not at all, must keep the width.
        if passes > 1 || halt_check == HaltCheck::Before {
            y = self.unify(self.stream, y, "the input and the output of a loop's body")?;
        }
        if let Some(halt) = step.modules.get(HALT) {
            self.infer_module(&**halt, y)?;
        }
        Ok(y)
    }

    /// Checks that the router of a switch or gate takes the stream, and that its output suits the branches.
    fn check_router(&mut self, step: &Step) -> Result<()> {
        let router = &*step.modules[ROUTER];
        let routes = self.infer_module(router, self.stream)?;
        let count = step.routed_branches();

        if let Operation::FixedRouter { branch } = router.describe().operation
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
            // If the router keeps its input's width, this settles the width of the graph's input.
            self.unify(Width::Known(count), routes, "the branches and the router's weights")?;
        }
        Ok(())
    }

    /// The output width that all the branches must share.
    fn infer_branches(&mut self, branches: &[SharedModule], x: Width) -> Result<Width> {
        let mut common = Width::Unknown;
        for branch in branches {
            let y = self.infer_module(&**branch, x)?;
            common = self.unify(common, y, "the branches")?;
        }
        Ok(common)
    }

    /// The output width of a map of `body` over `count` slices of the stream.
    fn infer_slices(&mut self, body: &dyn Module, count: usize) -> Result<Width> {
        let description = body.describe();
        if let Some(part) = description.input {
            let all_parts = Width::Known(part.saturating_mul(count));
            self.unify(self.stream, all_parts, "the map's input and all its slices together")?;
        }

        let stream = self.resolve(self.stream);
        if let Width::Known(width) = stream
            && width % count != 0
        {
            bail!("a width of {width} cannot be cut into {count} equal slices");
        }

        match description.output {
            Width::Known(part) => Ok(Width::Known(part.saturating_mul(count))),
            Width::Same => Ok(stream),
            Width::Unknown => Ok(Width::Unknown),
        }
    }

    /// Replaces `Same` by the graph's input width, once that is known.
    fn resolve(&self, width: Width) -> Width {
        if width == Width::Same
            && let Some(input) = self.input
        {
            return Width::Known(input);
        }
        width
    }

    /// Requires two widths to be equal, and returns the better known. `what` names them in the error.
    fn unify(&mut self, a: Width, b: Width, what: &str) -> Result<Width> {
        match (self.resolve(a), self.resolve(b)) {
            (Width::Known(a), Width::Known(b)) if a != b => bail!("{what} differ in width: {a} and {b}"),
            // One side is as wide as the graph's input, whose width is thereby known.
            (Width::Known(width), Width::Same) | (Width::Same, Width::Known(width)) => {
                self.input = Some(width);
                Ok(Width::Known(width))
            }
            (Width::Unknown, b) => Ok(b),
            (a, _) => Ok(a),
        }
    }
}
