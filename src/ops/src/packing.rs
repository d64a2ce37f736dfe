//! Describes where each row of a batch lies in one `[tokens, hidden]` matrix with no padding.
//!
//! Rows often begin alike, and what they share is stored and computed once. A batch is a tree of up to three levels: the
//! prefix of all rows, such as a system prompt; then for each group of rows a stem, such as the prompt of a preference
//! pair; and then each row's own tokens. Its segments are stored depth first, so a token is seen by exactly the tokens from
//! itself to the end of its subtree.
//!
//! For example, the rows `abx`, `aby` and `az`, with the first two in a group, are packed as `a b x y z`: the prefix
//! `a`, its children `b` (a stem) and `z`, and the stem's children `x` and `y`.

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

/// The index of the prefix among the segments.
const PREFIX: usize = 0;

impl Segment {
    /// Its token that has `depth` packed tokens before it in its row, if it has one.
    fn token_at_depth(&self, depth: usize) -> Option<usize> {
        let offset = depth.checked_sub(self.depth)?;
        self.tokens.clone().nth(offset)
    }
}

/// The layout of a packed batch.
pub struct Packing {
    segments: Vec<Segment>,
    /// For each row, the packed indices of its own tokens.
    rows: Vec<Range<usize>>,
    /// For each row, its stem's tokens. They are none if it shares only the prefix.
    stems: Vec<Range<usize>>,
    /// As [`Self::lengths`] gives them.
    lengths: Vec<usize>,
    /// For each row, how many earlier tokens are cached.
    pasts: Vec<usize>,
    /// For each packed token, a hash of its row up to it, which seeds its dropout. These are not attention's keys.
    keys: Vec<Key>,
    /// The index tensors of the attention in plain candle calls, made by the first layer and used by all.
    pub(crate) grid: OnceLock<PaddedGrid>,
    /// The CUDA kernels' index tensors, made once in the same way.
    pub(crate) on_device: OnceLock<TokenIndices>,
}

/// What the kernels need of a packing, as lists of u32. All but `bounds` and `parents` have an entry for each token.
pub(crate) struct TokenIndices<List = Tensor> {
    /// Its position in its row.
    pub positions: List,
    /// The end of the packed tokens that can see it.
    pub row_ends: List,
    /// Its dropout key, as two words with the low one first.
    pub keys: List,
    /// 0, and then the end of each segment.
    pub bounds: List,
    /// For each segment, the index of its parent, or `u32::MAX` for the prefix.
    pub parents: List,
    /// The start and the end of the tokens between its stem and its segment, which it does not see. If no row has a stem,
    /// this is empty.
    pub gaps: List,
}

/// How many tokens all of these rows begin with, if there are several.
fn shared_length(rows: &[&[u32]]) -> usize {
    let Some((first, others)) = rows.split_first() else { return 0 };
    others.iter().map(|row| common_length(first, row)).min().unwrap_or(0)
}

fn common_length(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

impl Packing {
    /// Packs rows of token ids, and returns the layout with the packed ids.
    pub fn of(rows: &[&[u32]]) -> (Self, Vec<u32>) {
        // Each row is a group by itself, so there are no stems.
        let groups = vec![1; rows.len()];
        let lengths = rows.iter().map(|row| row.len()).collect();
        let may_share = true;
        Self::of_groups(rows, &groups, lengths, may_share)
    }

    /// Packs the first tokens of rows whose whole `lengths` are given. `groups` has the numbers of neighbouring rows that
    /// may share a stem. Without `may_share`, nothing is shared.
    pub fn of_groups(rows: &[&[u32]], groups: &[usize], lengths: Vec<usize>, may_share: bool) -> (Self, Vec<u32>) {
        let shared = |rows: &[&[u32]]| if may_share { shared_length(rows) } else { 0 };
        let no_pasts = vec![0; rows.len()];
        let mut packing = Self::without_tokens(no_pasts, lengths);
        let mut packed_ids = Vec::new();

        let prefix = shared(rows);
        let first_row = rows.first().copied().unwrap_or_default();
        packing.add_ids(None, &first_row[..prefix], &mut packed_ids);

        let mut rest = rows;
        for &size in groups {
            let group = rest.split_off(..size).unwrap_or_default();
            // A group of one row shares nothing of its own, and so has no stem.
            let stem_end = shared(group).max(prefix);
            let mut parent = PREFIX;
            if stem_end > prefix {
                parent = packing.add_ids(Some(PREFIX), &group[0][prefix..stem_end], &mut packed_ids);
            }
            for row in group {
                let segment = packing.add_ids(Some(parent), &row[stem_end..], &mut packed_ids);
                packing.add_row(segment);
            }
        }
        (packing, packed_ids)
    }

    fn without_tokens(pasts: Vec<usize>, lengths: Vec<usize>) -> Self {
        Self {
            segments: Vec::new(),
            rows: Vec::new(),
            stems: Vec::new(),
            lengths,
            pasts,
            keys: Vec::new(),
            grid: OnceLock::new(),
            on_device: OnceLock::new(),
        }
    }

    /// Appends a segment of these token ids, also to `packed_ids`, and returns its index.
    fn add_ids(&mut self, parent: Option<usize>, ids: &[u32], packed_ids: &mut Vec<u32>) -> usize {
        packed_ids.extend(ids);

        let mut key = self.last_key(parent);
        self.keys.reserve(ids.len());
        for &id in ids {
            key = key.with(id.into());
            self.keys.push(key);
        }
        self.add_segment(parent, ids.len())
    }

    /// The key of the last token before a child of this segment.
    fn last_key(&self, segment: Option<usize>) -> Key {
        let Some(segment) = segment else { return Key::default() };
        let tokens = &self.segments[segment].tokens;
        // Only the prefix can be an empty parent, and no token comes before that.
        if tokens.is_empty() { Key::default() } else { self.keys[tokens.end - 1] }
    }

    /// Appends a segment of the last `length` keys, and returns its index.
    fn add_segment(&mut self, parent: Option<usize>, length: usize) -> usize {
        let end = self.keys.len();
        let mut depth = 0;
        if let Some(parent) = parent {
            depth = self.segments[parent].depth + self.segments[parent].tokens.len();
            // Its only ancestors are its parent and the prefix.
            self.segments[parent].subtree_end = end;
            self.segments[PREFIX].subtree_end = end;
        }

        self.segments.push(Segment { tokens: end - length..end, parent, depth, subtree_end: end });
        self.segments.len() - 1
    }

    /// Notes that this segment has a row's own tokens.
    fn add_row(&mut self, segment: usize) {
        self.stems.push(self.stem_of(&self.segments[segment]));
        self.rows.push(self.segments[segment].tokens.clone());
    }

    /// The tokens of the stem that a segment goes on from. They are none if its parent is the prefix.
    pub(crate) fn stem_of(&self, segment: &Segment) -> Range<usize> {
        match segment.parent {
            None | Some(PREFIX) => segment.tokens.start..segment.tokens.start,
            Some(stem) => self.segments[stem].tokens.clone(),
        }
    }

    /// The prefix, the stems and the rows' own tokens, in the order in which they are stored.
    pub(crate) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The indices of the segments that go on from this one.
    pub(crate) fn children(&self, segment: usize) -> impl DoubleEndedIterator<Item = usize> {
        let is_child = move |&other: &usize| self.segments[other].parent == Some(segment);
        let first = segment + 1;
        let mut end = self.segments.len();
        // A stem's rows follow it directly, so only the prefix has to search the whole batch.
        if segment != PREFIX {
            end = first + (first..end).take_while(is_child).count();
        }
        (first..end).filter(is_child)
    }

    /// Whether any group of rows shares more than the prefix.
    pub(crate) fn has_stems(&self) -> bool {
        // Without stems, the only segments are the rows and the prefix.
        self.segments.len() > self.rows.len() + 1
    }

    /// One row of `tokens`, after `past` tokens whose keys and values are cached.
    pub fn single(past: usize, tokens: usize) -> Self {
        Self::continuing(&[(past..past + tokens, past + tokens)])
    }

    /// Rows that go on after cached tokens, each given by its new positions and its whole length. An operation that looks
    /// at earlier tokens must take several such rows through a [`CacheSlots`](crate::CacheSlots).
    pub fn continuing(rows: &[(Range<usize>, usize)]) -> Self {
        let pasts = rows.iter().map(|(positions, _)| positions.start).collect();
        let lengths = rows.iter().map(|(_, length)| *length).collect();
        let mut packing = Self::without_tokens(pasts, lengths);

        // The prefix is empty.
        packing.add_segment(None, 0);
        for (positions, _) in rows {
            packing.keys.extend(positions.clone().map(|position| Key::default().with(position as u64)));
            let segment = packing.add_segment(Some(PREFIX), positions.len());
            packing.add_row(segment);
        }
        packing
    }

    /// The number of packed tokens.
    pub fn tokens(&self) -> usize {
        self.keys.len()
    }

    /// The length of the prefix that all rows share.
    pub fn prefix(&self) -> usize {
        self.segments[PREFIX].tokens.len()
    }

    /// The number of cached tokens before its first row, for a packing of one row. It is 0 except when decoding.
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

    /// The token that lies `distance` before `token` in its row, where `token` is in `segment`. The result indexes a
    /// list that has `earlier` cached tokens first, and then the packed ones.
    pub(crate) fn predecessor(
        &self,
        token: usize,
        segment: &Segment,
        distance: usize,
        earlier: usize,
    ) -> Option<usize> {
        let offset = token - segment.tokens.start;
        if distance <= offset {
            return Some(earlier + token - distance);
        }

        let before_segment = distance - offset;
        let stem = self.stem_of(segment);
        if before_segment <= stem.len() {
            return Some(earlier + stem.end - before_segment);
        }

        // It is in the prefix or among the cached tokens, if the row reaches that far back. Those come first in the
        // list, so a token's position in its row is its index there.
        (earlier + segment.depth).checked_sub(before_segment)
    }

    /// The tokens that have `token`, which is in `segment`, as their predecessor at this distance.
    pub(crate) fn successors(&self, token: usize, segment: &Segment, distance: usize) -> impl Iterator<Item = usize> {
        let later = token + distance;
        let descendant_tokens = segment.tokens.end..segment.subtree_end;

        // There is either one in the same segment, or one in each descendant that has a token at that depth.
        let mut in_segment = 0..0;
        let mut searched: &[Segment] = &[];
        if later < segment.tokens.end {
            in_segment = later..later + 1;
        } else if !descendant_tokens.is_empty() {
            searched = &self.segments;
        }

        // This is how many packed tokens come before a successor in its row.
        let depth = segment.depth + later - segment.tokens.start;
        let descendants = searched.iter().filter(move |other| descendant_tokens.contains(&other.tokens.start));
        in_segment.chain(descendants.filter_map(move |other| other.token_at_depth(depth)))
    }

    /// The packed index of the token at `position` of `row`.
    pub fn index(&self, row: usize, position: usize) -> usize {
        if position < self.prefix() {
            return position;
        }

        let after_prefix = position - self.prefix();
        let stem = &self.stems[row];
        if after_prefix < stem.len() {
            return stem.start + after_prefix;
        }
        self.rows[row].start + after_prefix - stem.len()
    }

    /// Each packed token's position in its row.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        (0..self.segments.len()).flat_map(|index| self.positions_of_segment(index))
    }

    fn positions_of_segment(&self, index: usize) -> Range<usize> {
        // Rows with cached tokens share nothing, so segment i is row i − 1. With stems there are more segments than
        // rows, but no row has a past.
        let past = if index == PREFIX { 0 } else { self.pasts.get(index - 1).copied().unwrap_or(0) };
        let segment = &self.segments[index];
        let first = past + segment.depth;
        first..first + segment.tokens.len()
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
        assert_eq!(packing.index(1, 1), 1);
        assert_eq!(packing.index(1, 2), 4);
    }

    #[test]
    fn a_group_stores_its_stem_once_and_every_row_reads_back_whole() {
        let rows: [&[u32]; 5] = [&[7, 1, 1, 2], &[7, 1, 1, 3, 4], &[7, 5], &[7, 6, 8], &[7, 6]];
        let (packing, ids) = Packing::of_groups(&rows, &[2, 1, 2], vec![0; 5], true);
        assert_eq!(ids, [7, 1, 1, 2, 3, 4, 5, 6, 8]);
        let children: Vec<Vec<_>> = (0..8).map(|segment| packing.children(segment).collect()).collect();
        assert_eq!(children, [vec![1, 4, 5], vec![2, 3], vec![], vec![], vec![], vec![6, 7], vec![], vec![]]);

        let positions: Vec<_> = packing.positions().collect();
        let segments: Vec<_> = packing.token_segments().collect();
        let predecessor = |token: usize, distance| packing.predecessor(token, segments[token], distance, 0);
        for (row, whole) in rows.iter().enumerate() {
            let (alone, _) = Packing::of(&[whole]);
            for (position, &id) in whole.iter().enumerate() {
                let token = packing.index(row, position);
                assert_eq!(ids[token], id);
                assert_eq!(positions[token], position);
                assert_eq!(packing.keys()[token], alone.keys()[position]);

                for distance in 0..5 {
                    let before = position.checked_sub(distance).map(|earlier| packing.index(row, earlier));
                    assert_eq!(predecessor(token, distance), before);

                    let successors: Vec<_> = packing.successors(token, segments[token], distance).collect();
                    let readers = (0..ids.len()).filter(|&later| predecessor(later, distance) == Some(token));
                    assert_eq!(successors, readers.collect::<Vec<_>>());
                }
            }
        }
    }

    #[test]
    fn a_tokens_key_does_not_depend_on_its_neighbours() {
        let (batched, _) = Packing::of(&[&[7, 8, 1, 2], &[7, 8, 3]]);
        let (alone, _) = Packing::of(&[&[7, 8, 3]]);
        let keys: Vec<_> = (0..3).map(|position| batched.keys()[batched.index(1, position)]).collect();
        assert_eq!(keys, alone.keys());
    }
}
