//! `loradeck eval`: computes a mix's loss on a dataset, and with `--generate` also the text metrics of its replies.

use std::path::PathBuf;

use serde::Serialize;

use super::{args::MixArgs, output::Output, session::Session};
use crate::{
    data::Split,
    error::{Error, Result, input_error},
    infer::{Scores, TextMetrics},
};

/// Score a mix: the loss per trained token
#[derive(clap::Args)]
#[command(after_help = "Example:\n  loradeck eval mine --adapter a=runs/one --adapter b=runs/two \
                  --scale a=0.6 --scale 'b:*.mlp.*=0'")]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
    /// The rows to score [default: the test split, else val]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Also generate each reply, for exact_match, chrf and wer
    #[arg(long)]
    generate: bool,
}

/// The result as `--json` prints it.
#[derive(Serialize)]
struct Evaluation {
    #[serde(flatten)]
    scores: Scores,
    #[serde(flatten)]
    metrics: Option<TextMetrics>,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    Session::with_mix(&args.mix_args, output, |session| {
        let encoder = session.encoder()?;
        let data = session.load_dataset(args.data.as_deref(), &[Split::Test, Split::Val], &encoder)?;
        let data = data.ok_or_else(|| input_error!("there is no test or val split to score: give `--data FILE`"))?;
        let deck = session.load_deck()?;
        let all_rows = (0..data.len()).collect::<Vec<_>>();
        let batch_size = session.experiment.train.eval_batch_size.get();
        let scores = deck.runner().score(
            &data,
            &all_rows,
            batch_size,
            &mut || Ok(()),
            &mut output.counter("scoring", data.len()),
        )?;
        if !scores.loss.is_finite() {
            return Err(Error::failure(format!(
                "the loss is {}: at these scales the model's output is not finite",
                scores.loss
            )));
        }
        let generate = || {
            TextMetrics::generate(
                deck.runner(),
                &encoder,
                &data,
                &mut || Ok(()),
                &mut output.counter("generating", data.len()),
            )
        };
        let metrics = args.generate.then(generate).transpose()?;
        let mut text = format!("loss {:.4} over {} trained tokens in {}", scores.loss, scores.tokens, data.describe());
        text.extend(metrics.map(|TextMetrics { exact_match, chrf, wer }| {
            format!("\nexact_match {exact_match:.3}  chrf {chrf:.2}  wer {wer:.3}")
        }));
        output.result(&Evaluation { scores, metrics }, text)
    })
}
