//! Chooses the training rows that are set aside for validation.
//!
//! Each row draws a number from 0 to 1 by a seeded hash of what it holds, and the rows with the lowest numbers are
//! taken. So a row stays on its side when others are added or moved.

use std::ops::ControlFlow;

use super::shards::Shards;
use crate::{
    config::{Amount, Experiment, TrainConfig},
    data::read::{ROWS_PER_PROGRESS_REPORT, Reader},
    error::{Result, input_error},
    files::file_name,
    random::Key,
    report::{ProgressReport, Reporter},
    text::plural,
};

/// The numbers that the rows of one source have drawn.
pub struct RowDraws {
    /// A bad row has none.
    draws: Vec<Option<f32>>,
}

/// A good row of one of several sources.
struct DrawnRow {
    draw: f32,
    source: usize,
    row: usize,
}

impl RowDraws {
    /// Draws for at most the first `rows` of the shards.
    pub fn of(
        shards: &Shards,
        reader: &Reader,
        rows: usize,
        experiment: &Experiment,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let key = Key(experiment.data.random_seed).named("validation");
        let mut draws = Vec::new();
        for part in shards.parts() {
            part.read(reader, &mut |row, fraction| {
                let is_wanted = draws.len() < rows;
                if is_wanted {
                    draws.push(row.ok().map(|row| key.with(row.id()).draws().unit()));
                }

                if draws.len() % ROWS_PER_PROGRESS_REPORT == 0 {
                    let what = format!("counting the rows of {}", file_name(part.path));
                    reporter.progress(ProgressReport::share(what, fraction))?;
                }
                if is_wanted { Ok(ControlFlow::Continue(())) } else { Ok(ControlFlow::Break(())) }
            })?;
        }
        Ok(Self { draws })
    }

    /// Whether each row is set aside. About `val_share` of them are, and at least one, but never all.
    pub fn by_chance(&self, config: &TrainConfig) -> Vec<bool> {
        let share = if config.val_rows == Some(0) { 0.0 } else { config.val_share };

        let mut lowest = 1f32;
        let mut highest = 0f32;
        for &draw in self.draws.iter().flatten() {
            lowest = lowest.min(draw);
            highest = highest.max(draw);
        }

        // The lowest draw is held out even if it is above the share, and the highest always stays for training.
        let is_held_out = |draw: f32| {
            let is_drawn = f64::from(draw) < share || draw == lowest;
            share > 0.0 && is_drawn && draw < highest
        };
        self.draws.iter().map(|draw| draw.is_some_and(is_held_out)).collect()
    }

    /// For each source, whether each row is set aside, so that exactly `size` of all their rows are.
    pub fn exactly(sources: &[Self], size: Amount) -> Result<Vec<Vec<bool>>> {
        let mut all = Vec::new();
        for (source, Self { draws }) in sources.iter().enumerate() {
            for (row, &draw) in draws.iter().enumerate() {
                if let Some(draw) = draw {
                    all.push(DrawnRow { draw, source, row });
                }
            }
        }

        let count = size.of(all.len());
        if count >= all.len() && !all.is_empty() {
            let rows = plural(all.len(), "row");
            return Err(input_error!("`val_size` leaves none of the {rows} to train on").at_key("val_size"));
        }

        all.sort_by(|a, b| a.draw.total_cmp(&b.draw));
        let mut chosen: Vec<_> = sources.iter().map(|source| vec![false; source.draws.len()]).collect();
        for drawn in all.iter().take(count) {
            chosen[drawn.source][drawn.row] = true;
        }
        Ok(chosen)
    }
}
