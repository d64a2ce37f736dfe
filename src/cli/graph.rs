//! `loradeck graph`: prints the model's modules as a tree, as JSON or in Graphviz's DOT format. It needs no weights.

use super::{
    args::MixArgs,
    output::{Output, ResultFormat},
};
use crate::{
    error::{Error, Result},
    session::Session,
};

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
    let selection = args.mix_args.selection(output)?;
    let session = Session::open(&selection, output)?;
    let graph = session.model.graph();
    let tree = graph.tree();

    let mut json = serde_json::to_value(&tree).map_err(Error::failure)?;
    json["structural_hash"] = format!("{:016x}", graph.structural_hash()).into();
    match args.format {
        Format::Tree => output.result(&json, tree),
        Format::Dot => output.result(&json, tree.to_dot()),
        Format::Json => Output::new(ResultFormat::Json).document(&json),
    }
}
