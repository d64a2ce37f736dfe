//! `loradeck tune`: searches for the best adapter scales, and prints them as `--scale` flags.
//!
//! The search uses a limited number of rows. With no goal, the best mix's loss is then computed on all of them.

use std::num::NonZeroUsize;

use serde_json::{Value, json};

use super::{args::MixArgs, eval::report_caveats, output::Output};
use crate::{
    config::{Mix, MixName, root_of},
    error::{Result, bail, input_error},
    eval::{
        Evaluation, Goal, LossReport, SaveTarget, Scope, SetList, SetLoader, TuneReport, TuneResult, Tuning,
        TuningOptions, TuningSet, judged_loss, load_tuning_sets, save_unless_worse,
    },
    infer::{AdaptedModel, SharedDecoder},
    session::{NamedPath, Session},
    text::{duration, one_line, quote, shell_word},
};

/// Search for the adapters' scales that give the lowest loss, or that meet a goal
#[derive(clap::Args)]
#[command(
    after_help = "It reports on rows that it did not search on: a set's test split, or else every fifth row.\n\n\
    Examples:\n  loradeck tune mine --adapter runs/one --adapter ../tickets/runs/two --data val --data ../tickets --weight tickets=2\n  \
    loradeck tune mine --goal 'min length, keep 95% of metric' --save-as short"
)]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
    /// What to search for, such as 'max accuracy, drift <= 0.1': a `min X` or `max X`, and limits `X <= N`, `X >= N` or
    /// `keep N% of X`. X is [SET.]loss, metric, length, reward or drift [default: the lowest loss]
    #[arg(long)]
    goal: Option<String>,
    /// A set to search on: a file, an experiment, a split or a set's name. It may be given several times [default: the
    /// val split, the sets of the config and the mix, and the experiments that trained the adapters]
    #[arg(long, value_name = "[NAME=]PATH")]
    data: Vec<String>,
    /// How much a set counts in the mean; the default is 1
    #[arg(long, value_name = "NAME=WEIGHT")]
    weight: Vec<String>,
    /// Search on at most this many rows of each set [default: 32, or 128 on a GPU]
    #[arg(long, value_name = "N")]
    rows: Option<NonZeroUsize>,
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
    let goal = args.goal.as_deref().map(str::parse::<Goal>).transpose().map_err(|error| error.within("--goal"))?;
    let options = TuningOptions { goal, rows: args.rows.map(usize::from), layer_groups: args.layers.map(usize::from) };
    args.mix_args.in_session(output, |session| tune(&args, options, session, output))
}

fn tune(args: &Args, options: TuningOptions, session: &Session, output: &Output) -> Result<()> {
    let save_to = save_target(args, session)?;
    let list = session.sets()?;
    let mut loader = SetLoader::default();
    let sets = load_sets(args, &list, &mut loader, output)?;
    for set in sets.iter().flat_map(TuningSet::checked_sets) {
        report_caveats(set, &session.mix, output);
    }
    let starting_mix = with_weights(&session.mix, &args.weight, &sets).map_err(|error| error.within("--weight"))?;

    let mut adapted = session.load_to_tune()?;
    adapted.apply(&starting_mix, output)?;
    let mut search = Tuning::new(adapted.clone(), sets.clone(), options, &loader, &list)?;
    let mut tuned = run_to_end(&mut search, output)?;
    tuned.warn(output);

    let mut text = format!("{}\n{tuned}\n", tuned.title());
    let mut json = match &tuned.report {
        TuneReport::Goal(report) => json!({"figures": report.figures}),
        TuneReport::Losses(report) => {
            adapted.apply(&tuned.mix, output)?;
            for set in sets.iter().filter(|set| report.sets.iter().any(|reported| reported.name == set.name)) {
                let loss = loss_on_all_rows(&adapted, set, session.experiment.train.eval_batch_size.get(), output)?;
                text += &format!("{}: the loss on all {} is {loss:.4}.\n", set.name, set.whole.rows.data.describe());
                // It goes into the mix before that is saved, since mix.yaml keeps a record of the losses.
                tuned.mix.losses.insert(set.name.clone(), loss);
            }
            losses_json(report, &tuned.mix)
        }
    };

    let is_saved = match &save_to {
        Some(target) => save_unless_worse(&tuned, &search, &adapted, target, output)?,
        None => false,
    };
    if save_to.is_some() && !is_saved {
        text += "The mix was not saved, since this result is worse.\n";
    }
    text += &format!("The search ended at\n  {}", scale_flags(&tuned.mix));

    json["scales"] = tuned.mix.settings().into();
    json["trials"] = tuned.trials.into();
    json["saved"] = is_saved.into();
    output.result(&json, text)
}

fn scale_flags(mix: &Mix) -> String {
    let flags: Vec<_> = mix.settings().iter().map(|scale| format!("--scale {}", shell_word(scale))).collect();
    flags.join(" ")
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

/// Takes every step of the search. Each best mix gets a line, so that the last is in view if the command is stopped.
fn run_to_end(search: &mut Tuning, output: &Output) -> Result<TuneResult> {
    let bar = output.bar("tuning", "{pos} trials");
    let mut decoder = SharedDecoder::default();
    let mut never_pause = || Ok(());
    let mut shown = None;
    loop {
        if let Some(result) = search.step(&mut decoder, &mut never_pause)? {
            return Ok(result);
        }

        if let Some(best) = search.best()
            && shown.as_ref() != Some(best)
            && let Some(figures) = search.best_figures()
        {
            output.note(one_line(&format!("best so far: {}  ({figures})", scale_flags(best))));
            shown = Some(best.clone());
        }
        bar.set_position(search.trials() as u64);
        if let Some(time) = search.time_left() {
            bar.set_message(format!("about {} left", duration(time)));
        }
    }
}

/// The model's loss on the whole of a set.
fn loss_on_all_rows(adapted: &AdaptedModel, set: &TuningSet, batch_size: usize, output: &Output) -> Result<f64> {
    let evaluation = Evaluation::new(adapted.runner(), &set.whole.rows, Scope::Loss, batch_size);
    let outcomes = evaluation.judged_by(set.criterion()).run_to_end(output)?;

    // This ends any reward programs that have judged the set.
    let mut never_pause = || Ok(());
    set.criterion().finish(&mut never_pause)?;
    Ok(judged_loss(&outcomes))
}

/// The figures of a search with no goal. The tuned `mix` has each set's loss on all its rows.
fn losses_json(report: &LossReport, mix: &Mix) -> Value {
    let mut sets = json!(report.sets);
    for (index, set) in report.sets.iter().enumerate() {
        sets[index]["loss"] = mix.losses[&set.name].into();
    }
    json!({
        "loss": report.mean_of(|set| mix.losses[&set.name]),
        "held_out": {"rows": report.held_out_rows(), "before": report.before(), "after": report.after()},
        "sets": sets,
    })
}

/// The sets that `--data` names, or else those that the Mixer tunes on.
fn load_sets(args: &Args, list: &SetList, loader: &mut SetLoader, output: &Output) -> Result<Vec<TuningSet>> {
    if args.data.is_empty() {
        let sets = load_tuning_sets(list, loader, output)?;
        // A goal may need only the general prompts.
        if sets.is_empty() && args.goal.is_none() {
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

        let Some(loaded) = TuningSet::load(&set, list, loader, output)? else {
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
