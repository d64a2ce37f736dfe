//! Writes a tuned mix to its file, unless that would make the file worse.

use std::path::PathBuf;

use super::{TuneResult, Tuning, result::WeightedMean};
use crate::{
    config::{Mix, Source},
    error::Result,
    eval::judged_loss,
    infer::AdaptedModel,
    report::{Recorder, Reporter},
    runs::with_winners,
    text::display_path,
};

/// Where a tuned mix is to be saved.
pub struct SaveTarget {
    pub file: PathBuf,
    /// The folder from which the file's paths start.
    pub root: PathBuf,
}

/// Writes the tuned mix, unless on the held-out rows it is worse than the mix that the search began with or than the one
/// in the file. The file's other adapters stay in it, muted. Returns whether it was written.
pub fn save_unless_worse(
    tuned: &TuneResult,
    tuning: &Tuning,
    adapted: &AdaptedModel,
    SaveTarget { file, root }: &SaveTarget,
    reporter: &dyn Reporter,
) -> Result<bool> {
    let name = display_path(file);
    let saved = Source::read(file).and_then(|source| Mix::parse(&source, root)).and_then(with_winners).ok();

    let mut rival_losses = Vec::new();
    // A saved mix that can no longer be loaded is no better than any other.
    if let Some(saved) = &saved
        && let Ok(loss) = held_out_loss(saved, tuned, tuning, adapted, reporter)
    {
        rival_losses.push(loss);
    }
    rival_losses.push(tuned.before());

    let loss = tuned.after();
    if let Some(better_loss) = rival_losses.into_iter().find(|&rival| rival < loss || loss.is_nan()) {
        reporter.note(&format!("{name} is not written, since the result is worse: {loss:.4} against {better_loss:.4}"));
        return Ok(false);
    }

    let mix = match &saved {
        Some(saved) => tuned.mix.keeping_adapters_of(saved),
        None => tuned.mix.clone(),
    };
    match mix.save_with_backup(file, root)? {
        Some(backup) => reporter.note(&format!("wrote {name}; the old one is now {}", display_path(&backup))),
        None => reporter.note(&format!("wrote {name}")),
    }
    Ok(true)
}

/// The loss of another mix on the held-out rows, with the weights that the search had.
fn held_out_loss(
    mix: &Mix,
    tuned: &TuneResult,
    tuning: &Tuning,
    adapted: &AdaptedModel,
    reporter: &dyn Reporter,
) -> Result<f64> {
    let mut other = adapted.clone();
    // The user has not asked for its adapters, so their warnings are not shown.
    other.apply(mix, &Recorder::new(reporter))?;

    let mut mean = WeightedMean::default();
    for (set, evaluation) in tuned.sets.iter().zip(tuning.held_out_evaluations(&other.runner())) {
        let outcomes = evaluation.run_to_end(reporter)?;
        mean.add(set.weight, judged_loss(&outcomes));
    }
    Ok(mean.value())
}
