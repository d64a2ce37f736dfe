//! `loradeck serve`: serves a mix over OpenAI's API until the process is ended.

use std::sync::{Arc, mpsc};

use serde_json::json;

use super::{args::MixArgs, output::Output};
use crate::{
    error::Result,
    infer::SharedDecoder,
    serve::{API_KEY_VARIABLE, Catalog, DEFAULT_PORT, LOOPBACK, Options, Server},
    session::{Session, StoredMix, encoders_of_parts, load_served_mixes, stored_mixes},
};

/// The most lines of the log that may wait for stderr.
const MAX_WAITING_LINES: usize = 4096;

/// Serve the model over OpenAI's API: with all its adapters, with each, with none, and with each named mix
#[derive(clap::Args)]
#[command(after_help = "Example:\n  loradeck serve mine --port 8000")]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
    /// The address to listen on. Any but a loopback address needs a key
    #[arg(long, default_value = LOOPBACK)]
    host: String,
    /// The port to listen on. With 0, a free one is taken
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// The bearer token that a request must have [default: $LORADECK_API_KEY, else none]
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
}

pub fn run(Args { mix_args, host, port, api_key }: Args, output: &Output) -> Result<()> {
    let api_key = api_key.or_else(|| std::env::var(API_KEY_VARIABLE).ok());
    let options = Options { host, port, api_key };
    let is_model_only = mix_args.choice()?.is_model_only();
    mix_args.in_session(output, |session| {
        let stored = if is_model_only { Vec::new() } else { stored_mixes(&session.experiment) };
        serve(options, session, &stored, output)
    })
}

fn serve(options: Options, session: &Session, stored: &[StoredMix], output: &Output) -> Result<()> {
    // The port is bound first, so that a mistake in it is found before the model is loaded.
    let bound = options.bind()?;
    let encoder = Arc::new(session.encoder()?);
    let of_parts = encoders_of_parts(&session.mix, &session.experiment, &session.model.tokenizer);
    let adapted = session.load()?;
    let base = adapted.without_training(&session.experiment)?.model;
    let named = load_served_mixes(stored, &adapted, &session.experiment, output);
    let catalog = Catalog::new(&adapted, base, encoder, of_parts.into()).with_named_mixes(named.into());
    let models = catalog.names();

    let this_thread = std::thread::current();
    let wake_this_thread = move || this_thread.unpark();
    let mut server = Server::start(bound, Some(catalog), wake_this_thread, log_to_stderr(output.clone()))?;
    let text = format!("serving {} at {}; Ctrl-C stops it", models.join(", "), server.url);
    output.result(&json!({"url": server.url, "models": models}), text)?;

    // The server listens on a thread of its own, and wakes this one when a request arrives.
    let mut decoder = SharedDecoder::default();
    loop {
        server.take_arrivals();
        if server.is_busy() {
            server.step(&mut decoder)?;
        } else {
            std::thread::park();
        }
    }
}

/// Prints the log from a thread of its own. If nobody reads stderr, lines are lost, and the server goes on.
fn log_to_stderr(output: Output) -> impl Fn(&str) + Send + Sync + 'static {
    let (sender, lines) = mpsc::sync_channel::<String>(MAX_WAITING_LINES);
    std::thread::spawn(move || {
        for line in lines {
            output.note(line);
        }
    });

    move |line: &str| {
        let _ = sender.try_send(format!("{:.0} {line}", jiff::Timestamp::now()));
    }
}
