//! The forward pass of a graph: what each kind of step computes.
//!
//! Every module is run through [`Context::enter`] with its index and loop pass. Dropout masks, the KV cache and timings
//! are keyed on those.

use std::collections::HashMap;

use candle_core::{D, DType, Tensor};

use super::{
    Context, Merge,
    flow::Flow,
    step::{HaltCheck, MapSource, Step, StepOp},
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
        let norm_after = cx.take_next_norm();
        let mut stream = x.clone();
        for (index, step) in steps.iter().enumerate() {
            cx.pause()?;
            let next_norm = steps.get(index + 1).map_or(&norm_after, |next| &next.leading_norm);
            let named_inputs = if step.op == StepOp::Through { call.named_inputs(step, &stream)? } else { Vec::new() };
            stream = cx.enter(index, 0, named_inputs, |cx| {
                cx.expect_norm(next_norm.as_ref());
                let y = call.step(step, &stream, cx)?;
                for name in &step.tags {
                    call.tag(name, None, &y, cx);
                }
                Ok(y)
            })?;
        }
        if !self.forward_referenced.is_empty() {
            self.state().extend(call.tags.into_iter().filter(|(name, _)| self.forward_referenced.contains(name)));
        }
        Ok(stream)
    }
}

/// One call of a graph, with the values tagged so far.
struct Call<'a> {
    flow: &'a Flow,
    tags: HashMap<String, Tensor>,
}

impl Call<'_> {
    /// Stores a tagged value for later steps, and records it in the context.
    fn tag(&mut self, name: &str, group: Option<&str>, value: &Tensor, cx: &mut Context) {
        cx.observe(name, group, value);
        self.tags.insert(name.into(), value.clone());
    }

    /// The named inputs that `using` passes to a module whose input is `x`. A forward reference reads the previous
    /// call's value, or zeros shaped like `x`.
    fn named_inputs(&self, step: &Step, x: &Tensor) -> Result<Vec<(String, Tensor)>> {
        let value = |name: &String| {
            let known = self.tags.get(name).cloned().or_else(|| self.flow.state().get(name).cloned());
            Ok((name.clone(), known.map_or_else(|| x.zeros_like(), Ok)?))
        };
        step.using.iter().map(value).collect()
    }

    /// Runs the step's `index`-th module.
    fn module(&self, step: &Step, index: usize, pass: usize, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let named_inputs = if index < step.consumers().len() { self.named_inputs(step, x)? } else { Vec::new() };
        cx.enter(index, pass, named_inputs, |cx| step.modules[index].forward(x, cx))
    }

    fn step(&mut self, step: &Step, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        match step.op {
            StepOp::Through => step.modules[0].forward(x, cx),
            StepOp::Also => {
                let y = self.module(step, 0, 0, x, cx)?;
                match cx.take_next_norm() {
                    Some(norm) => cx.tape.add_before_norm(x, &y, &norm.weights()?),
                    None => cx.tape.add(x, &y),
                }
            }
            StepOp::Fork => {
                let side = self.module(step, 0, 0, x, cx)?;
                if let Some(name) = &step.inner_tag {
                    self.tag(name, None, &side, cx);
                }
                Ok(x.clone())
            }
            StepOp::Split(merge) => self.split(step, merge, x, cx),
            StepOp::Loop(halting, passes) => self.run_loop(step, halting, passes, x, cx),
            StepOp::Switch => {
                let choice = read_scalar(&self.module(step, 0, 0, x, cx)?, "a switch's router")?;
                let count = step.modules.len() - 1;
                if choice.fract() != 0.0 || !(0.0..count as f32).contains(&choice) {
                    bail!("a switch's router chose branch {choice}, and the branches are 0 to {}", count - 1);
                }
                self.module(step, 1 + choice as usize, 0, x, cx)
            }
            StepOp::Gate => self.gate(step, x, cx),
            StepOp::Map { source, batched } => {
                let x = step.over.as_ref().and_then(|tag| self.tags.get(tag)).unwrap_or(x);
                self.map(step, source, batched, x, cx)
            }
        }
    }

    fn split(&mut self, step: &Step, merge: Option<Merge>, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let branches = (0..step.modules.len()).map(|index| self.module(step, index, 0, x, cx));
        let branches = branches.collect::<Result<Vec<_>>>()?;
        for (name, value) in step.inner_tags().iter().zip(&branches) {
            self.tag(name, step.inner_tag.as_deref(), value, cx);
        }
        let sum = sum(&branches, cx)?;
        Ok(if merge == Some(Merge::Mean) { (sum / branches.len() as f64)? } else { sum })
    }

    fn run_loop(&self, step: &Step, halting: HaltCheck, passes: usize, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let mut stream = x.clone();
        for pass in 0..passes {
            // Checking after each pass is the same as checking before every pass but the first.
            let checks_halt = halting == HaltCheck::Before || halting == HaltCheck::After && pass > 0;
            if checks_halt && read_scalar(&self.module(step, 1, pass, &stream, cx)?, "a loop's condition")? > 0.0 {
                break;
            }
            cx.pause()?;
            stream = self.module(step, 0, pass, &stream, cx)?;
        }
        Ok(stream)
    }

    fn gate(&self, step: &Step, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let weights = self.module(step, 0, 0, x, cx)?;
        let count = step.modules.len() - 1;
        if weights.dims().last() != Some(&count) {
            bail!("a gate has {count} branches, and its router gave weights of shape {:?}", weights.dims());
        }
        cx.observe("", None, &weights);
        let term = |index: usize| {
            let y = self.module(step, 1 + index, 0, x, cx)?;
            Ok(y.broadcast_mul(&weights.narrow(D::Minus1, index, 1)?.to_dtype(y.dtype())?)?)
        };
        let terms = (0..count).map(term).collect::<Result<Vec<_>>>()?;
        sum(&terms, cx)
    }

    fn map(&self, step: &Step, source: MapSource, batched: bool, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let (axis, count) = match source {
            MapSource::Slices(count) => (x.rank().saturating_sub(1), count),
            _ if batched => return self.module(step, 0, 0, x, cx),
            _ => (0, x.dim(0)?),
        };
        let size = x.dim(axis)?;
        if size == 0 || size % count != 0 {
            bail!("a map cannot cut a dimension of {size} into {count} equal parts");
        }
        if batched {
            let y = self.module(step, 0, 0, &x.reshape(((), size / count))?, cx)?;
            return Ok(y.reshape([&x.dims()[..axis], &[y.dim(D::Minus1)? * count]].concat())?);
        }
        let part = |index: usize| {
            self.module(step, 0, index, &x.narrow(axis, index * size / count, size / count)?.contiguous()?, cx)
        };
        Ok(Tensor::cat(&(0..count).map(part).collect::<Result<Vec<_>>>()?, axis)?.contiguous()?)
    }
}

fn sum(terms: &[Tensor], cx: &mut Context) -> Result<Tensor> {
    terms[1..].iter().try_fold(terms[0].clone(), |sum, term| cx.tape.add(&sum, term))
}

/// Reads a tensor of one element. `producer` names the module that returned it, for the error.
fn read_scalar(value: &Tensor, producer: &str) -> Result<f32> {
    match value.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?[..] {
        [scalar] => Ok(scalar),
        _ => bail!("{producer} must give one number, and gave the shape {:?}", value.dims()),
    }
}
