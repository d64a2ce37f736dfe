//! Describes where each row of a batch lies in one `[tokens, hidden]` matrix with no padding.
//!
//! Rows often begin alike, with a system prompt for example. That common prefix is stored and computed once.

use std::{ops::Range, sync::OnceLock};

use candle_core::Tensor;

use crate::{padded_grid::PaddedGrid, random::Key};

/// The layout of a packed batch: a prefix that every row begins with, stored once, and then each row's own tokens.
pub struct Packing {
    prefix: usize,
    rows: Vec<Range<usize>>,
    /// Each row's whole length, with any cached tokens and any at its end that are no inputs.
    lengths: Vec<usize>,
    /// For each row, how many earlier tokens are cached.
    pasts: Vec<usize>,
    keys: Vec<Key>,
    /// The composed attention's index tensors, made by the first layer and used by all.
    pub(crate) grid: OnceLock<PaddedGrid>,
    pub(crate) on_device: OnceLock<TokenIndices>,
}

/// What the kernels need of a packing, as u32 tensors with an entry for each token.
pub(crate) struct TokenIndices {
    pub positions: Tensor,
    /// The end of the packed tokens that can see it.
    pub row_ends: Tensor,
    /// Its dropout key, as two words with the low one first.
    pub keys: Tensor,
    /// 0, the end of the prefix, and then the end of each row. This one has no entry for each token.
    pub bounds: Tensor,
}

impl Packing {
    /// Packs rows of token ids, and returns the layout with the packed ids.
    pub fn of(rows: &[&[u32]]) -> (Self, Vec<u32>) {
        Self::of_starts(rows, rows.iter().map(|row| row.len()).collect(), true)
    }

    /// Packs the first tokens of rows whose whole `lengths` are given. Without `may_share`, there is no prefix.
    pub fn of_starts(rows: &[&[u32]], lengths: Vec<usize>, may_share: bool) -> (Self, Vec<u32>) {
        let prefix = match rows {
            [first, rest @ ..] if may_share && !rest.is_empty() => {
                let shared = |row: &&[u32]| first.iter().zip(*row).take_while(|(a, b)| a == b).count();
                rest.iter().map(shared).min().unwrap_or(0)
            }
            _ => 0,
        };
        let running_hashes = |from: Key, ids: &[u32]| -> Vec<Key> {
            let next = |key: &mut Key, &id: &u32| {
                *key = key.with(id.into());
                Some(*key)
            };
            ids.iter().scan(from, next).collect()
        };
        let mut ids = rows.first().map_or(Vec::new(), |row| row[..prefix].to_vec());
        let mut keys = running_hashes(Key::default(), &ids);
        let after_prefix = keys.last().copied().unwrap_or_default();
        let row_ranges = rows.iter().map(|row| {
            let start = ids.len();
            ids.extend(&row[prefix..]);
            keys.extend(running_hashes(after_prefix, &row[prefix..]));
            start..ids.len()
        });
        let (rows, pasts) = (row_ranges.collect(), vec![0; lengths.len()]);
        (Self { prefix, rows, lengths, pasts, keys, grid: OnceLock::new(), on_device: OnceLock::new() }, ids)
    }

    /// One row of `tokens`, after `past` tokens whose keys and values are cached.
    pub fn single(past: usize, tokens: usize) -> Self {
        Self::continuing(&[(past..past + tokens, past + tokens)])
    }

    /// Rows that go on after cached tokens, each given by its new positions and its whole length. An operation that looks
    /// at earlier tokens must take several such rows through a [`CacheSlots`](crate::CacheSlots).
    pub fn continuing(rows: &[(Range<usize>, usize)]) -> Self {
        let mut keys = Vec::new();
        let packed = rows.iter().map(|(positions, _)| {
            keys.extend(positions.clone().map(|position| Key::default().with(position as u64)));
            keys.len() - positions.len()..keys.len()
        });
        let packed = packed.collect();
        let (pasts, lengths) = rows.iter().map(|(positions, length)| (positions.start, length)).unzip();
        Self { prefix: 0, rows: packed, lengths, pasts, keys, grid: OnceLock::new(), on_device: OnceLock::new() }
    }

    /// The number of packed tokens.
    pub fn tokens(&self) -> usize {
        self.keys.len()
    }

    /// The length of the prefix that all rows share.
    pub fn prefix(&self) -> usize {
        self.prefix
    }

    /// The number of cached tokens before its only row. It is 0 except when decoding.
    pub fn past(&self) -> usize {
        self.pasts.first().copied().unwrap_or(0)
    }

    /// The packed indices of each row's tokens after the prefix.
    pub fn rows(&self) -> &[Range<usize>] {
        &self.rows
    }

    /// Each row's whole length, with any cached tokens and any at its end that are no inputs.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// For each token, the end of the packed tokens that can see it.
    pub(crate) fn row_ends(&self) -> impl Iterator<Item = usize> {
        let own_ends = self.rows.iter().flat_map(|row| row.clone().map(|_| row.end));
        std::iter::repeat_n(self.tokens(), self.prefix).chain(own_ends)
    }

    /// The token that lies `distance` before `token`, which has this `position`. It counts from the first of `earlier`
    /// cached tokens that are put before the packed ones.
    pub(crate) fn predecessor(&self, token: usize, position: usize, distance: usize, earlier: usize) -> Option<usize> {
        let own = position - self.past();
        (earlier + if own >= self.prefix + distance { token } else { own }).checked_sub(distance)
    }

    /// The packed index of the token at `position` of `row`.
    pub fn index(&self, row: usize, position: usize) -> usize {
        if position < self.prefix { position } else { self.rows[row].start + position - self.prefix }
    }

    /// Each packed token's position in its row.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        let starts = self.pasts.iter().map(|past| past + self.prefix);
        (0..self.prefix).chain(self.rows.iter().zip(starts).flat_map(|(row, start)| start..start + row.len()))
    }

    /// For each token, a hash of its row up to it. Dropout is keyed on this, so a row gets the same masks however
    /// it is batched and whichever rows it shares a prefix with.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_common_prefix_is_stored_once() {
        let (packing, ids) = Packing::of(&[&[7, 8, 1, 2], &[7, 8, 3], &[7, 8]]);
        assert_eq!(ids, [7, 8, 1, 2, 3]);
        assert_eq!(packing.positions().collect::<Vec<_>>(), [0, 1, 2, 3, 2]);
        assert_eq!((packing.index(1, 1), packing.index(1, 2)), (1, 4));
    }

    #[test]
    fn a_tokens_key_does_not_depend_on_its_neighbours() {
        let (batched, _) = Packing::of(&[&[7, 8, 1, 2], &[7, 8, 3]]);
        let (alone, _) = Packing::of(&[&[7, 8, 3]]);
        assert_eq!([0, 1, 2].map(|at| batched.keys()[batched.index(1, at)]), alone.keys());
    }
}
