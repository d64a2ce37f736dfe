//! Writes a tuned mix to its file, unless that would make the file worse.

use std::path::PathBuf;

use super::{LossReport, TuneReport, TuneResult, Tuning};
use crate::{
    config::{Mix, Source},
    error::Result,
    infer::{AdaptedModel, Runner},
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

/// Writes the tuned mix, unless on the held-out rows it is worse than the mix that the search began with, or than
/// the one in the file. The file's other adapters stay in it, muted. Returns whether it was written.
pub fn save_unless_worse(
    tuned: &TuneResult,
    tuning: &Tuning,
    adapted: &AdaptedModel,
    SaveTarget { file, root }: &SaveTarget,
    reporter: &dyn Reporter,
) -> Result<bool> {
    let name = display_path(file);
    let saved = Source::read(file).and_then(|source| Mix::parse(&source, root)).and_then(with_winners).ok();
    let rival = saved.as_ref().and_then(|saved| runner_of(saved, adapted, reporter));

    let objection = match &tuned.report {
        TuneReport::Goal(report) if report.is_worse => Some("worse".to_owned()),
        TuneReport::Goal(report) => {
            let is_beaten = rival.is_some_and(|rival| tuning.is_beaten_by(&rival, report, reporter).unwrap_or(false));
            is_beaten.then(|| "worse by this goal than the mix that is there".to_owned())
        }
        TuneReport::Losses(report) => lower_loss(report, rival.as_ref(), tuning, reporter)
            .map(|lower| format!("worse: {:.4} against {lower:.4}", report.after())),
    };
    if let Some(objection) = objection {
        reporter.note(&format!("{name} is not written, since the result is {objection}"));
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

/// The model under the saved mix. One that can no longer be loaded is no better than any other.
fn runner_of(saved: &Mix, adapted: &AdaptedModel, reporter: &dyn Reporter) -> Option<Runner> {
    let mut other = adapted.clone();
    // The user has not asked for its adapters, so their warnings are not shown.
    other.apply(saved, &Recorder::new(reporter)).ok()?;
    Some(other.runner())
}

/// The held-out loss of the saved mix or of the starting one, if that is lower than the tuned mix's.
fn lower_loss(report: &LossReport, saved: Option<&Runner>, tuning: &Tuning, reporter: &dyn Reporter) -> Option<f64> {
    let mut rival_losses = Vec::new();
    if let Some(saved) = saved
        && let Ok(loss) = tuning.held_out_loss(saved, reporter)
    {
        rival_losses.push(loss);
    }
    rival_losses.push(report.before());

    let loss = report.after();
    rival_losses.into_iter().find(|&rival| rival < loss || loss.is_nan())
}
