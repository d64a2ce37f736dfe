//! Divides a seed file's rows among the train, validation and test splits.
//!
//! A seed file holds pairs of a prompt and a completion, or clean sentences whose prompts are made by adding noise.
//!
//! Rows that would leak from one split to another stay together: the noisy forms of one clean sentence, or the answers
//! to one prompt. Rows that only share a label or a stock answer do not, and each such answer is in the training split.

use std::{
    collections::{HashMap, HashSet},
    ops::ControlFlow,
    path::Path,
};

use indexmap::IndexMap;

use crate::{
    config::Experiment,
    data::{
        read::{ROWS_PER_PROGRESS_REPORT, Reader, error_at_line},
        row::{Content, DataRow},
        source::Split,
        tokens::Stats,
    },
    error::{Result, input_error},
    random::Key,
    report::{ProgressReport, Reporter},
    text::{clip, display_path},
};

/// Rows that must be in the same split.
type Group = Vec<DataRow>;

/// The rows of a seed file.
pub struct SeedRows {
    /// The rows of each split, indexed by [`Split`].
    pub splits: [Vec<DataRow>; 3],
    /// Only rows, skipped rows and columns are counted.
    pub stats: Stats,
}

/// Shuffles the seed file's rows into the three splits.
pub fn split_seed_rows(seed: &Path, experiment: &Experiment, reporter: &dyn Reporter) -> Result<SeedRows> {
    let mut stats = Stats::default();
    let by_completion = read_by_completion(seed, &Reader::new(&experiment.train), &mut stats, reporter)?;
    if by_completion.is_empty() {
        return Err(input_error!("{} has no rows", display_path(seed)).at_key("seed_path"));
    }

    let mut groups = regroup_shared_answers(by_completion);
    let key = Key(experiment.data.random_seed).named("split");
    // Sorting by a hash shuffles the groups, and keeps their order when rows are added to the file. So new rows move
    // only those groups that lie at the border of two splits.
    groups.sort_by_cached_key(|group| group.first().map(|row| key.with(row.id()).0));
    let groups = with_each_shared_answer_first(groups);

    Ok(SeedRows { splits: fill_splits(groups, experiment), stats })
}

/// Reads the seed file's rows, grouped by their normalized completion or clean sentence, and counts them in `stats`.
fn read_by_completion(
    seed: &Path,
    reader: &Reader,
    stats: &mut Stats,
    reporter: &dyn Reporter,
) -> Result<IndexMap<String, Group>> {
    let mut groups = IndexMap::<String, Group>::new();
    reader.read(seed, &mut |row, fraction| {
        stats.rows += 1;
        if stats.rows.is_multiple_of(ROWS_PER_PROGRESS_REPORT) {
            reporter.progress(ProgressReport::share("reading the seed file".into(), fraction))?;
        }

        match row.and_then(|row| SeedRow::new(row, seed)) {
            Ok(SeedRow { completion, row }) => {
                stats.count_columns(&row);
                groups.entry(completion).or_insert_with(|| Vec::with_capacity(1)).push(row);
            }
            Err(error) if reader.skips => stats.count_skipped(&error),
            Err(error) => return Err(error),
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(groups)
}

/// A pair or a clean sentence.
struct SeedRow {
    /// The pair's completion or the sentence, normalized.
    completion: String,
    row: DataRow,
}

impl SeedRow {
    fn new(row: DataRow, seed: &Path) -> Result<Self> {
        match &row.content {
            Content::Text(completion) | Content::Pair { completion, .. } => {
                Ok(Self { completion: normalized(completion), row })
            }
            Content::Chat { .. } => {
                let error = input_error!("a seed file holds pairs or clean sentences, not conversations");
                Err(error_at_line(error, seed, row.line, ""))
            }
        }
    }
}

/// Gives the groups, in order, to the training split until it has its share of the rows, and then to the other two.
fn fill_splits(groups: Vec<Group>, experiment: &Experiment) -> [Vec<DataRow>; 3] {
    let total = groups.iter().map(Vec::len).sum::<usize>() as f64;
    // It is at least one row, so that the training split of a tiny file is not empty.
    let rows_for = |share: f64| ((share * total).round() as usize).max(1);
    let shares = &experiment.data.splits;
    let train_end = rows_for(shares.train);
    let val_end = rows_for(shares.train + shares.val);

    let mut splits = <[Vec<DataRow>; 3]>::default();
    let mut placed = 0;
    for group in groups {
        let split = if placed < train_end {
            Split::Train
        } else if placed < val_end {
            Split::Val
        } else {
            Split::Test
        };
        placed += group.len();
        splits[split as usize].extend(group);
    }
    splits
}

fn normalized(text: &str) -> String {
    text.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// What the rows of a group have in common, normalized.
#[derive(PartialEq, Eq, Hash)]
enum Shared {
    Prompt(String),
    Sentence(String),
}

/// Takes groups of rows that share a completion. A group stays whole if its prompts are noisy forms of that sentence.
/// Otherwise the completion is a label or a stock answer, and its rows are grouped by their prompts instead.
fn regroup_shared_answers(groups: IndexMap<String, Group>) -> Vec<Group> {
    let total: usize = groups.values().map(Vec::len).sum();

    let mut regrouped = IndexMap::<Shared, Group>::new();
    for (completion, rows) in groups {
        let is_one_sentence = !is_a_label(&completion, rows.len(), total) && are_mostly_corrections(&rows);
        for row in rows {
            let shared = match &row.content {
                Content::Pair { prompt, .. } if !is_one_sentence => Shared::Prompt(normalized(prompt)),
                _ => Shared::Sentence(completion.clone()),
            };
            regrouped.entry(shared).or_default().push(row);
        }
    }
    regrouped.into_values().collect()
}

/// Whether a completion that `rows` of `total` rows have is a label. A label may resemble its prompts too, but it is
/// short or has a large share of the rows.
fn is_a_label(completion: &str, rows: usize, total: usize) -> bool {
    const MIN_ROWS: usize = 3;
    const MAX_WORDS: usize = 3;

    if rows < MIN_ROWS {
        return false;
    }
    let is_short = completion.split(' ').count() <= MAX_WORDS;
    // It needs over a twentieth of all the rows, and over ten, since in a small file any completion has that share.
    let is_common = rows > 10 && 20 * rows > total;
    is_short || is_common
}

fn are_mostly_corrections(rows: &[DataRow]) -> bool {
    let corrections = rows.iter().filter(|row| is_a_correction(row)).count();
    2 * corrections > rows.len()
}

/// Whether a row's completion is its prompt with a few changes, by the share of their pairs of letters in common.
fn is_a_correction(row: &DataRow) -> bool {
    const COMPARED_CHARS: usize = 2000;
    const MIN_SIMILARITY: f64 = 0.6;

    // A clean sentence counts, since its prompt will be made from it.
    let Content::Pair { prompt, completion, .. } = &row.content else { return true };
    let prompt = normalized(&clip(prompt, COMPARED_CHARS));
    let completion = normalized(&clip(completion, COMPARED_CHARS));
    strsim::sorensen_dice(&prompt, &completion) >= MIN_SIMILARITY
}

/// Moves to the front, where the training split is, the first group of each completion that several groups have.
fn with_each_shared_answer_first(groups: Vec<Group>) -> Vec<Group> {
    let mut counts = HashMap::<String, usize>::new();
    for group in &groups {
        if let Some(answer) = answer_of(group) {
            *counts.entry(answer).or_default() += 1;
        }
    }

    let mut moved_answers = HashSet::new();
    let mut front = Vec::new();
    let mut rest = Vec::new();
    for group in groups {
        if let Some(answer) = answer_of(&group)
            && counts[&answer] > 1
            && !moved_answers.contains(&answer)
        {
            moved_answers.insert(answer);
            front.push(group);
        } else {
            rest.push(group);
        }
    }
    front.extend(rest);
    front
}

/// The normalized completion of a group's first row, if that is a pair.
fn answer_of(group: &[DataRow]) -> Option<String> {
    match &group.first()?.content {
        Content::Pair { completion, .. } => Some(normalized(completion)),
        _ => None,
    }
}
