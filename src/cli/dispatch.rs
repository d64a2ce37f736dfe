//! The program's entry point: parses the command line, runs the command, and turns its outcome into an exit status.
//!
//! Bad input exits with 2, and any other error with 1.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};

use super::{
    attach, check, doctor, eval,
    exit::{BAD_INPUT_STATUS, Exit, FAILURE_STATUS},
    export, generate, graph, init,
    output::{Output, ResultFormat},
    prepare, queue, runs, serve, signals, stop, sweep, targets, train, tune, workbench,
};
use crate::{
    engine::{ChildError, Socket, Worker},
    error::{ErrorKind, Result, input_error},
    text::quote,
    train::ranks,
};

const EXAMPLES: &str = "\
Examples:
  loradeck                                  open the workbench here, or on the demo
  loradeck init mine --data pairs.csv       write an experiment for your own rows
  loradeck check mine                       see what would be trained
  loradeck train mine --set lora.r=8        train with no screen
  loradeck generate mine --prompt 'um hi'   try the newest run's adapter
  loradeck serve mine                       serve it over OpenAI's API
  loradeck --model M --adapter a=DIR        try adapters, with no training
  loradeck export mine --format gguf --out mine.gguf";

/// A terminal workbench for LoRA fine-tuning. With no command, opens the workbench.
#[derive(Parser)]
#[command(name = "loradeck", version, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    workbench: workbench::Args,
    /// Print the result as one JSON object on stdout, and any messages on stderr
    #[arg(long, global = true)]
    json: bool,
    /// For a child of another loradeck process
    #[arg(long = ChildError::FLAG, global = true, hide = true)]
    reports_to_parent: bool,
}

#[derive(Subcommand)]
enum Command {
    Init(init::Args),
    Check(check::Args),
    Prepare(prepare::Args),
    Train(train::Args),
    Resume(train::ResumeArgs),
    Attach(attach::Args),
    Stop(stop::Args),
    Runs(runs::Args),
    Sweep(sweep::Args),
    Queue(queue::Args),
    Graph(graph::Args),
    Targets(targets::Args),
    Eval(eval::Args),
    Generate(generate::Args),
    Serve(serve::Args),
    Tune(tune::Args),
    Export(export::Args),
    Doctor(doctor::Args),
    /// Print a config file's JSON Schema, for editors
    Schema {
        /// Which config file
        #[arg(default_value = "train", value_parser = ["train", "data", "inject", "graph", "mix"])]
        file: String,
    },
    /// Print completions for a shell
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
    /// What the workbench starts
    #[command(hide = true)]
    Worker {
        socket: PathBuf,
    },
}

impl Command {
    /// Whether it decides by itself what a signal does.
    fn catches_signals(&self) -> bool {
        let trains = matches!(self, Self::Train(_) | Self::Resume(_) | Self::Sweep(_) | Self::Queue(_));
        trains || matches!(self, Self::Attach(_) | Self::Worker { .. })
    }
}

/// Runs the `loradeck` program. It is public only for the binary to call.
#[doc(hidden)]
pub fn main() -> ExitCode {
    // If a CUDA build is installed and can start, this process becomes that program, and the call does not return.
    crate::model::device::cuda_build::hand_over();
    // The allocator is told to keep freed memory, which the next training step would otherwise fault in again.
    crate::ops::keep_heap();
    if let Err(error) = refuse_mistyped_command() {
        Output::new(ResultFormat::Text).error(&error);
        return BAD_INPUT_STATUS.into();
    }

    let cli = Cli::parse();
    let output = Output::new(if cli.json { ResultFormat::Json } else { ResultFormat::Text });
    let reports_to_parent = cli.reports_to_parent;

    match run(cli, &output) {
        Ok(exit) => {
            // This shuts MPI down, if it is in use. Given a status, as below, it aborts the other ranks too.
            ranks::leave(None);
            exit.status().into()
        }
        Err(error) => {
            output.error(&error);
            // The parent reads the error as JSON from this process's stdout.
            if reports_to_parent && let Ok(line) = serde_json::to_string(&error) {
                let _ = output.write_stdout(&format!("{line}\n"));
            }

            let status = if error.kind() == ErrorKind::Input { BAD_INPUT_STATUS } else { FAILURE_STATUS };
            ranks::leave(Some(status));
            status.into()
        }
    }
}

/// Fails if the first argument is a plain word that is neither a command nor an existing path. Left to clap, a typo such
/// as `chek` would be taken for the path of a config.
fn refuse_mistyped_command() -> Result<()> {
    let first_argument = std::env::args_os().nth(1).unwrap_or_default();
    let Some(word) = first_argument.to_str() else { return Ok(()) };
    let is_plain_word = !word.is_empty() && word.chars().all(char::is_alphabetic);
    // `help` is a command too, but clap adds it only when it parses.
    if !is_plain_word || word == "help" {
        return Ok(());
    }

    let cli = Cli::command();
    if cli.find_subcommand(word).is_some() || Path::new(word).exists() {
        return Ok(());
    }

    let commands = cli.get_subcommands().filter(|command| !command.is_hide_set()).map(clap::Command::get_name);
    let error = input_error!("{} is not a command, or a file or folder here", quote(word));
    Err(error.with_candidates(word, commands))
}

fn run(cli: Cli, output: &Output) -> Result<Exit> {
    let Some(command) = cli.command else {
        return workbench::run(cli.workbench, output);
    };

    if !command.catches_signals() {
        signals::clean_up_on_signal()?;
    }

    match command {
        // These decide their own exit status.
        Command::Attach(args) => return attach::run(args, output),
        Command::Train(args) => return train::run(args, output),
        Command::Resume(args) => return train::resume(args, output),
        Command::Sweep(args) => return sweep::run(args, output),
        Command::Queue(args) => return queue::run(args, output),
        Command::Doctor(args) => return doctor::run(args, output),
        Command::Worker { socket } => return Worker::serve(Socket(socket)).map(Exit::Signal),

        Command::Init(args) => init::run(args, output)?,
        Command::Check(args) => check::run(args, output)?,
        Command::Prepare(args) => prepare::run(args, output)?,
        Command::Stop(args) => stop::run(args, output)?,
        Command::Runs(args) => runs::run(args, output)?,
        Command::Graph(args) => graph::run(args, output)?,
        Command::Targets(args) => targets::run(args, output)?,
        Command::Eval(args) => eval::run(args, output)?,
        Command::Generate(args) => generate::run(args, output)?,
        Command::Serve(args) => serve::run(args, output)?,
        Command::Tune(args) => tune::run(args, output)?,
        Command::Export(args) => export::run(args, output)?,
        Command::Schema { file } => print_schema(&file, output)?,
        Command::Completions { shell } => print_completions(shell, output)?,
    }
    Ok(Exit::Success)
}

fn print_schema(file: &str, output: &Output) -> Result<()> {
    output.document(&crate::config::schema(file)?)
}

fn print_completions(shell: clap_complete::Shell, output: &Output) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "loradeck", &mut script);

    let script = String::from_utf8_lossy(&script);
    output.exact_result(&serde_json::json!({"script": script}), &script)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_and_flag_has_help() {
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            assert!(command.get_about().is_some(), "{command}");
            for argument in command.get_arguments().filter(|argument| !argument.is_hide_set()) {
                assert!(argument.get_help().is_some(), "{} of {command}", argument.get_id());
            }
            commands.extend(command.get_subcommands().filter(|inner| !inner.is_hide_set()).cloned());
        }
    }
}
