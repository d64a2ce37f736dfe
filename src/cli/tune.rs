//! `loradeck tune`: searches for the adapter scales with the lowest loss, and prints them as `--scale` flags.
//!
//! The search uses a limited number of rows, so the best mix is then scored on all of them.

use std::num::NonZeroUsize;

use serde_json::{Value, json};

use super::{args::MixArgs, eval::report_caveats, output::Output};
use crate::{
    config::{Mix, MixName, root_of},
    error::{Result, bail, input_error},
    eval::{
        Evaluation, RowLimits, SaveTarget, Scope, SetList, SetLoader, TuneResult, Tuning, TuningOptions, TuningSet,
        judged_loss, load_tuning_sets, save_unless_worse,
    },
    infer::{AdaptedModel, SharedDecoder},
    session::{NamedPath, Session},
    text::{duration, one_line, quote, shell_word},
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
    /// Save the result as the mix of this name instead, which `--mix NAME` loads and the server offers
    #[arg(long, value_name = "NAME", conflicts_with = "save")]
    save_as: Option<String>,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    args.mix_args.in_session(output, |session| tune(&args, session, output))
}

fn tune(args: &Args, session: &Session, output: &Output) -> Result<()> {
    let save_to = save_target(args, session)?;
    let sets = load_sets(args, &session.sets()?, output)?;
    for set in sets.iter().flat_map(TuningSet::checked_sets) {
        report_caveats(set, &session.mix, output);
    }
    let starting_mix = with_weights(&session.mix, &args.weight, &sets).map_err(|error| error.within("--weight"))?;

    let mut adapted = session.load_to_tune()?;
    adapted.apply(&starting_mix, output)?;
    let batch_size = session.experiment.train.eval_batch_size.get();
    let options = TuningOptions { batch_size, layer_groups: args.layers.map(usize::from) };
    let mut search = Tuning::new(adapted.clone(), sets.clone(), options)?;
    let mut tuned = run_to_end(&mut search, output)?;

    tuned.warn_of_small_sets(output);

    adapted.apply(&tuned.mix, output)?;
    let losses = losses_on_all_rows(&adapted, &sets, batch_size, output)?;
    // They go into the mix before it is saved, since mix.yaml keeps a record of them.
    for (set, &loss) in sets.iter().zip(&losses) {
        tuned.mix.losses.insert(set.name.clone(), loss);
    }
    let is_saved = match &save_to {
        Some(target) => save_unless_worse(&tuned, &search, &adapted, target, output)?,
        None => false,
    };

    let mut text = format!("{}\n{tuned}\n", tuned.title());
    for (TuningSet { name, whole, .. }, loss) in sets.iter().zip(&losses) {
        text += &format!("{name}: the loss on all {} is {loss:.4}.\n", whole.rows.data.describe());
    }
    if save_to.is_some() && !is_saved {
        text += "The mix was not saved, since this result is worse.\n";
    }
    text += "The search ended at\n";
    for scale in tuned.mix.settings() {
        text += &format!("  --scale {}", shell_word(&scale));
    }

    let json = json!({
        "loss": tuned.mean_of(|set| tuned.mix.losses[&set.name]),
        "scales": tuned.mix.settings(),
        "held_out": {"rows": tuned.held_out_rows(), "before": tuned.before(), "after": tuned.after()},
        "sets": sets_json(&tuned, &losses),
        "trials": tuned.trials,
        "saved": is_saved,
    });
    output.result(&json, text)
}

/// The file of `--save` or `--save-as`.
fn save_target(args: &Args, session: &Session) -> Result<Option<SaveTarget>> {
    let experiment = &session.experiment;
    if let Some(text) = &args.save_as {
        let name = MixName::parse(text)?;
        name.ensure_free_in(&session.mix)?;
        let file = experiment.named_mixes().file(&name);
        return Ok(Some(SaveTarget { root: root_of(&file).into(), file }));
    }
    if args.save {
        return Ok(Some(SaveTarget { file: experiment.mix_file(), root: experiment.root.clone() }));
    }
    Ok(None)
}

/// Takes every step of the search, and shows the best mix so far.
fn run_to_end(search: &mut Tuning, output: &Output) -> Result<TuneResult> {
    let bar = output.bar("tuning", "{pos} trials");
    let mut decoder = SharedDecoder::default();
    let mut never_pause = || Ok(());
    loop {
        if let Some(result) = search.step(&mut decoder, &mut never_pause)? {
            return Ok(result);
        }

        let best = one_line(&search.best().settings().join(" "));
        bar.set_position(search.trials() as u64);
        match search.time_left() {
            Some(time) => bar.set_message(format!("about {} left  {best}", duration(time))),
            None => bar.set_message(best),
        }
    }
}

/// The model's loss on the whole of each set, in the order of `sets`.
fn losses_on_all_rows(
    adapted: &AdaptedModel,
    sets: &[TuningSet],
    batch_size: usize,
    output: &Output,
) -> Result<Vec<f64>> {
    let mut losses = Vec::new();
    for set in sets {
        let evaluation = Evaluation::new(adapted.runner(), &set.whole.rows, Scope::Loss, batch_size);
        let outcomes = evaluation.judged_by(set.criterion()).run_to_end(output)?;
        // This ends any reward programs that have judged the set.
        let mut never_pause = || Ok(());
        set.criterion().finish(&mut never_pause)?;
        losses.push(judged_loss(&outcomes));
    }
    Ok(losses)
}

/// Each set's figures from the search, with its loss on all rows added.
fn sets_json(tuned: &TuneResult, losses: &[f64]) -> Value {
    let mut sets = json!(tuned.sets);
    for (index, &loss) in losses.iter().enumerate() {
        sets[index]["loss"] = loss.into();
    }
    sets
}

/// The sets that `--data` names, or else those that the Mixer tunes on.
fn load_sets(args: &Args, list: &SetList, output: &Output) -> Result<Vec<TuningSet>> {
    let limits = RowLimits { searched: args.rows.get(), held_out: args.rows.get() };
    let mut loader = SetLoader::default();
    if args.data.is_empty() {
        let sets = load_tuning_sets(list, &mut loader, limits, output)?;
        if sets.is_empty() {
            bail!("there is no val split to search on: give `--data FILE`");
        }
        return Ok(sets);
    }

    let mut sets: Vec<TuningSet> = Vec::new();
    for flag in &args.data {
        let given = NamedPath::parse(flag);
        let mut set = list.find(given.path.as_ref())?;
        if let Some(name) = given.name {
            set.name = name;
        }
        if sets.iter().any(|earlier| earlier.name == set.name) {
            bail!("two sets are named {}; `--data NAME=PATH` gives one another name", quote(&set.name));
        }

        let Some(loaded) = TuningSet::load(&set, list, &mut loader, limits, output)? else {
            bail!("there are no {} rows to search on", set.name);
        };
        sets.push(loaded);
    }
    Ok(sets)
}

/// The mix with the weights of these `--weight` flags.
fn with_weights(mix: &Mix, flags: &[String], sets: &[TuningSet]) -> Result<Mix> {
    let mut mix = mix.clone();
    for flag in flags {
        let Some((name, weight)) = flag.rsplit_once('=') else {
            bail!("{} is not NAME=WEIGHT", quote(flag));
        };
        if !sets.iter().any(|set| set.name == name) {
            let names = sets.iter().map(|set| &set.name);
            return Err(input_error!("no set is named {}", quote(name)).with_candidates(name, names));
        }
        mix.set_weight(name, weight)?;
    }
    Ok(mix)
}
