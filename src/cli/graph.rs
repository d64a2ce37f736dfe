use super::{Output, subject::Mixed};
use crate::error::Result;

/// Print the model's graph
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    mixed: Mixed,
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
    let graph = args.mixed.quietly(output, |subject| Ok(subject.model.graph().clone()))?;
    let tree = graph.tree();
    let mut value = serde_json::to_value(&tree).map_err(crate::Error::failure)?;
    value["structural_hash"] = format!("{:016x}", graph.structural_hash()).into();
    match args.format {
        Format::Tree => output.result(&value, tree),
        Format::Dot => output.result(&value, tree.to_dot()),
        Format::Json => Output::new(true).result(&value, ""),
    }
}
