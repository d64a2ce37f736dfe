//! Describes where each row of a batch lies in one `[tokens, hidden]` matrix with no padding.
//!
//! Rows often begin alike, and what they share is stored and computed once. A batch is a tree of up to three levels: the
//! prefix of all rows, such as a system prompt; then for each group of rows a stem, such as the prompt of a preference
//! pair; and then each row's own tokens. Its segments are stored depth first, so a token is seen by exactly the tokens from
//! itself to the end of its subtree.

use std::{ops::Range, sync::OnceLock};

use candle_core::Tensor;

use crate::{padded_grid::PaddedGrid, random::Key};

/// A run of packed tokens that goes on from the end of its parent: the prefix, a stem, or a row's own tokens.
#[derive(Clone)]
pub(crate) struct Segment {
    pub tokens: Range<usize>,
    /// The index of the segment before it. Only the prefix, which is segment 0 and may be empty, has none.
    pub parent: Option<usize>,
    /// How many packed tokens its ancestors have.
    pub depth: usize,
    /// The end of the packed tokens that can see it.
    pub subtree_end: usize,
}

/// The layout of a packed batch.
pub struct Packing {
    segments: Vec<Segment>,
    rows: Vec<Range<usize>>,
    /// For each row, its stem's tokens. They are none if it shares only the prefix.
    stems: Vec<Range<usize>>,
    /// As [`Self::lengths`] gives them.
    lengths: Vec<usize>,
    /// For each row, how many earlier tokens are cached.
    pasts: Vec<usize>,
    keys: Vec<Key>,
    /// The composed attention's index tensors, made by the first layer and used by all.
    pub(crate) grid: OnceLock<PaddedGrid>,
    pub(crate) on_device: OnceLock<TokenIndices>,
}

/// What the kernels need of a packing, as u32 tensors. All but `bounds` and `parents` have an entry for each token.
pub(crate) struct TokenIndices {
    pub positions: Tensor,
    /// The end of the packed tokens that can see it.
    pub row_ends: Tensor,
    /// Its dropout key, as two words with the low one first.
    pub keys: Tensor,
    /// 0, and then the end of each segment.
    pub bounds: Tensor,
    /// For each segment, the index of its parent, or `u32::MAX` for the prefix.
    pub parents: Tensor,
    /// The start and the end of the tokens between its stem and its segment, which it does not see. If no row has a stem,
    /// this is empty.
    pub gaps: Tensor,
}

/// How many tokens all of these rows begin with, if there are several.
fn shared_length(rows: &[&[u32]]) -> usize {
    let shared = |row: &&[u32]| rows[0].iter().zip(*row).take_while(|(a, b)| a == b).count();
    rows.iter().skip(1).map(shared).min().unwrap_or(0)
}

impl Packing {
    /// Packs rows of token ids, and returns the layout with the packed ids.
    pub fn of(rows: &[&[u32]]) -> (Self, Vec<u32>) {
        Self::of_groups(rows, &vec![1; rows.len()], rows.iter().map(|row| row.len()).collect(), true)
    }

    /// Packs the first tokens of rows whose whole `lengths` are given. `groups` has the numbers of neighbouring rows that
    /// may share a stem. Without `may_share`, nothing is shared.
    pub fn of_groups(rows: &[&[u32]], groups: &[usize], lengths: Vec<usize>, may_share: bool) -> (Self, Vec<u32>) {
        let shared = |rows: &[&[u32]]| if may_share { shared_length(rows) } else { 0 };
        let (mut packing, mut ids) = (Self { pasts: vec![0; rows.len()], lengths, ..Self::empty() }, Vec::new());
        let mut add = |packing: &mut Self, parent: Option<usize>, own: &[u32]| {
            ids.extend(own);
            let mut key = packing.last_key(parent);
            packing.keys.extend(own.iter().map(|&id| {
                key = key.with(id.into());
                key
            }));
            packing.add_segment(parent, own.len())
        };
        let (prefix, mut rest) = (shared(rows), rows);
        add(&mut packing, None, rows.first().map_or(&[], |row| &row[..prefix]));
        for &size in groups {
            let group = rest.split_off(..size).unwrap_or_default();
            let start = shared(group).max(prefix);
            let parent = if start > prefix { add(&mut packing, Some(0), &group[0][prefix..start]) } else { 0 };
            for row in group {
                let own = add(&mut packing, Some(parent), &row[start..]);
                packing.add_row(own);
            }
        }
        (packing, ids)
    }

    fn empty() -> Self {
        let (segments, rows, stems, lengths, pasts, keys) = Default::default();
        Self { segments, rows, stems, lengths, pasts, keys, grid: OnceLock::new(), on_device: OnceLock::new() }
    }

    /// The key of the last token before a child of this segment.
    fn last_key(&self, segment: Option<usize>) -> Key {
        let last = segment.and_then(|segment| self.segments[segment].tokens.clone().last());
        last.map_or(Key::default(), |token| self.keys[token])
    }

    /// Appends a segment of the last `length` keys, and returns its index.
    fn add_segment(&mut self, parent: Option<usize>, length: usize) -> usize {
        let end = self.keys.len();
        let depth = parent.map_or(0, |parent| self.segments[parent].depth + self.segments[parent].tokens.len());
        for ancestor in parent.into_iter().flat_map(|parent| [parent, 0]) {
            self.segments[ancestor].subtree_end = end;
        }
        self.segments.push(Segment { tokens: end - length..end, parent, depth, subtree_end: end });
        self.segments.len() - 1
    }

    fn add_row(&mut self, segment: usize) {
        self.stems.push(self.stem_of(&self.segments[segment]));
        self.rows.push(self.segments[segment].tokens.clone());
    }

    /// The tokens of the stem that a segment goes on from. They are none if its parent is the prefix.
    pub(crate) fn stem_of(&self, segment: &Segment) -> Range<usize> {
        let stem = segment.parent.filter(|parent| *parent > 0);
        stem.map_or(segment.tokens.start..segment.tokens.start, |stem| self.segments[stem].tokens.clone())
    }

    /// The prefix, the stems and the rows' own tokens, in the order in which they are stored.
    pub(crate) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The indices of the segments that go on from this one.
    pub(crate) fn children(&self, segment: usize) -> impl DoubleEndedIterator<Item = usize> {
        let is_child = move |&other: &usize| self.segments[other].parent == Some(segment);
        let later = segment + 1..self.segments.len();
        // A stem's rows follow it directly, so only the prefix has to search the whole batch.
        let end = if segment == 0 { later.end } else { later.start + later.clone().take_while(is_child).count() };
        (later.start..end).filter(is_child)
    }

    /// Whether any group of rows shares more than the prefix.
    pub(crate) fn has_stems(&self) -> bool {
        self.segments.len() > self.rows.len() + 1
    }

    /// One row of `tokens`, after `past` tokens whose keys and values are cached.
    pub fn single(past: usize, tokens: usize) -> Self {
        Self::continuing(&[(past..past + tokens, past + tokens)])
    }

    /// Rows that go on after cached tokens, each given by its new positions and its whole length. An operation that looks
    /// at earlier tokens must take several such rows through a [`CacheSlots`](crate::CacheSlots).
    pub fn continuing(rows: &[(Range<usize>, usize)]) -> Self {
        let (pasts, lengths) = rows.iter().map(|(positions, length)| (positions.start, length)).unzip();
        let mut packing = Self { pasts, lengths, ..Self::empty() };
        packing.add_segment(None, 0);
        for (positions, _) in rows {
            packing.keys.extend(positions.clone().map(|position| Key::default().with(position as u64)));
            let own = packing.add_segment(Some(0), positions.len());
            packing.add_row(own);
        }
        packing
    }

    /// The number of packed tokens.
    pub fn tokens(&self) -> usize {
        self.keys.len()
    }

    /// The length of the prefix that all rows share.
    pub fn prefix(&self) -> usize {
        self.segments[0].tokens.len()
    }

    /// The number of cached tokens before its only row. It is 0 except when decoding.
    pub fn past(&self) -> usize {
        self.pasts.first().copied().unwrap_or(0)
    }

    /// The packed indices of each row's own tokens, after the prefix and its stem.
    pub fn rows(&self) -> &[Range<usize>] {
        &self.rows
    }

    /// Each row's whole length, including any cached tokens, and any at its end that are not fed to the model.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// The number of a row's packed tokens, with those that it shares.
    pub(crate) fn row_length(&self, row: usize) -> usize {
        self.prefix() + self.stems[row].len() + self.rows[row].len()
    }

    /// The greatest [`Self::row_length`], or 0 if there are no rows.
    pub(crate) fn longest_row(&self) -> usize {
        (0..self.rows.len()).map(|row| self.row_length(row)).max().unwrap_or(0)
    }

    /// For each token, its segment.
    pub(crate) fn token_segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().flat_map(|segment| std::iter::repeat_n(segment, segment.tokens.len()))
    }

    /// The token that lies `distance` before `token`, which is in `segment`. It counts from the first of `earlier` cached
    /// tokens that are put before the packed ones.
    pub(crate) fn predecessor(
        &self,
        token: usize,
        segment: &Segment,
        distance: usize,
        earlier: usize,
    ) -> Option<usize> {
        let (own, stem) = (token - segment.tokens.start, self.stem_of(segment));
        match distance.checked_sub(own) {
            None | Some(0) => Some(earlier + token - distance),
            Some(back) if back <= stem.len() => Some(earlier + stem.end - back),
            Some(back) => (earlier + segment.depth).checked_sub(back),
        }
    }

    /// The tokens that have `token`, which is in `segment`, as their predecessor at this distance.
    pub(crate) fn successors(&self, token: usize, segment: &Segment, distance: usize) -> impl Iterator<Item = usize> {
        let depth = segment.depth + token - segment.tokens.start + distance;
        let is_own = token + distance < segment.tokens.end;
        let below = segment.tokens.end..segment.subtree_end;
        let searched = if is_own || below.is_empty() { &[] } else { &self.segments[..] };
        let descendants = searched.iter().filter(move |other| below.contains(&other.tokens.start));
        let later = descendants.filter_map(move |other| other.tokens.clone().nth(depth.checked_sub(other.depth)?));
        is_own.then_some(token + distance).into_iter().chain(later)
    }

    /// The packed index of the token at `position` of `row`.
    pub fn index(&self, row: usize, position: usize) -> usize {
        match position.checked_sub(self.prefix()) {
            None => position,
            Some(after) if after < self.stems[row].len() => self.stems[row].start + after,
            Some(after) => self.rows[row].start + after - self.stems[row].len(),
        }
    }

    /// Each packed token's position in its row.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        // Rows with cached tokens share nothing, so each is the segment after the one before.
        let pasts = [0].into_iter().chain(self.pasts.iter().copied()).chain(std::iter::repeat(0));
        self.segments.iter().zip(pasts).flat_map(|(own, past)| past + own.depth..past + own.depth + own.tokens.len())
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
    fn a_group_stores_its_stem_once_and_every_row_reads_back_whole() {
        let rows: [&[u32]; 5] = [&[7, 1, 1, 2], &[7, 1, 1, 3, 4], &[7, 5], &[7, 6, 8], &[7, 6]];
        let (packing, ids) = Packing::of_groups(&rows, &[2, 1, 2], vec![0; 5], true);
        assert_eq!(ids, [7, 1, 1, 2, 3, 4, 5, 6, 8]);
        let children: Vec<Vec<_>> = (0..8).map(|segment| packing.children(segment).collect()).collect();
        assert_eq!(children, [vec![1, 4, 5], vec![2, 3], vec![], vec![], vec![], vec![6, 7], vec![], vec![]]);
        let (positions, segments): (Vec<_>, Vec<_>) = packing.positions().zip(packing.token_segments()).unzip();
        for (row, whole) in rows.iter().enumerate() {
            let alone = Packing::of(&[whole]).0;
            for (position, token) in (0..whole.len()).map(|position| (position, packing.index(row, position))) {
                assert_eq!(
                    (ids[token], positions[token], packing.keys()[token]),
                    (whole[position], position, alone.keys()[position])
                );
                for distance in 0..5 {
                    let before = position.checked_sub(distance).map(|earlier| packing.index(row, earlier));
                    assert_eq!(packing.predecessor(token, segments[token], distance, 0), before);
                    let successors: Vec<_> = packing.successors(token, segments[token], distance).collect();
                    let reads_it =
                        |&later: &usize| packing.predecessor(later, segments[later], distance, 0) == Some(token);
                    assert_eq!(successors, Vec::from_iter((0..ids.len()).filter(reads_it)));
                }
            }
        }
    }

    #[test]
    fn a_tokens_key_does_not_depend_on_its_neighbours() {
        let (batched, _) = Packing::of(&[&[7, 8, 1, 2], &[7, 8, 3]]);
        let (alone, _) = Packing::of(&[&[7, 8, 3]]);
        assert_eq!([0, 1, 2].map(|at| batched.keys()[batched.index(1, at)]), alone.keys());
    }
}
