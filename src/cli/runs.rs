//! `loradeck runs`: lists runs with their status and loss, and a column for each setting in which they differ.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{
    find_run::{list_runs, starting_runs},
    output::{Output, table},
};
use crate::{
    error::Result,
    runs::{Record, differing},
    text::{clip, display_path, figure},
};

/// List runs, with the settings in which they differ
#[derive(clap::Args)]
pub struct Args {
    /// An experiment, or a folder of runs [default: here]
    place: Option<PathBuf>,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let (folder, runs) = list_runs(args.place.as_deref())?;
    for run in starting_runs(args.place.as_deref())? {
        output.note(format_args!("{} is loading its model and data", display_path(&run)));
    }
    let (value, text) = format_runs(&runs);
    output.result(&json!({"runs": value}), if runs.is_empty() { format!("There is no run in {folder}.") } else { text })
}

/// Formats runs in the given order, both as JSON objects and as a text table.
pub fn format_runs(runs: &[(PathBuf, Record)]) -> (Vec<Value>, String) {
    let keys = differing(runs.iter().map(|(_, record)| record));
    let row = |run: &Path, record: &Record| {
        let best = record
            .best
            .map(|best| format!("{} {} at {}", best.metric.name(), figure(best.value), best.step))
            .unwrap_or_default();
        let fixed_cells = [
            display_path(run),
            record.status.name().into(),
            format!("{}/{}", record.step, record.total_steps),
            record.loss.map(figure).unwrap_or_default(),
            best,
        ];
        fixed_cells.into_iter().chain(keys.iter().map(|key| clip(&record.brief(key), 30).into())).collect()
    };
    let to_json = |(run, record): &(PathBuf, Record)| {
        let Record { name, status, started, step, total_steps, loss, best, error, .. } = record;
        let settings: Value = keys.iter().map(|key| (key.clone(), record.setting(key))).collect();
        json!({
            "run_dir": run,
            "name": name,
            "status": status,
            "started": started,
            "step": step,
            "total_steps": total_steps,
            "loss": loss,
            "best": best,
            "error": error,
            "settings": settings,
        })
    };
    let heading =
        ["run", "status", "step", "loss", "best eval"].map(String::from).into_iter().chain(keys.clone()).collect();
    (
        runs.iter().map(to_json).collect(),
        table(std::iter::once(heading).chain(runs.iter().map(|(run, record)| row(run, record)))),
    )
}
