use std::path::PathBuf;

use super::{Output, subject::Mixed};
use crate::{
    error::Result,
    export::{Format, Precision, Request, export},
    files::absolute,
};

/// Write a mix as one adapter, or as a whole model
#[derive(clap::Args)]
#[command(after_help = "Example:\n  loradeck export mine --scale mine=0.8 --format gguf-adapter --out mine.gguf")]
pub struct Args {
    #[command(flatten)]
    mixed: Mixed,
    #[arg(long, value_enum)]
    format: Format,
    /// A new folder, or for gguf-adapter a .gguf file
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// [default: f32 for an adapter, and for a model the type of its weights, or f32 if that type would lose the mix]
    #[arg(long, value_enum)]
    dtype: Option<Precision>,
    /// Replace an earlier export
    #[arg(long)]
    force: bool,
}

pub fn run(Args { mixed, format, out, dtype, force }: Args, output: &Output) -> Result<()> {
    mixed.with(output, |subject| {
        // The check needs one short pass, so no device is taken and the model never has to fit in memory.
        subject.model.bind_on_demand(subject.experiment.train.seed, &mut output.progress())?;
        let request = Request { format, out: absolute(out), dtype, force };
        let exported = export(&subject.deck()?, &subject.encoder()?, &request, &mut output.progress())?;
        output.result(&exported, &exported)
    })
}
