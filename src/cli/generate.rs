//! `loradeck generate`: generates one reply to a prompt, with the mix's adapters applied.

use serde_json::json;

use super::{args::MixArgs, output::Output, session::Session};
use crate::{
    error::{Result, bail},
    infer::Sampling,
    text::plural,
};

/// Generate a reply under a mix
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
    /// A user's turn, or raw text if the model has no chat template
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_new_tokens: usize,
    /// 0 is greedy
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
    /// Draw from the likeliest tokens that together have this probability
    #[arg(long, default_value_t = 1.0)]
    top_p: f64,
    /// For the draws [default: the config's]
    #[arg(long)]
    seed: Option<u64>,
}

pub fn run(Args { mix_args, prompt, max_new_tokens, temperature, top_p, seed }: Args, output: &Output) -> Result<()> {
    if !(0.0..f64::INFINITY).contains(&temperature) || !(f64::MIN_POSITIVE..=1.0).contains(&top_p) {
        bail!("`--temperature` is 0 or more, and `--top-p` is above 0 and at most 1");
    }
    Session::with_mix(&mix_args, output, |session| {
        let encoder = session.encoder()?;
        let prompt = encoder.prompt(&prompt)?;
        let deck = session.load_deck()?;
        let sampling =
            Sampling { max_new_tokens, temperature, top_p, seed: seed.unwrap_or(session.experiment.train.seed) };
        let mut on_token = output.counter("generating", max_new_tokens);
        let start = std::time::Instant::now();
        let ids = deck.reply(&prompt, &encoder.stops, &sampling, &mut on_token)?;
        let text = encoder.tokenizer.decode(&ids, false);
        if ids.len() < max_new_tokens && ids.last().is_none_or(|last| !encoder.stops.contains(last)) {
            output.note(format_args!(
                "the reply ends after {}, where the model's context is full",
                plural(ids.len(), "token")
            ));
        }
        let seconds = start.elapsed().as_secs_f64();
        output.result(&json!({"text": text, "token_ids": ids, "seconds": seconds}), &text)
    })
}
