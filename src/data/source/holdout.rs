//! Chooses the training rows that are set aside for validation.
//!
//! Each row draws a number from 0 to 1 by a seeded hash of what it holds, and the rows with the lowest numbers are taken.
//! So a row stays on its side when others are added or moved.

use super::{Reader, layout::Shards, read::ROWS_PER_PROGRESS_REPORT};
use crate::{
    config::{Amount, Experiment},
    error::{Result, input_error},
    files::file_name,
    random::Key,
    report::{ProgressReport, Reporter},
    text::plural,
};

/// The number that each row of a source has drawn. A bad row has none.
pub struct RowDraws(Vec<Option<f32>>);

fn key(experiment: &Experiment) -> Key {
    Key(experiment.data.random_seed).named("validation")
}

impl RowDraws {
    /// RowDraws for at most the first `rows` of the shards.
    pub fn of(
        shards: &Shards,
        reader: &Reader,
        rows: usize,
        experiment: &Experiment,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let (key, mut draws) = (key(experiment), Vec::new());
        for file in &shards.files {
            reader.read(file, &mut |row, fraction| {
                let is_wanted = draws.len() < rows;
                if is_wanted {
                    draws.push(row.ok().map(|row| key.with(row.id()).draws().unit()));
                }
                if draws.len() % ROWS_PER_PROGRESS_REPORT == 0 {
                    reporter.progress(ProgressReport::share(
                        format!("counting the rows of {}", file_name(file)),
                        fraction,
                    ))?;
                }
                Ok(is_wanted)
            })?;
        }
        Ok(Self(draws))
    }

    /// Whether each row is set aside. About `val_share` of them are, and at least one, but never all.
    pub fn by_chance(&self, experiment: &Experiment) -> Vec<bool> {
        let (config, draws) = (&experiment.train, &self.0);
        let share = if config.val_rows == Some(0) { 0.0 } else { config.val_share };
        let (lowest, highest) =
            draws.iter().flatten().fold((1f32, 0f32), |(low, high), &draw| (low.min(draw), high.max(draw)));
        let is_held_out = |draw: f32| share > 0.0 && draw < highest && (f64::from(draw) < share || draw == lowest);
        draws.iter().map(|draw| draw.is_some_and(is_held_out)).collect()
    }

    /// For each source, whether each row is set aside, so that exactly `size` of all their rows are.
    pub fn exactly(sources: &[Self], size: Amount) -> Result<Vec<Vec<bool>>> {
        let mut all = Vec::new();
        for (source, draws) in sources.iter().enumerate() {
            all.extend(draws.0.iter().enumerate().filter_map(|(row, draw)| Some(((*draw)?, source, row))));
        }
        let count = size.of(all.len());
        if count >= all.len() && !all.is_empty() {
            let rows = plural(all.len(), "row");
            return Err(input_error!("`val_size` leaves none of the {rows} to train on").at_key("val_size"));
        }
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut chosen: Vec<_> = sources.iter().map(|draws| vec![false; draws.0.len()]).collect();
        all.into_iter().take(count).for_each(|(_, source, row)| chosen[source][row] = true);
        Ok(chosen)
    }
}
