//! `loradeck tune`: searches for the adapter scales with the lowest loss, and prints them as `--scale` flags.
//!
//! The search itself is in `infer`. It uses a limited number of rows, so the best mix is then scored on all of them.

use std::num::NonZeroUsize;

use serde_json::json;

use super::{
    args::{MixArgs, name_and_path},
    output::Output,
    session::Session,
    sets::{Rows, SetLoader},
};
use crate::{
    config::{Experiment, Mix},
    data::{LoadedSet, Split},
    error::{Result, bail, input_error},
    infer::{AdaptedModel, Search, SearchSet, TuneProgress, TuneResult},
    text::{display_path, duration, one_line, quote, shell_word},
};

/// Search for the adapters' scales that give the lowest loss
#[derive(clap::Args)]
#[command(
    after_help = "It reports on rows that it did not search on: a set's test split, or else every fifth row.\n\n\
    Example:\n  loradeck tune mine --adapter runs/one --adapter ../tickets/runs/two --data val --data ../tickets --weight tickets=2"
)]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
    /// A set to search on: a file, an experiment, a split or a set's name. It may be given several times [default: the
    /// val split, the sets of the config and the mix, and the experiments that trained the adapters]
    #[arg(long, value_name = "[NAME=]PATH")]
    data: Vec<String>,
    /// How much a set's loss counts in the mean; the default is 1
    #[arg(long, value_name = "NAME=WEIGHT")]
    weight: Vec<String>,
    /// Search on at most this many rows of each set
    #[arg(long, value_name = "N", default_value = "128")]
    rows: NonZeroUsize,
    /// Also search a factor for each of N groups of layers
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, default_missing_value = "3")]
    layers: Option<NonZeroUsize>,
    /// Write the result to mix.yaml, unless it is worse; the old file is kept as mix.yaml.bak
    #[arg(long)]
    save: bool,
}

/// A set to search on, and its test split if it has one.
type TuningSet = (LoadedSet, Option<LoadedSet>);

fn load_sets(flags: &[String], session: &Session) -> Result<Vec<TuningSet>> {
    let loader = SetLoader::new(session)?;
    let load = |name: &str, rows: Rows| -> Result<Option<TuningSet>> {
        let test = match &rows {
            Rows::Splits(splits) if *splits == [Split::Val] => Some(Rows::Splits(vec![Split::Test])),
            Rows::Set(source) => source.test_split().map(|test| Rows::Set(test.into())),
            _ => None,
        };
        let Some(set) = loader.load(name, &rows)? else { return Ok(None) };
        let test = test.map(|test| loader.load(name, &test)).transpose()?.flatten();
        // A set with no val split is its test split already.
        let test = test.filter(|test| test.data.path != set.data.path);
        Ok(Some((set, test)))
    };
    let mut sets: Vec<TuningSet> = Vec::new();
    for flag in flags {
        let (given_name, path) = name_and_path(flag);
        let (name, rows) = loader.find(path.as_ref())?;
        let name = given_name.unwrap_or(&name);
        if sets.iter().any(|(set, _)| set.name == name) {
            bail!("two sets are named {}; `--data NAME=PATH` gives one another name", quote(name));
        }
        sets.push(load(name, rows)?.ok_or_else(|| input_error!("there are no {name} rows to search on"))?);
    }
    if flags.is_empty() {
        sets.extend(load(Split::Val.name(), Rows::Splits(vec![Split::Val]))?);
        for source in loader.named_sets()? {
            sets.extend(load(&source.name.clone(), Rows::Set(source.into()))?);
        }
        for source in loader.brought_sets() {
            let name = source.name.clone();
            match load(&name, Rows::Set(source.into())) {
                Ok(set) => sets.extend(set),
                Err(error) => session.output.note(format_args!("warning: {name} is left out: {}", error.headline())),
            }
        }
    }
    if sets.is_empty() {
        bail!("there is no val split to search on: give `--data FILE`");
    }
    Ok(sets)
}

/// The mix with the weights of these `--weight` flags.
fn with_weights(mut mix: Mix, flags: &[String], sets: &[TuningSet]) -> Result<Mix> {
    for flag in flags {
        let Some((name, weight)) = flag.rsplit_once('=') else { bail!("{} is not NAME=WEIGHT", quote(flag)) };
        let names = || sets.iter().map(|(set, _)| &set.name);
        if names().all(|own| own != name) {
            return Err(input_error!("no set is named {}", quote(name)).with_candidates(name, names()));
        }
        mix.set_weight(name, weight)?;
    }
    Ok(mix)
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    Session::with_mix(&args.mix_args, output, |session| {
        let experiment = &session.experiment;
        let sets = load_sets(&args.data, session)?;
        let weighted =
            with_weights(session.mix.clone(), &args.weight, &sets).map_err(|error| error.within("--weight"))?;
        let search_sets = sets.iter().map(|(set, test)| {
            let test = test.as_ref().map(|test| &*test.data);
            SearchSet::new(&set.name, weighted.weight(&set.name), &set.data, test, [args.rows.get(); 2])
        });
        let batch_size = experiment.train.eval_batch_size.get();
        let search = Search {
            sets: search_sets.collect::<Result<_>>()?,
            batch_size,
            layer_groups: args.layers.map(usize::from),
        };
        let mut adapted = session.load_deck()?;
        adapted.apply(&weighted, output)?;
        let bar = output.bar("tuning", "{pos} trials");
        let mut shown_trials = None;
        let mut tuned = search.run(&adapted, &mut |TuneProgress { best, trials, time_left }| {
            if shown_trials.replace(trials) != Some(trials) {
                let time_left = time_left.map(|time| format!("about {} left  ", duration(time))).unwrap_or_default();
                bar.set_message(time_left + &one_line(&best.settings().join(" ")));
                bar.set_position(trials as u64);
            }
            Ok(())
        })?;
        tuned.warnings().iter().for_each(|warning| output.note(format_args!("warning: {warning}")));
        adapted.apply(&tuned.mix, output)?;
        let (mut text, mut set_values) = (format!("{}\n{tuned}\n", tuned.title()), json!(tuned.sets));
        let (mut weighted_sum, mut weights) = (0.0, 0.0);
        for (index, (LoadedSet { name, data, .. }, _)) in sets.iter().enumerate() {
            output.bar("scoring all rows", "").tick();
            let (loss, _) = adapted.runner().loss(data, &Vec::from_iter(0..data.len()), batch_size, &mut || Ok(()))?;
            text += &format!("{name}: the loss on all {} is {loss:.4}.\n", data.describe());
            set_values[index]["loss"] = loss.into();
            tuned.mix.losses.insert(name.clone(), loss);
            (weighted_sum, weights) = (weighted_sum + weighted.weight(name) * loss, weights + weighted.weight(name));
        }
        let is_saved = args.save && save_unless_worse(&tuned, &search, &mut adapted, experiment, output)?;
        let scales = tuned.mix.settings();
        if args.save && !is_saved {
            text += "The mix was not saved, since this result is worse.\n";
        }
        text += "The search ended at\n";
        text.extend(scales.iter().map(|scale| format!("  --scale {}", shell_word(scale))));
        let value = json!({
            "loss": weighted_sum / weights,
            "scales": scales,
            "held_out": {"rows": tuned.held_out_rows(), "before": tuned.before(), "after": tuned.after()},
            "sets": set_values,
            "warnings": tuned.warnings(),
            "trials": tuned.trials,
            "saved": is_saved,
        });
        output.result(&value, text)
    })
}

/// Writes the tuned mix to mix.yaml, unless on the held-out rows it is worse than the mix that the search began with or
/// than the one in that file. The file's other adapters stay in it, muted. Returns whether it was written.
fn save_unless_worse(
    tuned: &TuneResult,
    search: &Search,
    adapted: &mut AdaptedModel,
    experiment: &Experiment,
    output: &Output,
) -> Result<bool> {
    let (file, saved) = (experiment.mix_file(), experiment.saved_mix().ok().flatten());
    // A saved mix that can no longer be loaded is no better than any other.
    let saved_loss = saved.as_ref().and_then(|saved| {
        adapted.apply(saved, output).ok()?;
        search.held_out_loss(&adapted.runner()).ok()
    });
    let name = display_path(&file);
    if let Some(better) =
        saved_loss.into_iter().chain([tuned.before()]).find(|&loss| loss < tuned.after() || tuned.after().is_nan())
    {
        output.note(format_args!(
            "{name} is not written, since the result is worse: {:.4} against {better:.4}",
            tuned.after()
        ));
        return Ok(false);
    }
    let mix = saved.map_or(tuned.mix.clone(), |saved| tuned.mix.keeping_adapters_of(&saved));
    let backup = mix.save_with_backup(&file, &experiment.root)?;
    let kept = backup.map(|backup| format!("; the old one is now {}", display_path(&backup))).unwrap_or_default();
    output.note(format_args!("wrote {name}{kept}"));
    Ok(true)
}
