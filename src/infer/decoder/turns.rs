//! Decides whose turn it is, when the decoder has more rows than one step or its memory can take.
//!
//! Most places go to the oldest rows, so every reply ends. Some go to the rows that have least left to do, so a short
//! request passes long ones. A reply is often far shorter than its limit, so some also go to the newcomers, which are the
//! rows that have generated least.

use std::cmp::Reverse;

/// The most rows that are computed together.
pub const MAX_ROWS: usize = 32;
/// Of this many places, one is for a newcomer and one for the row that has least left to do.
const PLACES_IN_A_ROUND: usize = 8;
/// How many tokens a row generates before it first gives way. Each later turn is twice as long as the last, since a row
/// that has had to free its cache must compute it again.
const FIRST_TURN_TOKENS: usize = 64;

/// What a row asks of a step.
pub struct Demand {
    /// The row's index in the decoder, which is lower for an older row.
    pub row: usize,
    pub generated_tokens: usize,
    /// The most tokens that are still to be computed, of its prompt and its reply.
    pub tokens_left: usize,
    /// The size of its cache, once all its tokens so far are computed.
    pub bytes: u64,
    pub has_cache: bool,
}

/// What becomes of the rows in one step, by their indices. A row that is in neither list waits, and keeps its cache.
#[derive(Default)]
pub struct Turns {
    /// The rows to compute, oldest first.
    pub due: Vec<usize>,
    /// The rows that must free their caches.
    pub displaced: Vec<usize>,
}

/// Shares a step among the `demands`, which are oldest first. Their caches may take `memory` bytes together.
pub fn share_step(demands: &[Demand], memory: u64) -> Turns {
    let mut turns = Turns::default();
    let mut free = memory;
    for demand in by_precedence(demands) {
        let has_place = turns.due.len() < MAX_ROWS;
        if !has_place && !demand.has_cache {
            continue;
        }

        // The oldest row is computed however large it is, and even then a quarter is left for the others.
        let is_oldest = turns.due.is_empty();
        let bytes = if is_oldest { demand.bytes.min(memory - memory / 4) } else { demand.bytes };
        if bytes > free {
            turns.displaced.push(demand.row);
            continue;
        }

        free -= bytes;
        if has_place {
            turns.due.push(demand.row);
        }
    }
    turns.due.sort_unstable();
    turns
}

/// The demands in the order in which they are met. Each kind has one of the first three, since memory may last for few.
fn by_precedence(demands: &[Demand]) -> Vec<&Demand> {
    let mut left: Vec<&Demand> = demands.iter().collect();
    let mut ordered = Vec::new();
    while !left.is_empty() {
        let next = match ordered.len() % PLACES_IN_A_ROUND {
            1 => index_of_newcomer(&left),
            2 => index_of_shortest(&left),
            _ => 0,
        };
        ordered.push(left.remove(next));
    }
    ordered
}

/// The index of the newest of the demands that have had the fewest turns.
fn index_of_newcomer(demands: &[&Demand]) -> usize {
    (0..demands.len()).min_by_key(|&index| (demands[index].turns_had(), Reverse(index))).unwrap_or(0)
}

/// The index of the oldest of the demands that have the fewest tokens left.
fn index_of_shortest(demands: &[&Demand]) -> usize {
    (0..demands.len()).min_by_key(|&index| demands[index].tokens_left).unwrap_or(0)
}

impl Demand {
    fn turns_had(&self) -> u32 {
        (self.generated_tokens / FIRST_TURN_TOKENS + 1).ilog2()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_displaces_the_youngest_of_the_rows_that_fill_the_memory() {
        let long = |row| Demand { row, generated_tokens: 500, tokens_left: 500, bytes: 30, has_cache: true };
        let newcomer = Demand { row: 3, generated_tokens: 0, tokens_left: 1000, bytes: 20, has_cache: false };
        let turns = share_step(&[long(0), long(1), long(2), newcomer], 100);
        assert_eq!(turns.due, [0, 1, 3]);
        assert_eq!(turns.displaced, [2]);

        let too_large = Demand { bytes: 500, ..long(0) };
        let turns = share_step(&[too_large, long(1), Demand { bytes: 20, ..long(2) }], 100);
        assert_eq!(turns.due, [0, 2]);
    }

    #[test]
    fn a_short_request_in_the_middle_of_a_flood_is_computed_at_once() {
        let long = |row| Demand { row, generated_tokens: 0, tokens_left: 4000, bytes: 1, has_cache: false };
        let mut demands: Vec<_> = (0..200).map(long).collect();
        demands[100].tokens_left = 20;

        let due = share_step(&demands, u64::MAX).due;
        assert_eq!(due.len(), MAX_ROWS);
        assert!([0, 100, 199].iter().all(|row| due.contains(row)), "{due:?}");
    }
}
