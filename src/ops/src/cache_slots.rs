//! Says where the cached keys and values of a pass's rows are.
//!
//! A layer keeps the keys of all rows in one matrix, and the values in another. Each token has a slot, which is its row in
//! both. So rows can share the slots of a prefix, and join and leave without anything being moved.

use std::{ops::Range, sync::Arc};

use candle_core::{Device, Result, Tensor};

use crate::{Packing, indices::upload};

/// The slots of every row of one pass.
pub struct CacheSlots {
    /// Each row's slots by position, one row after another, as u32.
    pub(crate) slots: Tensor,
    /// The same list on the host.
    pub(crate) on_host: Vec<u32>,
    /// Where each row begins among those, with the end of the last.
    pub(crate) starts: Tensor,
    /// Each row's part of that list, on the host.
    pub(crate) ranges: Vec<Range<usize>>,
    /// The slot of each packed token.
    pub(crate) written: Tensor,
    /// How many of the first rows have one new token. The decoding attention takes those together.
    pub(crate) decoding: usize,
    /// Each row as a packing by itself, with its packed tokens.
    pub rows: Vec<(Arc<Packing>, Range<usize>)>,
}

impl CacheSlots {
    /// `rows` has the slots of each row of a [`Packing::continuing`], with those of its new tokens last.
    pub fn upload(packing: &Arc<Packing>, rows: &[Vec<u32>], device: &Device) -> Result<Self> {
        let mut on_host = Vec::new();
        let mut starts = vec![0];
        let mut ranges = Vec::new();
        let mut written = Vec::new();
        let mut single_rows = Vec::new();
        for (row_slots, tokens) in rows.iter().zip(packing.rows()) {
            let start = on_host.len();
            on_host.extend(row_slots);
            starts.push(on_host.len() as u32);
            ranges.push(start..on_host.len());

            let past = row_slots.len() - tokens.len();
            written.extend(&row_slots[past..]);
            let alone = if rows.len() == 1 { packing.clone() } else { Arc::new(Packing::single(past, tokens.len())) };
            single_rows.push((alone, tokens.clone()));
        }

        let decoding = packing.rows().iter().take_while(|tokens| tokens.len() == 1).count();
        let [slots, starts, written] = upload([&on_host, &starts, &written], device)?;
        Ok(Self { slots, on_host, starts, ranges, written, decoding, rows: single_rows })
    }

    /// One row's slots on the device.
    pub(crate) fn of_row(&self, row: usize) -> Result<Tensor> {
        self.slots.narrow(0, self.ranges[row].start, self.ranges[row].len())
    }
}
