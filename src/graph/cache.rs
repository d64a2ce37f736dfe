//! What a model remembers of one row's tokens, so that decoding computes only the new ones.
//!
//! Keys and values go back to an earlier length by being written over. A convolution's window and a recurrent state
//! cannot, so a model that has those goes back only to a length that was marked.

use std::collections::HashMap;

use candle_core::Tensor;

use crate::{error::Result, random::Key};

/// What one call of one module remembers.
#[derive(Clone)]
enum LayerState {
    /// Each is `[capacity, width]`, and grows as needed.
    KeysAndValues([Tensor; 2]),
    /// The last inputs of a convolution, `[at most its size − 1, channels]`.
    Window(Tensor),
    /// A scan's state in f32.
    Recurrent(Tensor),
}

/// The states of one row. Their keys tell apart nodes and loop passes.
#[derive(Default)]
pub struct Cache {
    layers: HashMap<Key, LayerState>,
    /// The states at each marked length, the shortest first. They share their tensors.
    marks: Vec<(usize, HashMap<Key, LayerState>)>,
}

impl Cache {
    /// Writes the `new` keys and values, `[count, width]`, after the first `past`, and returns `[past + count, width]`.
    pub fn extend(&mut self, place: Key, past: usize, new: [Tensor; 2]) -> Result<[Tensor; 2]> {
        let count = new[0].dim(0)?;
        let old = if let Some(LayerState::KeysAndValues(old)) = self.layers.get(&place) { Some(old) } else { None };
        let extended = |index: usize| -> Result<Tensor> {
            let (old, new) = (old.map(|old| &old[index]), &new[index]);
            let buffer = match old {
                Some(buffer) if buffer.dim(0)? >= past + count => buffer.clone(),
                _ => {
                    let shape = ((past + count + 64).next_power_of_two(), new.dim(1)?);
                    let grown = Tensor::zeros(shape, new.dtype(), new.device())?;
                    old.map_or(Ok(()), |old| grown.slice_set(old, 0, 0))?;
                    grown
                }
            };
            buffer.slice_set(&new.detach().contiguous()?, 0, past)?;
            Ok(buffer)
        };
        let buffers = [extended(0)?, extended(1)?];
        let filled = [buffers[0].narrow(0, 0, past + count)?, buffers[1].narrow(0, 0, past + count)?];
        self.layers.insert(place, LayerState::KeysAndValues(buffers));
        Ok(filled)
    }

    /// Returns `new: [count, channels]` with the window's rows before it, and keeps the last `size` as the next window.
    pub fn slide_window(&mut self, place: Key, new: &Tensor, size: usize) -> Result<Tensor> {
        let all = match self.layers.get(&place) {
            Some(LayerState::Window(earlier)) => Tensor::cat(&[earlier, &new.detach()], 0)?,
            _ => new.detach(),
        };
        let (rows, size) = (all.dim(0)?, size.min(all.dim(0)?));
        if size > 0 {
            self.layers.insert(place, LayerState::Window(all.narrow(0, rows - size, size)?.force_contiguous()?));
        }
        Ok(all)
    }

    pub fn recurrent_state(&self, place: Key) -> Option<Tensor> {
        if let Some(LayerState::Recurrent(state)) = self.layers.get(&place) { Some(state.clone()) } else { None }
    }

    pub fn set_recurrent_state(&mut self, place: Key, state: Tensor) {
        self.layers.insert(place, LayerState::Recurrent(state));
    }

    /// Notes that the states are those after `length` tokens.
    pub fn mark(&mut self, length: usize) {
        self.marks.push((length, self.layers.clone()));
    }

    /// Goes back to the longest marked length that is at most `length`, or else to 0, and returns it.
    pub fn rewind(&mut self, length: usize) -> usize {
        let kept = std::mem::take(&mut self.marks).into_iter().rfind(|(marked, _)| *marked <= length);
        let (length, layers) = kept.clone().unwrap_or_default();
        (self.layers, self.marks) = (layers, kept.into_iter().collect());
        length
    }
}
