//! Divides a seed file's rows among the train, validation and test splits.
//!
//! Rows that would leak from one split to another stay together: the noisy forms of one clean sentence, or the answers
//! to one prompt. Rows that only share a label or a stock answer do not, and each such answer is in the training split.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use indexmap::IndexMap;

use super::{
    Content, DataRow, Reader, Stats,
    read::{ROWS_PER_PROGRESS_REPORT, error_at_line},
};
use crate::{
    config::Experiment,
    error::{Result, input_error},
    random::Key,
    report::{ProgressReport, Reporter},
    text::display_path,
};

/// Shuffles the seed file's rows into the three splits, and counts skipped rows and unread columns.
pub fn split_seed_rows(
    seed: &Path,
    experiment: &Experiment,
    reporter: &dyn Reporter,
) -> Result<([Vec<DataRow>; 3], Stats)> {
    let reader = Reader::new(&experiment.train);
    let mut groups = IndexMap::<String, Vec<DataRow>>::new();
    let mut stats = Stats::default();
    reader.read(seed, &mut |row, fraction| {
        stats.rows += 1;
        if stats.rows % ROWS_PER_PROGRESS_REPORT == 0 {
            reporter.progress(ProgressReport::share("reading the seed file".into(), fraction))?;
        }
        let keyed = row.and_then(|row| match &row.content {
            Content::Text(clean) | Content::Pair { completion: clean, .. } => Ok((normalized(clean), row)),
            Content::Chat { .. } => Err(error_at_line(
                input_error!("a seed file holds pairs or clean sentences, not conversations"),
                seed,
                row.line,
                "",
            )),
        });
        match keyed {
            Ok((clean, row)) => {
                stats.count_columns(&row);
                groups.entry(clean).or_insert_with(|| Vec::with_capacity(1)).push(row);
            }
            Err(error) if reader.skips => stats.count_skipped(&error),
            Err(error) => return Err(error),
        }
        Ok(true)
    })?;
    let mut groups = regroup_shared_answers(groups);
    let key = Key(experiment.data.random_seed).named("split");
    // In this order, new rows move only those that lie at the border of two splits.
    groups.sort_by_cached_key(|group| group.first().map(|row| key.with(row.id()).0));
    put_each_shared_answer_first(&mut groups);
    let total = groups.iter().map(Vec::len).sum::<usize>() as f64;
    let shares = &experiment.data.splits;
    if total == 0.0 {
        return Err(input_error!("{} has no rows", display_path(seed)).at_key("seed_path"));
    }
    let ends = [shares.train, shares.train + shares.val].map(|share| ((share * total).round() as usize).max(1));
    let mut splits = <[Vec<DataRow>; 3]>::default();
    let mut placed = 0;
    for group in groups {
        let split = ends.iter().filter(|&&end| placed >= end).count();
        placed += group.len();
        splits[split].extend(group);
    }
    Ok((splits, stats))
}

fn normalized(text: &str) -> String {
    text.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Whether a row's completion is its prompt with a few changes, by the share of their pairs of letters in common.
fn is_a_correction(row: &DataRow) -> bool {
    match &row.content {
        Content::Pair { prompt, completion, .. } => {
            let [prompt, completion] = [prompt, completion].map(|text| normalized(&crate::text::clip(text, 2000)));
            strsim::sorensen_dice(&prompt, &completion) >= 0.6
        }
        _ => true,
    }
}

/// Takes groups of rows with one completion. Those whose prompts are not forms of it are grouped by prompt instead.
fn regroup_shared_answers(groups: IndexMap<String, Vec<DataRow>>) -> Vec<Vec<DataRow>> {
    let mut regrouped = IndexMap::<(bool, String), Vec<DataRow>>::new();
    let total: usize = groups.values().map(Vec::len).sum();
    for (completion, rows) in groups {
        // A label may resemble its prompts too, but it is short or has a large share of the rows.
        let is_a_label =
            rows.len() >= 3 && (completion.split(' ').count() <= 3 || rows.len() > 10 && 20 * rows.len() > total);
        let is_one_sentence = !is_a_label && 2 * rows.iter().filter(|row| is_a_correction(row)).count() > rows.len();
        for row in rows {
            let key = match &row.content {
                Content::Pair { prompt, .. } if !is_one_sentence => (false, normalized(prompt)),
                _ => (true, completion.clone()),
            };
            regrouped.entry(key).or_default().push(row);
        }
    }
    regrouped.into_values().collect()
}

/// Moves to the front, where the training split is, the first group of each completion that several groups have.
fn put_each_shared_answer_first(groups: &mut Vec<Vec<DataRow>>) {
    let answer = |group: &[DataRow]| match group.first().map(|row| &row.content) {
        Some(Content::Pair { completion, .. }) => Some(normalized(completion)),
        _ => None,
    };
    let mut counts = HashMap::<_, usize>::new();
    groups.iter().filter_map(|group| answer(group)).for_each(|answer| *counts.entry(answer).or_default() += 1);
    let mut seen = HashSet::new();
    let is_first =
        |group: &Vec<DataRow>| answer(group).is_some_and(|answer| counts[&answer] > 1 && seen.insert(answer));
    let (mut first, rest): (Vec<_>, Vec<_>) = std::mem::take(groups).into_iter().partition(is_first);
    first.extend(rest);
    *groups = first;
}
