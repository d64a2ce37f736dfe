//! The runs, in the chosen order.

use std::path::PathBuf;

use crate::{train::folder::Record, tui::state::State};

pub const SORTS: [&str; 5] = ["newest", "best", "loss", "status", "name"];

pub fn sorted(state: &State) -> Vec<&(PathBuf, Record)> {
    let mut runs: Vec<_> = state.runs.iter().flatten().collect();
    let loss = |record: &Record| record.loss.unwrap_or(f64::INFINITY);
    runs.sort_by(|(a_run, a), (b_run, b)| match SORTS[state.sort] {
        "best" => a.compare(b),
        "loss" => loss(a).total_cmp(&loss(b)),
        "status" => a.status.cmp(&b.status),
        "name" => (&a.name, a_run).cmp(&(&b.name, b_run)),
        _ => b.started.cmp(&a.started),
    });
    runs
}
