//! `loradeck eval`: computes a mix's loss on a dataset, and with `--generate` also the metrics of its replies.

use std::path::PathBuf;

use serde_json::Value;

use super::{
    args::MixArgs,
    eval_report::{self, Evaluation},
    output::Output,
    row_file::{RowFile, RowWriter},
    session::Session,
    sets::{Rows, SetLoader},
};
use crate::{
    config::Mix,
    data::{Dataset, LoadedSet, Record, Split},
    error::{Error, ErrorKind, Result, input_error},
    eval::{Outcome, Tally, Task, score_batch},
    infer::{AdaptedModel, LossSum, Scores, reference_text},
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
    /// Also generate each reply, for exact_match, chrf and wer, and for the metrics of labels or JSON
    #[arg(long)]
    generate: bool,
    /// Also score the base model, and give each difference with its confidence interval
    #[arg(long)]
    base: bool,
    /// A new .jsonl, .csv or .tsv file for the rows with their `loss` and `reply`. With -, JSON Lines go to stdout
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    Session::with_mix(&args.mix_args, output, |session| {
        let loader = SetLoader::new(session)?;
        let default = (String::new(), Rows::Splits(vec![Split::Test, Split::Val]));
        let (name, rows) = args.data.as_deref().map_or(Ok(default), |given| loader.find(given))?;
        let set = loader.load(&name, &rows)?.ok_or_else(|| match args.data {
            Some(_) => input_error!("there are no {name} rows to score"),
            None => input_error!("there is no test or val split to score: give `--data FILE`"),
        })?;
        let data = &*set.data;
        let file = args.out.as_ref().map(|out| RowFile::check(out, &data.path)).transpose()?;
        let mut columns = Vec::new();
        if file.is_some() {
            data.read_again(&mut |row| columns.push(row.columns))?;
        }
        let mut adapted = session.load_deck()?;
        let batch_size = session.experiment.train.eval_batch_size.get();
        let own = evaluate(&adapted, &set, batch_size, args.generate, output)?;
        let base = args.base.then(|| {
            adapted.apply(&Mix::default(), output)?;
            output.clear_bar();
            evaluate(&adapted, &set, batch_size, args.generate, output)
        });
        let base = base.transpose()?;
        let (mut value, mut text) = eval_report::report(data, &own, base.as_ref());
        if let Some(file) = file {
            let own_columns = [("loss", true), ("rejected_loss", data.rejected(0).is_some()), ("reply", args.generate)];
            let names =
                |prefix: &str| own_columns.map(|(name, is_written)| is_written.then(|| format!("{prefix}{name}")));
            let added =
                names("").into_iter().chain(names("base_").into_iter().filter(|_| args.base)).flatten().collect();
            let mut writer = file.create(columns.iter(), added, output)?;
            match write_rows(
                &mut writer,
                columns,
                [Some(&own), base.as_ref()],
                own_columns.map(|(_, is_written)| is_written),
            ) {
                // Whatever was reading stdout has had enough.
                Err(error) if error.kind() == ErrorKind::Cancelled => {}
                written => written?,
            }
            let Some(path) = writer.finish()? else {
                output.note(text);
                return Ok(());
            };
            text += &format!("\nwrote the rows to {}", crate::text::display_path(&path));
            value["path"] = path.to_string_lossy().into();
        }
        output.result(&value, text)
    })
}

fn evaluate(
    adapted: &AdaptedModel,
    set: &LoadedSet,
    batch_size: usize,
    generate: bool,
    output: &Output,
) -> Result<Evaluation> {
    let (data, runner): (&Dataset, _) = (&set.data, adapted.runner());
    let all: Vec<_> = (0..data.len()).collect();
    let (mut on_progress, mut outcomes) = (output.counter("scoring", data.len()), Vec::new());
    for batch in all.chunks(batch_size) {
        outcomes.extend(score_batch(&runner, data, batch, &mut || Ok(()))?);
        on_progress(outcomes.len());
    }
    let row_losses = LossSum::by_row(data, outcomes.iter().map(|outcome| outcome.loss.unwrap_or_default()).enumerate());
    let scores = Scores::of(data, &row_losses);
    if !scores.loss.is_finite() {
        let loss = scores.loss;
        return Err(Error::failure(format!("the loss is {loss}: at these scales the model's output is not finite")));
    }
    if generate {
        let mut on_progress = output.counter("generating", data.len());
        runner.reply_to_all(&set.encoder, data, &mut || Ok(()), &mut |index, reply| {
            outcomes[index].reply = Some(reply);
            on_progress(index + 1);
        })?;
    }
    let reference = |&index| if generate { reference_text(&set.encoder, data.sequence(index)) } else { String::new() };
    let references: Vec<_> = all.iter().map(reference).collect();
    let mut tally = Tally::new(&Task::of(&Vec::from_iter(references.iter().map(String::as_str)), std::iter::empty()));
    let mut rows: Vec<_> =
        row_losses.into_iter().map(|loss| Outcome { loss: Some(loss), ..Outcome::default() }).collect();
    for (index, outcome) in outcomes.into_iter().enumerate() {
        tally.add(&references[index], &outcome);
        let row = &mut rows[data.row_of(index)];
        (row.reply, row.rejected_loss) = (outcome.reply, outcome.rejected_loss);
    }
    Ok(Evaluation { scores, tally, rows })
}

fn write_rows(
    writer: &mut RowWriter,
    rows: Vec<Record>,
    models: [Option<&Evaluation>; 2],
    are_written: [bool; 3],
) -> Result<()> {
    rows.into_iter().enumerate().try_for_each(|(index, row)| {
        let added = models.iter().flatten().flat_map(|model| {
            let Outcome { loss, rejected_loss, reply } = &model.rows[index];
            let values: [Value; 3] = [
                loss.and_then(LossSum::mean).into(),
                rejected_loss.and_then(LossSum::mean).into(),
                reply.clone().into(),
            ];
            values.into_iter().zip(are_written).filter_map(|(value, is_written)| is_written.then_some(value))
        });
        writer.write(row, added.collect())
    })
}
