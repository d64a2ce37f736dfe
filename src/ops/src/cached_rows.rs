//! The attention, the convolution and the scan of rows that go on from a cache, taken one row at a time.
//!
//! A row's state is replaced by a new tensor and never changed in place, since other rows may share it.

use candle_core::{DType, Result, Tensor};

use crate::{Backend, CacheSlots, Heads, Scan};

/// The weights of a causal convolution.
#[derive(Clone, Copy)]
pub struct Taps<'a> {
    /// `[size, channels]` in f32. The last row weighs the token itself.
    pub weights: &'a Tensor,
    pub bias: Option<&'a Tensor>,
}

/// Attention for one row of `slots`, whose keys and values are first copied out of the pools. `q` has all rows' queries.
pub fn attend_to_gathered(
    backend: &(impl Backend + ?Sized),
    q: &Tensor,
    [keys, values]: [&Tensor; 2],
    heads: Heads,
    sinks: Option<&Tensor>,
    slots: &CacheSlots,
    row: usize,
) -> Result<Tensor> {
    let (packing, tokens) = &slots.rows[row];
    let row_slots = slots.of_row(row)?;
    let k = backend.select_rows(keys, &row_slots)?;
    let v = backend.select_rows(values, &row_slots)?;
    let q = q.narrow(0, tokens.start, tokens.len())?;

    let attended = backend.attention([&q, &k, &v], heads, sinks, packing)?;
    Ok(attended.y)
}

/// The convolution of each row from `first_row` on. A row's window holds its last inputs, and is moved on.
pub fn convolve(
    backend: &(impl Backend + ?Sized),
    x: &Tensor,
    taps: Taps,
    slots: &CacheSlots,
    windows: &mut [Option<Tensor>],
    first_row: usize,
) -> Result<Vec<Tensor>> {
    let mut outputs = Vec::new();
    for ((packing, tokens), window) in slots.rows.iter().zip(windows).skip(first_row) {
        let mut inputs = x.narrow(0, tokens.start, tokens.len())?;
        if let Some(earlier) = window {
            inputs = Tensor::cat(&[&*earlier, &inputs], 0)?;
        }

        // The next window has the last inputs: one for each tap but that of the token itself.
        let count = inputs.dim(0)?;
        let kept = count.min(taps.weights.dim(0)? - 1);
        if kept > 0 {
            *window = Some(inputs.narrow(0, count - kept, kept)?.force_contiguous()?);
        }

        outputs.push(backend.convolve(&inputs, taps.weights, taps.bias, packing)?);
    }
    Ok(outputs)
}

/// The scan of each row from `first_row` on. A row's state is replaced by the one after its new tokens.
pub fn scan(
    backend: &(impl Backend + ?Sized),
    scan: &Scan,
    slots: &CacheSlots,
    states: &mut [Option<Tensor>],
    first_row: usize,
) -> Result<Vec<Tensor>> {
    let mut outputs = Vec::new();
    for ((packing, tokens), state) in slots.rows.iter().zip(states).skip(first_row) {
        let mut of_row = scan.clone();
        for input in &mut of_row.inputs {
            *input = input.narrow(0, tokens.start, tokens.len())?;
        }

        let initial_state = state_or_zeros(scan, state)?;
        let (y, final_state) = backend.scan(&of_row, packing, Some(&initial_state))?;
        *state = final_state;
        outputs.push(y);
    }
    Ok(outputs)
}

/// A row's state, or zeros if it has seen no token and so has none yet.
pub fn state_or_zeros(scan: &Scan, state: &Option<Tensor>) -> Result<Tensor> {
    match state {
        Some(state) => Ok(state.clone()),
        None => Tensor::zeros(scan.heads.state_shape(), DType::F32, scan.inputs[0].device()),
    }
}
