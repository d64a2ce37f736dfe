//! Tunes the Mixer's sliders on its sets, and moves them on every viewer's screen as the search goes.

use super::{
    set_losses::{MixerSet, sample_rows},
    shared::SharedState,
};
use crate::{
    error::{Result, bail},
    infer::{AdaptedModel, Search, SearchSet, TuneProgress},
    report::{ProgressReport, Reporter},
    text::{duration, plural},
};

/// Into how many groups the layers are divided when they get scales of their own.
const LAYER_GROUPS: usize = 3;

/// Searches for the scales with the lowest loss. Returns a title and a summary.
pub fn tune(
    adapted: &AdaptedModel,
    sets: &[MixerSet],
    batch_size: usize,
    layers: bool,
    shared: &SharedState,
    reporter: &dyn Reporter,
) -> Result<(String, String)> {
    // The rows to report on are scored only twice, so there can be more of them.
    let limits = [sample_rows(&adapted.model), 4 * sample_rows(&adapted.model)];
    let (mut search_sets, mut notes) = (Vec::new(), Vec::new());
    for (name, _, set) in sets {
        match set
            .as_ref()
            .map_err(Clone::clone)
            .and_then(|set| SearchSet::new(name, adapted.mix.weight(name), &set.data, None, limits))
        {
            Ok(set) => search_sets.push(set),
            Err(error) => notes.push(format!("{name} is left out: {}", error.headline())),
        }
    }
    if search_sets.is_empty() {
        bail!("{}", notes.first().map_or("tuning needs rows to score: press O to add a set", String::as_str));
    }
    let search = Search { sets: search_sets, batch_size, layer_groups: layers.then_some(LAYER_GROUPS) };
    let mut shown = adapted.mix.clone();
    let tuned = search.run(adapted, &mut |TuneProgress { best, trials, time_left }| {
        let time_left = time_left.map(|time| format!(", about {} left", duration(time))).unwrap_or_default();
        let what = format!("tuning, {}{time_left}", plural(trials, "trial"));
        reporter.progress(ProgressReport { what, done: 0, total: 0, in_bytes: false })?;
        if *best != shown {
            shown = best.clone();
            shared.edit_mixer_state(|mixer_state| mixer_state.mix = best.clone());
        }
        Ok(())
    })?;
    shared.edit_mixer_state(|mixer_state| mixer_state.mix = tuned.mix.clone());
    let notes: String = notes.into_iter().chain(tuned.warnings()).map(|note| format!("\nWarning: {note}.")).collect();
    Ok((
        tuned.title(),
        format!(
            "{tuned}{notes}\nThe sliders are now at these scales. Close this, and press `u` to undo that or `w` to save them."
        ),
    ))
}
