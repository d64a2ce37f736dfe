//! Holds two models' outcomes on a set while they are computed, and lists the rows sorted, filtered and searched.
//!
//! The *judged* model is the one under test, and the other is the *baseline* that it is compared with.

use std::{path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Compared, Examples, Generated, Outcome, Side, Summary, Tally};
use crate::{data::ReplyParts, text::clip};

/// A listed row's texts are cut to this many characters.
const MAX_TEXT_CHARS: usize = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Order {
    #[default]
    File,
    /// The highest loss comes first.
    Loss,
    /// The row whose loss has risen most from the other model's comes first.
    Change,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum RowFilter {
    #[default]
    All,
    /// The reply differs from the reference, or a preference pair is ranked wrongly.
    Wrong,
    /// The loss is higher than the other model's, by the set's objective if it has one, or only the other's reply is right.
    Worse,
}

/// Which rows to list, and in which order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub order: Order,
    pub filter: RowFilter,
    /// Text that the input, the reference or a reply must contain, in any case.
    pub search: String,
}

/// One listed row, with the texts of one of its replies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResultRow {
    /// Its index among the set's sequences.
    pub sequence: usize,
    pub file: PathBuf,
    pub line: usize,
    /// The index of that reply among those that are judged of the row, and their number.
    pub turn: usize,
    pub turn_count: usize,
    pub input: String,
    pub reference: ReplyParts,
    /// For a preference pair, the reply that is not wanted.
    pub rejected: Option<RejectedReply>,
    pub replies: Compared<Option<Generated>>,
    pub rewards: Compared<Option<f64>>,
    pub are_right: Compared<Option<bool>>,
    pub losses: Compared<Option<f64>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RejectedReply {
    pub parts: ReplyParts,
    /// The judged model's loss on it.
    pub loss: Option<f64>,
}

pub struct Table {
    examples: Arc<Examples>,
    outcomes: Compared<Vec<Outcome>>,
    /// They count the first rows, as far as both models have all their outcomes.
    tallies: Compared<Tally>,
    /// The sequences of the last listing, in its order.
    listed: Vec<usize>,
    /// That listing, until an outcome changes.
    listing: Option<Listing>,
}

impl Table {
    /// Either model's first outcomes may be known already.
    pub fn new(examples: Arc<Examples>, mut outcomes: Compared<Vec<Outcome>>) -> Self {
        for side in Side::BOTH {
            outcomes[side].resize(examples.all.len(), Outcome::default());
        }
        let tallies = Compared::from_fn(|_| Tally::new(&examples.task));
        Self { examples, outcomes, tallies, listed: Vec::new(), listing: None }
    }

    pub fn into_outcomes(self) -> Compared<Vec<Outcome>> {
        self.outcomes
    }

    pub fn set_outcome(&mut self, side: Side, sequence: usize, outcome: Outcome) {
        self.outcomes[side][sequence] = outcome;
        self.listing = None;
    }

    /// The metrics on the first rows that are complete.
    pub fn summary(&mut self) -> Summary {
        let is_complete = |outcome: &Outcome| outcome.loss.is_some() && !outcome.replies.is_empty();
        let first_uncounted = self.tallies.judged.rows();
        for index in first_uncounted..self.examples.all.len() {
            if !is_complete(&self.outcomes.judged[index]) || !is_complete(&self.outcomes.baseline[index]) {
                break;
            }
            for side in Side::BOTH {
                self.tallies[side].add(&self.examples.all[index].references, &self.outcomes[side][index]);
            }
        }
        self.tallies.judged.summary(Some(&self.tallies.baseline))
    }

    /// A loss that is not a number counts as the worst.
    fn loss(&self, side: Side, index: usize) -> Option<f64> {
        let loss = self.outcomes[side][index].loss?.mean()?;
        Some(if loss.is_nan() { f64::INFINITY } else { loss })
    }

    /// How much higher the judged model's loss is than the other's.
    fn loss_change(&self, index: usize) -> Option<f64> {
        Some(self.loss(Side::Judged, index)? - self.loss(Side::Baseline, index)?)
    }

    fn is_right(&self, side: Side, index: usize) -> Option<bool> {
        let example = &self.examples.all[index];
        let outcome = &self.outcomes[side][index];
        if example.rejected.is_some() {
            return outcome.prefers_chosen();
        }
        if outcome.replies.is_empty() {
            return None;
        }
        Some(self.first_wrong_turn(side, index).is_none())
    }

    /// The index of the first of a row's replies that is wrong.
    fn first_wrong_turn(&self, side: Side, index: usize) -> Option<usize> {
        let mut turns = self.outcomes[side][index].replies.iter().zip(&self.examples.all[index].references);
        turns.position(|(reply, reference)| !self.examples.task.is_right(reply, &reference.parts))
    }

    /// The index of the reply that stands for a row: the first that either model gets wrong, or else its first call. A pair
    /// and a reward are about the last.
    fn shown_turn(&self, index: usize) -> usize {
        let example = &self.examples.all[index];
        let last = example.references.len() - 1;
        if example.rejected.is_some() || self.outcomes.judged[index].rewarded.is_some() {
            return last;
        }

        let first_wrong = Side::BOTH.into_iter().find_map(|side| self.first_wrong_turn(side, index));
        let first_call = example.references.iter().position(|reference| reference.has_calls());
        first_wrong.or(first_call).unwrap_or(last)
    }

    /// Whether the judged model does worse on a row than the other, by the set's objective or else by the loss per token.
    fn has_higher_loss(&self, index: usize) -> bool {
        let outcomes = self.outcomes.map(|outcomes| &outcomes[index]);
        // A verdict is what a preference objective makes of a pair.
        if let Compared { judged: Some(judged), baseline: Some(baseline) } = outcomes.map(|outcome| outcome.verdict) {
            return judged.loss > baseline.loss;
        }
        // Where the objective gives rewards, the lower one stands for the higher loss.
        if let Compared { judged: Some(judged), baseline: Some(baseline) } = outcomes.map(|outcome| outcome.reward()) {
            return judged < baseline;
        }
        self.loss_change(index).is_some_and(|change| change > 0.0)
    }

    fn passes(&self, filter: RowFilter, index: usize) -> bool {
        match filter {
            RowFilter::All => true,
            RowFilter::Wrong => self.is_right(Side::Judged, index) == Some(false),
            RowFilter::Worse => {
                let has_become_wrong =
                    self.passes(RowFilter::Wrong, index) && self.is_right(Side::Baseline, index) == Some(true);
                has_become_wrong || self.has_higher_loss(index)
            }
        }
    }

    /// Whether any of a row's texts contains `search`, which is in lower case.
    fn contains(&self, search: &str, index: usize) -> bool {
        if search.is_empty() {
            return true;
        }

        let example = &self.examples.all[index];
        let mut replies: Vec<_> = example.references.iter().map(|reference| &reference.parts).collect();
        replies.extend(&example.rejected);
        for side in Side::BOTH {
            replies.extend(self.outcomes[side][index].shown_replies().into_iter().map(|reply| &reply.parts));
        }

        example.inputs.iter().any(|input| input.to_lowercase().contains(search))
            || replies.into_iter().any(|parts| searched_text(parts).contains(search))
    }

    /// The number by which a row is sorted, the highest first. Rows without one come last, in the order of the file.
    fn sort_value(&self, order: Order, index: usize) -> f64 {
        let value = match order {
            Order::File => None,
            Order::Loss => self.loss(Side::Judged, index),
            Order::Change => self.loss_change(index),
        };
        value.unwrap_or(f64::NEG_INFINITY)
    }

    /// Lists the rows for [`Self::listed_rows`], and returns how many the listing has.
    pub fn list(&mut self, listing: &Listing) -> usize {
        if self.listing.as_ref() == Some(listing) {
            return self.listed.len();
        }

        let search = listing.search.to_lowercase();
        let mut listed: Vec<_> = (0..self.examples.all.len()).collect();
        listed.retain(|&index| self.passes(listing.filter, index) && self.contains(&search, index));
        listed.sort_by(|&a, &b| self.sort_value(listing.order, b).total_cmp(&self.sort_value(listing.order, a)));

        self.listed = listed;
        self.listing = Some(listing.clone());
        self.listed.len()
    }

    /// At most `count` rows of the last listing, from the place `first` on.
    pub fn listed_rows(&self, first: usize, count: usize) -> Vec<ResultRow> {
        self.listed.iter().skip(first).take(count).map(|&sequence| self.row(sequence)).collect()
    }

    fn row(&self, sequence: usize) -> ResultRow {
        let example = &self.examples.all[sequence];
        let rejected_loss = self.outcomes.judged[sequence].rejected_loss.and_then(|loss| loss.mean());
        let rejected = example.rejected.as_ref().map(|parts| parts.clipped(MAX_TEXT_CHARS));
        let turn = self.shown_turn(sequence);
        let replies = self.outcomes.map(|outcomes| outcomes[sequence].shown_replies().get(turn).copied());

        ResultRow {
            sequence,
            file: self.examples.files[example.file].clone(),
            line: example.line,
            turn,
            turn_count: example.references.len(),
            input: clip(&example.inputs[turn], MAX_TEXT_CHARS).into_owned(),
            reference: example.references[turn].parts.clipped(MAX_TEXT_CHARS),
            rejected: rejected.map(|parts| RejectedReply { parts, loss: rejected_loss }),
            replies: replies.map(|reply| reply.map(|reply| reply.clipped(MAX_TEXT_CHARS))),
            rewards: self.outcomes.map(|outcomes| outcomes[sequence].reward()),
            are_right: Compared::from_fn(|side| self.is_right(side, sequence)),
            losses: Compared::from_fn(|side| self.loss(side, sequence).filter(|loss| loss.is_finite())),
        }
    }
}

/// All the parts of a reply in lower case, each on a line of its own.
fn searched_text(ReplyParts { reasoning, content, tool_calls }: &ReplyParts) -> String {
    let mut text = format!("{reasoning}\n{content}");
    for call in tool_calls {
        text += &format!("\n{} {}", call.name, serde_json::json!(call.arguments));
    }
    text.to_lowercase()
}
