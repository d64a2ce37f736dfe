//! `loradeck graph`: prints the model's modules as a tree, as JSON or in Graphviz's DOT format. It needs no weights.

use super::{args::MixArgs, output::Output};
use crate::{error::Result, session::Session};

/// Print the model's modules, with their shapes and parameters
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
    /// An indented tree, JSON, or the input of Graphviz
    #[arg(long, value_enum, default_value = "tree")]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Tree,
    Json,
    Dot,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let session = Session::open(&args.mix_args.selection(output)?, output)?;
    let graph = session.model.graph();
    let tree = graph.tree();
    let mut value = serde_json::to_value(&tree).map_err(crate::Error::failure)?;
    value["structural_hash"] = format!("{:016x}", graph.structural_hash()).into();
    match args.format {
        Format::Tree => output.result(&value, tree),
        Format::Dot => output.result(&value, tree.to_dot()),
        Format::Json => Output::new(true).result(&value, ""),
    }
}
