//! The forward pass of a graph: what each kind of step computes.
//!
//! Every module is run through [`Context::enter`] with its index and loop pass. Dropout masks, the KV cache and timings
//! are keyed on those.
//!
//! The stream is the tensor that flows from step to step, and a tag is a name for a value, which `using` hands to a
//! later module. A forward reference uses a tag that is set only later, and so reads the previous call's value. Each
//! kind of step is named after its method in `builder.rs`.

use std::collections::HashMap;

use candle_core::{D, DType, Tensor};

use super::{
    Context, Merge,
    flow::Flow,
    step::{BODY, FIRST_BRANCH, HALT, HaltCheck, MapSource, ROUTER, Step, StepOp},
};
use crate::error::{Result, bail};

impl Flow {
    /// Runs `steps`, which are all or the first of this graph's, on `x` and the declared extra `inputs`.
    pub fn run(&self, x: &Tensor, inputs: &[Tensor], steps: &[Step], cx: &mut Context) -> Result<Tensor> {
        let mut call = Call { flow: self, tags: HashMap::new() };
        for (name, value) in self.inputs.iter().zip(inputs) {
            call.tag(name, None, value, cx);
        }
        for name in &self.input_tags {
            call.tag(name, None, x, cx);
        }

        // Each step is told which norm takes its result, so that a residual add can compute that too.
        let norm_after_graph = cx.take_next_norm();
        let mut stream = x.clone();
        for (index, step) in steps.iter().enumerate() {
            cx.pause()?;

            let next_norm = match steps.get(index + 1) {
                Some(next_step) => &next_step.leading_norm,
                None => &norm_after_graph,
            };
            // A plain step and its module are one node. Any other step hands the named inputs to its children.
            let named_inputs = if step.op == StepOp::Through { call.named_inputs(step, &stream)? } else { Vec::new() };

            let pass = 0;
            stream = cx.enter(index, pass, named_inputs, |cx| {
                cx.expect_norm(next_norm.as_ref());
                let y = call.run_step(step, &stream, cx)?;
                for name in &step.tags {
                    call.tag(name, None, &y, cx);
                }
                Ok(y)
            })?;
        }

        self.keep_forward_references(call.tags);
        Ok(stream)
    }

    /// Keeps those of a call's tagged values that the next call's forward references will read.
    fn keep_forward_references(&self, tags: HashMap<String, Tensor>) {
        if self.forward_referenced.is_empty() {
            return;
        }

        let mut state = self.state();
        for (name, value) in tags {
            if self.forward_referenced.contains(&name) {
                state.insert(name, value);
            }
        }
    }
}

/// One call of a graph, with the values tagged so far.
struct Call<'a> {
    flow: &'a Flow,
    tags: HashMap<String, Tensor>,
}

impl Call<'_> {
    /// Stores a tagged value for later steps, and records it in the context. For the result of a split's branch,
    /// `group` is the name of all the branches together.
    fn tag(&mut self, name: &str, group: Option<&str>, value: &Tensor, cx: &mut Context) {
        cx.observe(name, group, value);
        self.tags.insert(name.into(), value.clone());
    }

    /// The named inputs that `using` passes to a module whose input is `x`.
    fn named_inputs(&self, step: &Step, x: &Tensor) -> Result<Vec<(String, Tensor)>> {
        let mut inputs = Vec::with_capacity(step.using.len());
        for name in &step.using {
            let value = self.tagged_value(name, x)?;
            inputs.push((name.clone(), value));
        }
        Ok(inputs)
    }

    /// The value of a tag. A forward reference reads the previous call's value, or zeros shaped like `x`.
    fn tagged_value(&self, name: &str, x: &Tensor) -> Result<Tensor> {
        if let Some(value) = self.tags.get(name) {
            return Ok(value.clone());
        }
        if let Some(previous) = self.flow.state().get(name) {
            return Ok(previous.clone());
        }
        Ok(x.zeros_like()?)
    }

    /// Runs the step's `index`-th module, in a step that runs it only once.
    fn run_module(&self, step: &Step, index: usize, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let pass = 0;
        self.run_pass(step, index, pass, x, cx)
    }

    /// Runs the step's `index`-th module for one pass of a loop, or for one part of a map.
    fn run_pass(&self, step: &Step, index: usize, pass: usize, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let named_inputs = if step.is_consumer(index) { self.named_inputs(step, x)? } else { Vec::new() };
        cx.enter(index, pass, named_inputs, |cx| step.modules[index].forward(x, cx))
    }

    fn run_step(&mut self, step: &Step, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        match step.op {
            StepOp::Through => step.modules[BODY].forward(x, cx),
            StepOp::Also => self.run_also(step, x, cx),
            StepOp::Fork => self.run_fork(step, x, cx),
            StepOp::Split(merge) => self.run_split(step, merge, x, cx),
            StepOp::Loop(halt_check, passes) => self.run_loop(step, halt_check, passes, x, cx),
            StepOp::Switch => self.run_switch(step, x, cx),
            StepOp::Gate => self.run_gate(step, x, cx),
            StepOp::Map { source, batched } => {
                // A map over a tag takes that value in place of the stream.
                let tagged = step.over.as_ref().and_then(|tag| self.tags.get(tag));
                let x = tagged.unwrap_or(x);
                if batched { self.run_batched_map(step, source, x, cx) } else { self.run_map(step, source, x, cx) }
            }
        }
    }

    /// x + body(x), computed together with the norm that follows if there is one.
    fn run_also(&self, step: &Step, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let y = self.run_module(step, BODY, x, cx)?;
        match cx.take_next_norm() {
            Some(norm) => cx.tape.add_before_norm(x, &y, &norm.weights()?),
            None => cx.tape.add(x, &y),
        }
    }

    /// Runs the body only for its tag, and leaves the stream as it is.
    fn run_fork(&mut self, step: &Step, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let side = self.run_module(step, BODY, x, cx)?;
        if let Some(name) = &step.inner_tag {
            self.tag(name, None, &side, cx);
        }
        Ok(x.clone())
    }

    /// The sum or the mean of all the branches' results.
    fn run_split(&mut self, step: &Step, merge: Option<Merge>, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let mut branches = Vec::with_capacity(step.modules.len());
        for index in 0..step.modules.len() {
            branches.push(self.run_module(step, index, x, cx)?);
        }
        for (name, value) in step.inner_tags().iter().zip(&branches) {
            self.tag(name, step.inner_tag.as_deref(), value, cx);
        }

        let total = sum(&branches, cx)?;
        if merge == Some(Merge::Mean) {
            return Ok((total / branches.len() as f64)?);
        }
        Ok(total)
    }

    /// Runs the body on its own result up to `passes` times, or until the halt condition is positive.
    fn run_loop(
        &self,
        step: &Step,
        halt_check: HaltCheck,
        passes: usize,
        x: &Tensor,
        cx: &mut Context,
    ) -> Result<Tensor> {
        let mut stream = x.clone();
        for pass in 0..passes {
            let checks_halt = match halt_check {
                HaltCheck::Never => false,
                HaltCheck::Before => true,
                // Checking after each pass is the same as checking before every pass but the first.
                HaltCheck::After => pass > 0,
            };
            if checks_halt {
                let condition = self.run_pass(step, HALT, pass, &stream, cx)?;
                if read_scalar(&condition, "a loop's condition")? > 0.0 {
                    break;
                }
            }

            cx.pause()?;
            stream = self.run_pass(step, BODY, pass, &stream, cx)?;
        }
        Ok(stream)
    }

    /// Runs only the branch whose index the router gives.
    fn run_switch(&self, step: &Step, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let routed = self.run_module(step, ROUTER, x, cx)?;
        let choice = read_scalar(&routed, "a switch's router")?;

        let count = step.routed_branches();
        let is_a_branch = choice.fract() == 0.0 && (0.0..count as f32).contains(&choice);
        if !is_a_branch {
            bail!("a switch's router chose branch {choice}, and the branches are 0 to {}", count - 1);
        }

        self.run_module(step, FIRST_BRANCH + choice as usize, x, cx)
    }

    /// The sum of all the branches' results, each times its weight from the router.
    fn run_gate(&self, step: &Step, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let weights = self.run_module(step, ROUTER, x, cx)?;
        let count = step.routed_branches();
        if weights.dims().last() != Some(&count) {
            bail!("a gate has {count} branches, and its router gave weights of shape {:?}", weights.dims());
        }
        // A gate's weights are recorded under the empty tag.
        cx.observe("", None, &weights);

        let mut terms = Vec::with_capacity(count);
        for branch in 0..count {
            let y = self.run_module(step, FIRST_BRANCH + branch, x, cx)?;
            let weight = weights.narrow(D::Minus1, branch, 1)?.to_dtype(y.dtype())?;
            terms.push(y.broadcast_mul(&weight)?);
        }
        sum(&terms, cx)
    }

    /// Runs the body once for each part of `x`, and joins the results.
    fn run_map(&self, step: &Step, source: MapSource, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let parts = match source {
            MapSource::Slices(count) => Parts::of_last_dimension(x, count)?,
            MapSource::Rows | MapSource::Tag => Parts::of_rows(x)?,
        };

        let mut results = Vec::with_capacity(parts.count);
        for index in 0..parts.count {
            let part = x.narrow(parts.axis, index * parts.size, parts.size)?.contiguous()?;
            results.push(self.run_pass(step, BODY, index, &part, cx)?);
        }
        Ok(Tensor::cat(&results, parts.axis)?.contiguous()?)
    }

    /// Runs the body once, on all the parts of `x` as rows.
    fn run_batched_map(&self, step: &Step, source: MapSource, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        // Any other source's parts are the rows of `x` already.
        let MapSource::Slices(count) = source else {
            return self.run_module(step, BODY, x, cx);
        };

        let parts = Parts::of_last_dimension(x, count)?;
        let rows = x.reshape(((), parts.size))?;
        let y = self.run_module(step, BODY, &rows, cx)?;

        let mut shape = x.dims().to_vec();
        shape[parts.axis] = y.dim(D::Minus1)? * count;
        Ok(y.reshape(shape)?)
    }
}

/// How a map cuts a tensor into equal parts.
struct Parts {
    axis: usize,
    count: usize,
    /// The length of each part along the axis.
    size: usize,
}

impl Parts {
    fn along(x: &Tensor, axis: usize, count: usize) -> Result<Self> {
        let length = x.dim(axis)?;
        if length == 0 || length % count != 0 {
            bail!("a map cannot cut a dimension of {length} into {count} equal parts");
        }
        Ok(Self { axis, count, size: length / count })
    }

    fn of_rows(x: &Tensor) -> Result<Self> {
        Self::along(x, 0, x.dim(0)?)
    }

    fn of_last_dimension(x: &Tensor, count: usize) -> Result<Self> {
        Self::along(x, x.rank().saturating_sub(1), count)
    }
}

fn sum(terms: &[Tensor], cx: &mut Context) -> Result<Tensor> {
    let mut total = terms[0].clone();
    for term in &terms[1..] {
        total = cx.tape.add(&total, term)?;
    }
    Ok(total)
}

/// Reads a tensor of one element. `producer` names the module that returned it, for the error.
fn read_scalar(value: &Tensor, producer: &str) -> Result<f32> {
    let numbers: Vec<f32> = value.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?;
    if numbers.len() != 1 {
        bail!("{producer} must give one number, and gave the shape {:?}", value.dims());
    }
    Ok(numbers[0])
}
