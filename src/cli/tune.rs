//! `loradeck tune`: searches for the adapter scales with the lowest loss, and prints them as `--scale` flags.
//!
//! The search itself is in `infer`. It uses a limited number of rows, so the best mix is then scored on all of them.

use std::{num::NonZeroUsize, path::PathBuf};

use serde_json::json;

use super::{args::MixArgs, output::Output, session::Session};
use crate::{
    config::Experiment,
    data::Split,
    error::{Result, input_error},
    infer::{Deck, Search, TuneResult},
    text::{display_path, shell_word},
};

/// Search for the scales with the lowest loss
#[derive(clap::Args)]
#[command(after_help = "It reports on rows that it did not search on: the test split, or else every fifth row.")]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
    /// The rows to search on [default: the val split]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Search on at most this many rows
    #[arg(long, value_name = "N", default_value = "128")]
    rows: NonZeroUsize,
    /// Also search a factor for each of N groups of layers
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, default_missing_value = "3")]
    layers: Option<NonZeroUsize>,
    /// Write the result to mix.yaml, unless it is worse; the old file is kept as mix.yaml.bak
    #[arg(long)]
    save: bool,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    Session::with_mix(&args.mix_args, output, |session| {
        let experiment = &session.experiment;
        let encoder = session.encoder()?;
        let data = session
            .load_dataset(args.data.as_deref(), &[Split::Val], &encoder)?
            .ok_or_else(|| input_error!("there is no val split to search on: give `--data FILE`"))?;
        let test =
            args.data.is_none().then(|| session.load_dataset(None, &[Split::Test], &encoder)).transpose()?.flatten();
        let mut deck = session.load_deck()?;
        let batch_size = experiment.train.eval_batch_size.get();
        let search = Search {
            layer_groups: args.layers.map(usize::from),
            ..Search::new(&data, test.as_ref(), args.rows.get(), batch_size)?
        };
        let bar = output.bar("tuning", "{pos} trials");
        let mut shown_trials = None;
        let tuned = search.run(&deck, &mut |best, trials| {
            if shown_trials.replace(trials) != Some(trials) {
                bar.set_message(crate::text::one_line(&best.settings().join(" ")));
                bar.set_position(trials as u64);
            }
            Ok(())
        })?;
        deck.apply(&tuned.mix, &mut output.progress())?;
        let all_rows: Vec<_> = (0..data.len()).collect();
        let loss = deck
            .runner()
            .score(&data, &all_rows, batch_size, &mut || Ok(()), &mut output.counter("scoring", all_rows.len()))?
            .loss;
        let is_saved = args.save && save_unless_worse(&tuned, &search, &mut deck, experiment, output)?;
        let scales = tuned.mix.settings();
        let flags: Vec<_> = scales.iter().map(|scale| format!("--scale {}", shell_word(scale))).collect();
        let held_out = json!({"rows": tuned.held_out_rows, "before": tuned.before, "after": tuned.after});
        let text = format!(
            "{}\n{tuned}\nOn all {} it is {loss:.4}, with\n  {}",
            tuned.title(),
            data.describe(),
            flags.join(" ")
        );
        output.result(
            &json!({"loss": loss, "scales": scales, "held_out": held_out, "trials": tuned.trials, "saved": is_saved}),
            text,
        )
    })
}

/// Writes the tuned mix to mix.yaml, unless on the held-out rows it is worse than the mix that the search began with or
/// than the one in that file. The file's other adapters stay in it, muted. Returns whether it was written.
fn save_unless_worse(
    tuned: &TuneResult,
    search: &Search,
    deck: &mut Deck,
    experiment: &Experiment,
    output: &Output,
) -> Result<bool> {
    let (file, saved) = (experiment.mix_file(), experiment.saved_mix().ok().flatten());
    // A saved mix that can no longer be loaded is no better than any other.
    let saved_loss = saved.as_ref().and_then(|saved| {
        deck.apply(saved, &mut output.progress()).ok()?;
        let (data, rows) = &search.held_out;
        Some(deck.runner().score(data, rows, search.batch_size, &mut || Ok(()), &mut |_| {}).ok()?.loss)
    });
    let name = display_path(&file);
    if let Some(better) =
        saved_loss.into_iter().chain([tuned.before]).find(|&loss| loss < tuned.after || tuned.after.is_nan())
    {
        output.note(format_args!(
            "{name} is not written, since the result is worse: {:.4} against {better:.4}",
            tuned.after
        ));
        return Ok(false);
    }
    let mix = saved.map_or(tuned.mix.clone(), |saved| tuned.mix.keeping_adapters_of(&saved));
    let backup = mix.save_with_backup(&file, &experiment.root)?;
    let kept = backup.map(|backup| format!("; the old one is now {}", display_path(&backup))).unwrap_or_default();
    output.note(format_args!("wrote {name}{kept}"));
    Ok(true)
}
