//! `loradeck eval`: computes a mix's loss on a dataset, and with `--generate` also the metrics of its replies.
//! `--drift` adds what the mix does to general prompts.

use std::path::PathBuf;

use serde_json::Value;

use super::{
    args::MixArgs,
    eval_general::general_report,
    eval_report::{Report, report},
    output::Output,
    reply_file::{REPLY_COLUMNS, reply_values},
    row_file::{RowFile, RowWriter},
    schema_file::SchemaArg,
};
use crate::{
    config::Mix,
    data::{Dataset, Record, Split},
    error::{ErrorKind, Result, bail},
    eval::{
        CheckedSet, Criterion, Evaluation, Generated, Judge, NamedSet, Outcome, Quantity, REASONING_TOKENS, Scope,
        SetList, SetLoader, SetScores,
    },
    files::file_name,
    infer::LossSum,
    report::{Reporter, Silent},
    session::Session,
    text::display_path,
};

/// Score the model with its adapters: the loss, and with --generate its replies
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  loradeck eval mine --generate --base --out results.csv\n  \
                  loradeck eval mine --adapter a=runs/one --adapter b=runs/two --scale a=0.6 --scale 'b:*.mlp.*=0'")]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
    /// The rows to score: a file, an experiment, a split or a set's name [default: the test split, else val]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Which sheet to read, if --data is a workbook with several
    #[arg(long, value_name = "NAME", requires = "data")]
    sheet: Option<String>,
    /// Also generate each reply, for exact_match, chrf, wer and length, and for the metrics of labels, JSON or tool calls
    #[arg(long)]
    generate: bool,
    /// Also measure the drift from the base model, and the length of the replies, on built-in general prompts
    #[arg(long)]
    drift: bool,
    #[command(flatten)]
    schema_arg: SchemaArg,
    /// How many tokens longer a generated reply may be for its reasoning
    #[arg(long, value_name = "N", default_value_t = REASONING_TOKENS)]
    reasoning_tokens: usize,
    /// Leave out the rewards of a GRPO run and `eval_rewards`, and start no reward program
    #[arg(long)]
    no_rewards: bool,
    /// Also score the base model, and give each difference with its confidence interval
    #[arg(long)]
    base: bool,
    /// A new .jsonl, .csv or .tsv file for the rows with their `loss` and `reply`. With -, JSON Lines go to stdout
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn run(mut args: Args, output: &Output) -> Result<()> {
    args.generate |= args.schema_arg.schema.is_some();
    if args.mix_args.names_what_peft_loads() {
        // Such flags are for checking a loss against PEFT's, which knows of no system prompt. This override comes
        // first, so that the user's own `--set` wins.
        args.mix_args.experiment_args.overrides.set.insert(0, "system_prompt=null".into());
    }
    args.mix_args.in_session(output, |session| evaluate(&args, session, output))
}

fn evaluate(args: &Args, session: &Session, output: &Output) -> Result<()> {
    let list = session.sets()?;
    let mut loader = SetLoader::default();
    let Some((named, set)) = load_set(args, &list, &mut loader, output)? else {
        let Report { json, text } = general_report(&session.load()?, &list, &general_quantities(args), output)?;
        return output.result(&json, text);
    };
    report_caveats(&set, &session.mix, output);
    let data = &set.rows.data;

    let mut criterion = list.objective_of(&named, data, output).criterion;
    if args.generate && !args.no_rewards {
        criterion = list.with_eval_rewards(criterion, data, output);
    }
    if args.no_rewards {
        criterion = criterion.without_rewards();
    }

    // A mistake in `--schema` or `--out` is found before any time is spent.
    let constraint = args.schema_arg.constraint(&set.rows.encoder)?;
    let out_file = args.out.as_deref().map(RowFile::check).transpose()?;
    let mut rows = Vec::new();
    if out_file.is_some() {
        data.read_again(&mut |row| rows.push(row.columns))?;
    }

    let scope = if args.generate { Scope::Everything } else { Scope::LossOfBothSides };
    let judge = if args.generate { loader.judge(&set.rows, &list, output) } else { Judge::of_losses() };
    let batch_size = session.experiment.train.eval_batch_size.get();
    let score = |runner| {
        let evaluation = Evaluation::new(runner, &set.rows, scope, batch_size)
            .judged_by(&criterion)
            .constrained_by(constraint.clone())
            .with_reasoning_tokens(args.reasoning_tokens);
        SetScores::compute(evaluation, &set.rows, &judge, output)
    };

    let mut adapted = session.load()?;
    let of_mix = score(adapted.runner())?;
    let mut general = None;
    if args.drift {
        output.clear_bar();
        general = Some(general_report(&adapted, &list, &general_quantities(args), output)?);
    }
    let mut of_base = None;
    if args.base {
        // An empty mix is the base model. It also gives any modules that a graph.yaml adds their initial values.
        adapted.apply(&Mix::default(), &Silent)?;
        output.clear_bar();
        of_base = Some(score(adapted.runner())?);
    }
    // This ends any reward programs. The closure is for other work during the wait, and a command has none.
    criterion.finish(&mut || Ok(()))?;
    let Report { mut json, mut text } = report(data, &of_mix, of_base.as_ref());
    if let Some(mut general) = general {
        json["drift"] = general.json["drift"].take();
        json["general"] = general.json["general"].take();
        text += &format!("\n\n{}", general.text);
    }

    if let Some(out_file) = out_file {
        let columns = added_columns(args, data, &criterion, &of_mix, of_base.as_ref());
        let column_names = columns.iter().map(|column| column.name.clone()).collect();
        let given: Vec<&Record> = rows.iter().collect();
        let mut writer = out_file.create(&given, column_names, output)?;
        write_rows(&mut writer, rows, &columns)?;

        let Some(path) = writer.finish()? else {
            // The rows have gone to stdout.
            output.note(text);
            return Ok(());
        };
        text += &format!("\nwrote the rows to {}", display_path(&path));
        json["path"] = path.to_string_lossy().into();
    }
    output.result(&json, text)
}

fn general_quantities(args: &Args) -> Vec<Quantity> {
    let mut quantities = vec![Quantity::Drift, Quantity::Length];
    if !args.no_rewards {
        quantities.push(Quantity::Reward);
    }
    quantities
}

/// The set that `--data` names, or else the test or the validation split. With none, only general prompts are measured.
fn load_set(
    args: &Args,
    list: &SetList,
    loader: &mut SetLoader,
    output: &Output,
) -> Result<Option<(NamedSet, CheckedSet)>> {
    if let Some(given) = &args.data {
        let mut set = list.find(given)?;
        set.source = set.source.and_then(|source| source.with_sheet(args.sheet.clone()));
        let loaded = loader.load(&set, list, output)?;
        return Ok(Some((set, loaded)));
    }

    for split in [Split::Test, Split::Val] {
        if let Some(set) = list.split(split)
            && let Some(loaded) = loader.load_if_present(set, list, output)?
        {
            return Ok(Some((set.clone(), loaded)));
        }
    }

    let has_no_data = list.split(Split::Train).is_none();
    let needs_rows = args.out.is_some() || args.schema_arg.schema.is_some();
    if (has_no_data || args.drift) && !needs_rows {
        return Ok(None);
    }
    bail!("there is no test or val split to score: give `--data FILE`")
}

/// Prints what the user should know of a set's rows before they trust a score on them.
pub fn report_caveats(set: &CheckedSet, mix: &Mix, output: &Output) {
    set.report_caveats(mix, output);

    let data = &set.rows.data;
    for warning in data.stats.warnings(&file_name(&data.path)) {
        output.warn(&warning);
    }
}

/// A column that `--out` adds to the rows.
struct AddedColumn {
    name: String,
    /// Its value in each row.
    values: Vec<Value>,
}

fn added_columns(
    args: &Args,
    data: &Dataset,
    criterion: &Criterion,
    of_mix: &SetScores,
    of_base: Option<&SetScores>,
) -> Vec<AddedColumn> {
    let has_pairs = data.rejected(0).is_some();

    let mut columns = Vec::new();
    for (prefix, scores) in [("", Some(of_mix)), ("base_", of_base)] {
        let Some(scores) = scores else { continue };
        let column = |name: &str, value_of: &dyn Fn(&Outcome) -> Value| AddedColumn {
            name: format!("{prefix}{name}"),
            values: scores.rows.iter().map(value_of).collect(),
        };

        columns.push(column("loss", &|outcome| outcome.loss.and_then(LossSum::mean).into()));
        if has_pairs {
            columns.push(column("rejected_loss", &|outcome| outcome.rejected_loss.and_then(LossSum::mean).into()));
        }
        match criterion {
            Criterion::Loss => {}
            Criterion::Preference(_) => {
                columns.push(column("reward_margin", &|outcome| outcome.verdict.map(|verdict| verdict.margin).into()));
            }
            Criterion::Teacher(_) => {
                columns.push(column("divergence", &|outcome| outcome.divergence.and_then(LossSum::mean).into()));
            }
            Criterion::Rewards(_) => columns.push(column("reward", &|outcome| outcome.reward().into())),
        }
        if args.generate {
            for name in REPLY_COLUMNS {
                columns.push(column(name, &|outcome| last_reply(outcome)[name].take()));
            }
        }
        if scores.rows.iter().any(|row| row.replies.len() > 1) {
            columns.push(column("earlier_replies", &earlier_replies));
        }
    }
    columns
}

/// A reply as an object, with the names of the columns.
fn reply_json(reply: &Generated) -> Value {
    let values = reply_values(&reply.parts, reply.finish_reason());
    REPLY_COLUMNS.into_iter().zip(values).collect()
}

/// It is null for a row that has nothing to score.
fn last_reply(outcome: &Outcome) -> Value {
    outcome.shown_replies().pop().map_or(Value::Null, reply_json)
}

fn earlier_replies(outcome: &Outcome) -> Value {
    let mut replies = outcome.shown_replies();
    replies.pop();
    replies.into_iter().map(reply_json).collect()
}

fn write_rows(writer: &mut RowWriter, rows: Vec<Record>, columns: &[AddedColumn]) -> Result<()> {
    for (index, row) in rows.into_iter().enumerate() {
        let added = columns.iter().map(|column| column.values[index].clone()).collect();
        match writer.write(row, added) {
            // Whatever was reading stdout has had enough.
            Err(error) if error.kind() == ErrorKind::Cancelled => break,
            written => written?,
        }
    }
    Ok(())
}
