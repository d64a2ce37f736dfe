//! `loradeck export`: the flags for `crate::export`, which writes a mix as one adapter or as a merged model.

use std::path::PathBuf;

use super::{args::MixArgs, output::Output};
use crate::{
    error::{Error, Result},
    export::{Export, Format, Precision, Quant, Request},
    files::absolute,
    session::Session,
};

/// Write the adapters at their scales as one adapter, or merged into a whole model
#[derive(clap::Args)]
#[command(after_help = "Example:\n  loradeck export mine --scale mine=0.8 --format gguf --out mine.gguf")]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
    /// What to write
    #[arg(long, value_enum)]
    format: Format,
    /// A new folder, or for gguf and gguf-adapter a .gguf file
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// The type of the stored numbers [default: f32 for an adapter; for a model, the type of its weights, or f32 if
    /// that would round away the adapters' changes]
    #[arg(long, value_enum)]
    dtype: Option<Precision>,
    /// How --format gguf stores the weights [default: q8_0]
    #[arg(long, value_enum, conflicts_with = "dtype")]
    quant: Option<Quant>,
    /// Replace an earlier export
    #[arg(long)]
    force: bool,
}

pub fn run(Args { mix_args, format, out, dtype, quant, force }: Args, output: &Output) -> Result<()> {
    let request = Request { format, out: absolute(out), dtype, quant, force };
    mix_args.in_session(output, |session| export(request, session, output))
}

fn export(request: Request, session: &Session, output: &Output) -> Result<()> {
    let adapted = session.load_on_demand()?;
    let encoder = session.encoder()?;

    let mut export = Export::new(adapted, encoder.into(), request)?;
    // The worker lets other jobs run at the pauses within a step. Here there are none.
    let mut never_pause = || Ok(());
    loop {
        if let Some(exported) = export.step(&mut never_pause, output)? {
            let mut json = serde_json::to_value(&exported).map_err(Error::failure)?;
            json["warnings"] = exported.warning.iter().cloned().collect();
            return output.result(&json, format_args!("{}\n{exported}", exported.title()));
        }
    }
}
