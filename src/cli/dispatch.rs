//! The program's entry point: parses the command line, runs the command, and turns its outcome into an exit status.
//!
//! Bad input exits with 2, and any other error with 1.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};

use super::{
    attach, check, doctor, eval, exit::Exit, export, generate, graph, init, output::Output, prepare, queue, runs,
    serve, stop, sweep, targets, train, tune, workbench,
};
use crate::{
    engine::{ChildError, Socket, Worker},
    error::{Error, ErrorKind, Result, input_error},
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

/// Runs the `loradeck` program. It is public only for the binary to call.
#[doc(hidden)]
pub fn main() -> ExitCode {
    crate::model::device::cuda_build::hand_over();
    crate::ops::keep_heap();
    if let Some(error) = mistyped_command() {
        Output::new(false).error(&error);
        return 2.into();
    }
    let cli = Cli::parse();
    let output = Output::new(cli.json);
    let reports_to_parent = cli.reports_to_parent;
    let result = run(cli, &output);
    let status = match &result {
        Ok(Exit::Success) => 0,
        Ok(Exit::CheckFailed) => 1,
        Ok(Exit::Signal(signal)) => 128 + *signal as u8,
        Err(error) => {
            output.error(error);
            if let (true, Ok(line)) = (reports_to_parent, serde_json::to_string(error)) {
                let _ = output.write_stdout(&format!("{line}\n"));
            }
            if error.kind() == ErrorKind::Input { 2 } else { 1 }
        }
    };
    ranks::leave(result.is_err().then_some(status));
    status.into()
}

/// Returns an error if the first argument is a plain word that is neither a command nor an existing path. Left to clap,
/// a typo such as `chek` would be taken for the path of a config.
fn mistyped_command() -> Option<Error> {
    let word = std::env::args_os().nth(1)?.into_string().ok()?;
    let cli = Cli::command();
    let is_word = !word.is_empty() && word.chars().all(char::is_alphabetic) && word != "help";
    let commands = cli.get_subcommands().filter(|command| !command.is_hide_set()).map(clap::Command::get_name);
    (is_word && cli.find_subcommand(&word).is_none() && !Path::new(&word).exists()).then(|| {
        input_error!("{} is not a command, or a file or folder here", quote(&word)).with_candidates(&word, commands)
    })
}

fn run(cli: Cli, output: &Output) -> Result<Exit> {
    let result = match cli.command {
        None => return workbench::run(cli.workbench, output),
        Some(Command::Attach(args)) => return attach::run(args, output),
        Some(Command::Train(args)) => return train::run(args, output),
        Some(Command::Resume(args)) => return train::resume(args, output),
        Some(Command::Sweep(args)) => return sweep::run(args, output),
        Some(Command::Queue(args)) => return queue::run(args, output),
        Some(Command::Doctor(args)) => return doctor::run(args, output),
        Some(Command::Worker { socket }) => return Worker::serve(Socket(socket)).map(Exit::Signal),
        Some(Command::Init(args)) => init::run(args, output),
        Some(Command::Check(args)) => check::run(args, output),
        Some(Command::Prepare(args)) => prepare::run(args, output),
        Some(Command::Stop(args)) => stop::run(args, output),
        Some(Command::Runs(args)) => runs::run(args, output),
        Some(Command::Graph(args)) => graph::run(args, output),
        Some(Command::Targets(args)) => targets::run(args, output),
        Some(Command::Eval(args)) => eval::run(args, output),
        Some(Command::Generate(args)) => generate::run(args, output),
        Some(Command::Serve(args)) => serve::run(args, output),
        Some(Command::Tune(args)) => tune::run(args, output),
        Some(Command::Export(args)) => export::run(args, output),
        Some(Command::Schema { file }) => {
            crate::config::schema(&file).and_then(|schema| output.result(&schema, format_args!("{schema:#}")))
        }
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "loradeck", &mut script);
            let script = String::from_utf8_lossy(&script);
            output.result(&serde_json::json!({"script": script}), &script)
        }
    };
    result.map(|()| Exit::Success)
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
