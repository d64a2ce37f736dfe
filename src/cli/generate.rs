//! `loradeck generate`: generates a reply to one prompt, or to each row of a file, with the mix's adapters applied.

use std::{
    io::{Read, stdin},
    ops::ControlFlow,
    path::{Path, PathBuf},
    time::Instant,
};

use serde_json::json;

use super::{
    args::MixArgs,
    output::{Output, json_line},
    reply_file::{Destination, OpenDestination, reply_values},
    schema_file::SchemaArg,
};
use crate::{
    data::{Encoder, PromptRow, Reader, Record, ReplyParts, Tool, own_columns},
    error::{ErrorKind, Result, bail, input_error},
    files::absolute,
    infer::{AdaptedModel, Constraint, Finish, Reply, Request, Sampling, generate_in_order, generate_one},
    report::{ProgressReport, Reporter},
    session::Session,
    text::{display_path, plural, quote},
};

/// The most bytes that are read as a prompt from stdin.
const MAX_PROMPT_BYTES: u64 = 16 << 20;
/// The most tokens in a row's prompt, for a model that states no context length.
const MAX_PROMPT_TOKENS: usize = 32_768;
/// Memory is set aside for this many tokens of each reply. Few come near `--max-new-tokens`.
const EXPECTED_REPLY_TOKENS: usize = 256;

/// Generate a reply to a prompt, or to each row of a file
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  loradeck generate mine --prompt 'um hi'\n  loradeck generate mine --data tickets.csv --out replies.csv"
)]
#[command(group(clap::ArgGroup::new("input").required(true).multiple(true).args(["prompt", "field", "data"])))]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
    /// A user's turn, or raw text if the model has no chat template. With -, it is read from stdin
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The value of one of the fields of the adapter's `prompt_template`; it may be given several times
    #[arg(long, value_name = "NAME=TEXT")]
    field: Vec<String>,
    /// Rows to reply to, in any data format, with or without completions
    #[arg(long, value_name = "FILE", requires = "out", conflicts_with_all = ["prompt", "field"])]
    data: Option<PathBuf>,
    /// Which sheet to read, if --data is a workbook with several
    #[arg(long, value_name = "NAME", requires = "data")]
    sheet: Option<String>,
    /// A new .jsonl, .csv or .tsv file for those rows with their `reply`, or an interrupted one to continue. With -, JSON Lines go to stdout
    #[arg(long, value_name = "FILE", requires = "data", conflicts_with_all = ["prompt", "field"])]
    out: Option<PathBuf>,
    #[command(flatten)]
    schema_arg: SchemaArg,
    /// The most tokens in a reply, with its reasoning; the default is meant to end only one that repeats itself
    #[arg(long, value_name = "N", default_value_t = 4096)]
    max_new_tokens: usize,
    /// How random the sampling is; 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
    /// Sample from this many of the likeliest tokens; 0 is all
    #[arg(long, value_name = "N", default_value_t = 0)]
    top_k: usize,
    /// Sample from the likeliest tokens that together have this probability
    #[arg(long, default_value_t = 1.0)]
    top_p: f64,
    /// Leave out tokens that are less likely than this share of the likeliest
    #[arg(long, default_value_t = 0.0)]
    min_p: f64,
    /// Above 1, tokens that have occurred are less likely
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    repetition_penalty: f64,
    /// End a reply's content before this text; it may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// The seed for sampling; each further row takes the next number [default: the config's]
    #[arg(long)]
    seed: Option<u64>,
}

impl Args {
    fn sampling(&self, default_seed: u64) -> Sampling {
        let Self { max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty, .. } = *self;
        let seed = self.seed.unwrap_or(default_seed);
        // `greedy` fills in the settings that have no flag. Its argument is `max_new_tokens`, which is replaced here.
        Sampling { max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed, ..Sampling::greedy(0) }
    }

    fn fields(&self) -> Result<Record> {
        let mut fields = Record::new();
        for text in &self.field {
            let Some((name, value)) = text.split_once('=') else { bail!("--field: {} is not NAME=TEXT", quote(text)) };
            if fields.insert(name.into(), value.into()).is_some() {
                bail!("--field: {} is given twice", quote(name));
            }
        }
        Ok(fields)
    }

    /// The settings that all the requests share, with no prompt yet.
    fn request(&self, session: &Session, adapted: &AdaptedModel, encoder: &Encoder) -> Request {
        let sampling = self.sampling(session.experiment.train.seed);
        let mut request = Request::new(Vec::new(), adapted.runner().attached, &encoder.stops, sampling);
        request.stop_texts = self.stop.clone();
        request.expected_tokens = Some(EXPECTED_REPLY_TOKENS);
        request
    }
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let flag_name = |field: &str| format!("--{}", field.replace('_', "-"));
    // The flags are checked before the config is loaded, and the check does not depend on the seed.
    let any_seed = 0;
    args.sampling(any_seed).validate(flag_name).map_err(|error| input_error!("{error}"))?;

    args.mix_args.in_session(output, |session| generate(&args, session, output))
}

fn generate(args: &Args, session: &Session, output: &Output) -> Result<()> {
    if let Some(data) = &args.data
        && let Some(out) = &args.out
    {
        return reply_to_rows(args, &absolute(data), out, session, output);
    }

    match args.prompt.as_deref().unwrap_or_default() {
        "-" => reply_to_prompt(args, &prompt_from_stdin()?, session, output),
        prompt => reply_to_prompt(args, prompt, session, output),
    }
}

/// All of stdin, without a byte order mark or the line break that ends it.
fn prompt_from_stdin() -> Result<String> {
    let mut text = String::new();
    // One byte more than the limit is read, to tell whether there is too much.
    let read = stdin().take(MAX_PROMPT_BYTES + 1).read_to_string(&mut text);
    let length = read.map_err(|error| input_error!("cannot read the prompt from stdin: {error}"))?;
    if length as u64 > MAX_PROMPT_BYTES {
        bail!("the prompt is larger than the limit of {} MiB", MAX_PROMPT_BYTES >> 20);
    }

    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

fn reply_to_prompt(args: &Args, prompt: &str, session: &Session, output: &Output) -> Result<()> {
    let encoder = session.encoder()?;
    let prompt_ids = encoder.prompt(prompt, &args.fields()?)?;
    let constraint = args.schema_arg.constraint(&encoder)?;
    let adapted = session.load()?;

    let start = Instant::now();
    let template = args.request(session, &adapted, &encoder);
    let request = prompted_request(&template, prompt_ids, Vec::new(), &encoder, constraint.as_ref())?;
    let reply = generate_one(&adapted.model, request, output)?;
    let is_cut = reply.finish == Finish::Length;
    if is_cut {
        let tokens = plural(reply.ids.len(), "token");
        let is_at_limit = reply.ids.len() == args.max_new_tokens;
        let cause = if is_at_limit { "by `--max-new-tokens`" } else { "where the model's context is full" };
        output.warn(&format!("the reply is cut after {tokens}, {cause}"));
    }

    let seconds = start.elapsed().as_secs_f64();
    let printed = printed_text(&reply.parts, output)?;
    let json = json!({
        "text": reply.parts.content,
        "reasoning": reply.parts.reasoning,
        "tool_calls": reply.parts.tool_calls,
        "finish_reason": reply.finish.reason(&reply.parts),
        "token_ids": reply.ids,
        "cut": is_cut,
        "seconds": seconds,
    });
    output.exact_result(&json, &printed)
}

/// The request for the reply to one prompt, which offers these `tools`, with the settings of `template`.
fn prompted_request(
    template: &Request,
    prompt: Vec<u32>,
    tools: Vec<Tool>,
    encoder: &Encoder,
    constraint: Option<&Constraint>,
) -> Result<Request> {
    let mut request = Request { reader: encoder.reply_reader(&prompt), prompt, ..template.clone() };
    request.reader.set_tools(tools.into());
    if let Some(constraint) = constraint {
        request.constrain(constraint)?;
    }
    Ok(request)
}

/// A reply's content, or if it has none its calls. The user is told of calls that this leaves out, and why it is empty.
fn printed_text(parts: &ReplyParts, output: &Output) -> Result<String> {
    let has_content = !parts.content.trim().is_empty();
    if !parts.tool_calls.is_empty() {
        let calls = json_line(&parts.tool_calls)?;
        if !has_content {
            return Ok(calls);
        }
        output.note(format_args!("the reply also calls {}", calls.trim_end()));
    } else if parts.is_only_reasoning() {
        output.warn("the reply ended within its reasoning, and has no content; `--json` shows the reasoning");
    } else if !has_content {
        output.note("the reply is empty");
    }
    Ok(parts.content.clone())
}

/// Reads every row first, so that a bad one is found before any time is spent.
fn read_rows(
    data: &Path,
    reader: &Reader,
    session: &Session,
    encoder: &Encoder,
    output: &Output,
) -> Result<Vec<PromptRow>> {
    let max_tokens = session.model.context().unwrap_or(MAX_PROMPT_TOKENS);

    let mut rows = Vec::new();
    reader.read_prompts(data, encoder, max_tokens, &mut |row, share| {
        match row {
            Ok(row) => rows.push(row),
            Err(error) if reader.skips => output.warn(&format!("skipped {}", error.headline())),
            Err(error) => return Err(error),
        }
        output.progress(ProgressReport::share("reading the rows".into(), share))?;
        Ok(ControlFlow::Continue(()))
    })?;

    if rows.is_empty() {
        bail!("{} has no rows", display_path(data));
    }
    Ok(rows)
}

/// Counts of the replies so far.
#[derive(Default)]
struct Totals {
    rows: usize,
    tokens: usize,
    /// The replies that did not end by themselves.
    cut: usize,
    /// The replies that ended within their reasoning.
    unanswered: usize,
}

impl Totals {
    fn add(&mut self, reply: &Reply) {
        self.rows += 1;
        self.tokens += reply.ids.len();
        if reply.finish == Finish::Length {
            self.cut += 1;
        }
        if reply.parts.is_only_reasoning() {
            self.unanswered += 1;
        }
    }
}

fn reply_to_rows(args: &Args, data: &Path, out: &Path, session: &Session, output: &Output) -> Result<()> {
    let destination = Destination::at(out)?;

    let prompted = session.prompted()?;
    let encoder = prompted.encoder(&session.model.tokenizer)?;
    let schema = args.schema_arg.read()?;
    let constraint = schema.as_ref().map(|file| file.constraint(&encoder)).transpose()?;
    let config = prompted.experiment.config_for_new_rows();
    // With no `columns`, a row's prompt is a message, which the encoder puts into the adapter's template.
    if config.columns.is_some() {
        prompted.ensure_rows_fit()?;
    }
    let columns = config.columns.clone().or_else(|| own_columns(&prompted.experiment));
    let reader = Reader { columns, ..Reader::new(&config) }.with_sheet(data, args.sheet.as_deref())?;
    let rows = read_rows(data, &reader, session, &encoder, output)?;
    let adapted = session.load()?;
    let template = args.request(session, &adapted, &encoder);
    let OpenDestination { mut writer, kept_rows, marker } =
        destination.open(&rows, &adapted, &template, schema.as_ref(), output)?;

    let bar = output.counter("generating", rows.len() - kept_rows);
    let numbered_rows = rows.into_iter().zip(0..).skip(kept_rows);
    let requests = numbered_rows.map(|(row, index)| {
        let mut request = prompted_request(&template, row.prompt, row.tools, &encoder, constraint.as_ref())?;
        // Each row has a seed of its own.
        request.sampling.seed = request.sampling.seed.wrapping_add(index);
        Ok((row.columns, request))
    });

    let start = Instant::now();
    let mut totals = Totals::default();
    let mut never_pause = || Ok(());
    let outcome = generate_in_order(&adapted.model, requests, &mut never_pause, &mut |columns, reply| {
        let reply = reply?;
        totals.add(&reply);
        writer.write(columns, reply_values(&reply.parts, reply.finish.reason(&reply.parts)))?;
        bar.set_position(totals.rows as u64);
        Ok(())
    });
    match outcome {
        // Whatever was reading stdout has had enough.
        Err(error) if error.kind() == ErrorKind::Cancelled => return Ok(()),
        outcome => outcome?,
    }
    let seconds = start.elapsed().as_secs_f64();

    let Totals { rows: new_rows, tokens, cut, unanswered } = totals;
    if cut > 0 {
        let limit = args.max_new_tokens;
        output.warn(&format!("{cut} of the replies did not end within `--max-new-tokens`, {limit}, or the context"));
    }
    if unanswered > 0 {
        output.warn(&format!("{unanswered} of the replies ended within their reasoning, and have no content"));
    }
    let Some(path) = writer.finish()? else { return Ok(()) };
    // The marker is the file `OUT.unfinished`, which lets a later command continue the replies.
    if let Some(marker) = marker {
        marker.remove()?;
    }

    let rows = kept_rows + new_rows;
    let speed = tokens as f64 / seconds;
    let text = format!("wrote {} to {}, at {speed:.0} tokens a second", plural(rows, "row"), display_path(&path));
    let json =
        json!({"path": path, "rows": rows, "kept_rows": kept_rows, "tokens": tokens, "cut": cut, "seconds": seconds});
    output.result(&json, text)
}
