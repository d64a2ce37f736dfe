//! Decides whose turn it is, when the decoder has more rows than one step or its memory can take.
//!
//! Most places go to the oldest rows, so every reply ends. The others go to the rows that have generated least, so a
//! short reply never waits for the whole of a long one.

use std::cmp::Reverse;

/// The most rows that are computed together.
pub const MAX_ROWS: usize = 32;
/// One in this many places is for the rows that have generated least.
const PLACES_PER_NEWCOMER: usize = 4;
/// How many tokens a row generates before it first gives way. Each later turn is twice as long as the last, since a row
/// that has had to free its cache must compute it again.
const FIRST_TURN_TOKENS: usize = 64;

/// What a row asks of a step.
pub struct Demand {
    /// The row's index in the decoder, which is lower for an older row.
    pub row: usize,
    pub generated_tokens: usize,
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

        // The oldest row is computed however large it is, and even then a part is left for the others.
        let is_oldest = turns.due.is_empty();
        let bytes =
            if is_oldest { demand.bytes.min(memory - memory / PLACES_PER_NEWCOMER as u64) } else { demand.bytes };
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

/// The demands in the order in which they are met. The second is a newcomer's, since memory may last for only two.
fn by_precedence(demands: &[Demand]) -> Vec<&Demand> {
    let mut left: Vec<&Demand> = demands.iter().collect();
    let mut ordered = Vec::new();
    while !left.is_empty() {
        let is_for_newcomer = ordered.len() % PLACES_PER_NEWCOMER == 1;
        let next = if is_for_newcomer { place_of_newcomer(&left) } else { 0 };
        ordered.push(left.remove(next));
    }
    ordered
}

/// The place of the newest of the rows that have had the fewest turns.
fn place_of_newcomer(demands: &[&Demand]) -> usize {
    let places = 0..demands.len();
    places.min_by_key(|&place| (demands[place].turns_had(), Reverse(place))).unwrap_or(0)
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
        let long = |row| Demand { row, generated_tokens: 500, bytes: 30, has_cache: true };
        let newcomer = Demand { row: 3, generated_tokens: 0, bytes: 20, has_cache: false };
        let turns = share_step(&[long(0), long(1), long(2), newcomer], 100);
        assert_eq!(turns.due, [0, 1, 3]);
        assert_eq!(turns.displaced, [2]);

        let too_large = Demand { bytes: 500, ..long(0) };
        let turns = share_step(&[too_large, long(1), Demand { bytes: 20, ..long(2) }], 100);
        assert_eq!(turns.due, [0, 2]);
    }
}
