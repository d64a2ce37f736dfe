//! What each step computes.

use std::collections::HashMap;

use candle_core::{D, DType, Tensor};

use super::{
    Context, Merge,
    flow::Flow,
    step::{Halting, Op, Source, Step},
};
use crate::error::{Result, bail};

impl Flow {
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
            let handed = if step.op == Op::Through { call.handed(step, &stream)? } else { Vec::new() };
            stream = cx.enter(index, 0, handed, |cx| {
                cx.expect_norm(next_norm.as_ref());
                let y = call.step(step, &stream, cx)?;
                for name in &step.tags {
                    call.tag(name, None, &y, cx);
                }
                Ok(y)
            })?;
        }
        if !self.remembered.is_empty() {
            self.state().extend(call.tags.into_iter().filter(|(name, _)| self.remembered.contains(name)));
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
    fn tag(&mut self, name: &str, group: Option<&str>, value: &Tensor, cx: &mut Context) {
        cx.observe(name, group, value);
        self.tags.insert(name.into(), value.clone());
    }

    /// What `using` hands to a module whose input is `x`.
    fn handed(&self, step: &Step, x: &Tensor) -> Result<Vec<(String, Tensor)>> {
        let value = |name: &String| {
            let known = self.tags.get(name).cloned().or_else(|| self.flow.state().get(name).cloned());
            Ok((name.clone(), known.map_or_else(|| x.zeros_like(), Ok)?))
        };
        step.using.iter().map(value).collect()
    }

    /// Runs the step's `index`-th module.
    fn module(&self, step: &Step, index: usize, pass: usize, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let handed = if index < step.consumers().len() { self.handed(step, x)? } else { Vec::new() };
        cx.enter(index, pass, handed, |cx| step.modules[index].forward(x, cx))
    }

    fn step(&mut self, step: &Step, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        match step.op {
            Op::Through => step.modules[0].forward(x, cx),
            Op::Also => {
                let y = self.module(step, 0, 0, x, cx)?;
                match cx.take_next_norm() {
                    Some(norm) => cx.tape.add_before_norm(x, &y, &norm.weights()?),
                    None => cx.tape.add(x, &y),
                }
            }
            Op::Fork => {
                let side = self.module(step, 0, 0, x, cx)?;
                if let Some(name) = &step.inner_tag {
                    self.tag(name, None, &side, cx);
                }
                Ok(x.clone())
            }
            Op::Split(merge) => self.split(step, merge, x, cx),
            Op::Loop(halting, passes) => self.repeat(step, halting, passes, x, cx),
            Op::Switch => {
                let choice = number(&self.module(step, 0, 0, x, cx)?, "a switch's router")?;
                let count = step.modules.len() - 1;
                if choice.fract() != 0.0 || !(0.0..count as f32).contains(&choice) {
                    bail!("a switch's router chose branch {choice}, and the branches are 0 to {}", count - 1);
                }
                self.module(step, 1 + choice as usize, 0, x, cx)
            }
            Op::Gate => self.gate(step, x, cx),
            Op::Map { source, batched } => {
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

    fn repeat(&self, step: &Step, halting: Halting, passes: usize, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let mut stream = x.clone();
        for pass in 0..passes {
            // Asking after each pass is asking before each but the first.
            let asks = halting == Halting::Before || halting == Halting::After && pass > 0;
            if asks && number(&self.module(step, 1, pass, &stream, cx)?, "a loop's condition")? > 0.0 {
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

    fn map(&self, step: &Step, source: Source, batched: bool, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let (axis, count) = match source {
            Source::Slices(count) => (x.rank().saturating_sub(1), count),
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

fn number(value: &Tensor, giver: &str) -> Result<f32> {
    match value.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?[..] {
        [number] => Ok(number),
        _ => bail!("{giver} must give one number, and gave the shape {:?}", value.dims()),
    }
}
