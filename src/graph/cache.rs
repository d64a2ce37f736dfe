//! The keys and values of the tokens that have been through a model, for decoding one row.

use std::collections::HashMap;

use candle_core::Tensor;

use crate::{error::Result, random::Key};

#[derive(Default)]
pub struct Cache {
    /// `[capacity, width]`, by place in the graph and loop pass.
    buffers: HashMap<Key, Tensor>,
}

impl Cache {
    /// Writes `new` after the first `past` rows at `place`, and gives all the rows up to its end.
    pub fn extend(&mut self, place: Key, past: usize, new: &Tensor) -> Result<Tensor> {
        let (count, width) = new.dims2()?;
        let buffer = match self.buffers.remove(&place) {
            Some(buffer) if buffer.dim(0)? >= past + count => buffer,
            small => {
                let grown = Tensor::zeros(((past + count + 64).next_power_of_two(), width), new.dtype(), new.device())?;
                if let Some(small) = small {
                    grown.slice_set(&small, 0, 0)?;
                }
                grown
            }
        };
        buffer.slice_set(&new.detach().contiguous()?, 0, past)?;
        Ok(self.buffers.entry(place).or_insert(buffer).narrow(0, 0, past + count)?)
    }
}
