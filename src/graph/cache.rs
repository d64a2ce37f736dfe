//! The KV cache: the attention keys and values of the tokens that have been through a model, for decoding one row.

use std::collections::HashMap;

use candle_core::Tensor;

use crate::{error::Result, random::Key};

/// A growing buffer for the keys, and one for the values, of every attention call in a graph.
#[derive(Default)]
pub struct Cache {
    /// Each is `[capacity, width]`. The map's key tells apart nodes, loop passes, and keys from values.
    buffers: HashMap<Key, Tensor>,
}

impl Cache {
    /// Writes `new: [count, width]` after the first `past` rows of the buffer at `place`, and returns `[past + count,
    /// width]`.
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
