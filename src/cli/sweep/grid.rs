//! The points of a grid, and their folders.
//!
//! The same config and data give the same folders, which is how finished points are found again.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
};

use serde_json::json;

use crate::{
    config::{Experiment, Setting, flatten},
    data::fingerprint,
    error::{Result, bail},
    random::short_hash,
    text::quote,
};

const MOST_POINTS: usize = 10_000;

pub struct Grid {
    pub folder: PathBuf,
    pub points: Vec<Point>,
}

pub struct Point {
    pub label: String,
    pub run: PathBuf,
    /// What trains it, or continues it.
    pub arguments: Vec<String>,
}

impl Grid {
    /// Each axis is `KEY=A,B…`.
    pub fn new(experiment: &Experiment, axes: &[String]) -> Result<Self> {
        // Data that cannot be read fails its own points, when their turn comes.
        let mut known = HashMap::new();
        let mut data_of = |experiment: &Experiment| {
            let files = (experiment.train.data_dir.clone(), experiment.inputs());
            known.entry(files).or_insert_with(|| fingerprint(experiment).unwrap_or_default()).clone()
        };
        let shared_data = data_of(experiment);
        let mut settings = flatten(experiment);
        settings.retain(|key, _| key != "device");
        let hash = short_hash(&json!([settings, shared_data]).to_string());
        let folder = experiment.train.output_dir.join(format!("sweep-{}-{hash}", experiment.name()));

        let point = |mut settings: Vec<Setting>| {
            settings.sort_by(|a, b| a.key.cmp(&b.key));
            let label = settings.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
            let resolved = experiment.overridden(settings).map_err(|error| error.within("a point of --grid"))?;
            let is_tame = |c: char| c.is_ascii_alphanumeric() || "=,._-".contains(c);
            let mut name: String = label.chars().take(100).map(|c| if is_tame(c) { c } else { '_' }).collect();
            let data = data_of(&resolved);
            if name != label || data != shared_data {
                name = format!("{name}-{}", short_hash(&format!("{label}{data}")));
            }
            let run = folder.join(name);
            let paths = [experiment.file().unwrap_or(&experiment.root), &run].map(|path| path.to_string_lossy());
            let mut arguments = ["train", &paths[0], "--run-dir", &paths[1], "--resume"].map(String::from).to_vec();
            // JSON is YAML, and leaves no doubt about what is text.
            arguments
                .extend(resolved.overrides().iter().map(|setting| format!("--set={}={}", setting.key, setting.value)));
            Ok(Point { label, run, arguments })
        };
        let points = combinations(axes)?.into_iter().map(point).collect::<Result<_>>()?;
        Ok(Self { folder, points })
    }
}

fn combinations(axes: &[String]) -> Result<Vec<Vec<Setting>>> {
    let mut all: Vec<Vec<Setting>> = vec![Vec::new()];
    for axis in axes {
        let Some((key, listed)) = axis.split_once('=') else { bail!("--grid: {} is not KEY=A,B", quote(axis)) };
        let settings = values(listed).into_iter().map(|value| format!("{key}={value}").parse());
        let settings = settings.collect::<Result<Vec<Setting>>>()?;
        if all.len() * settings.len() > MOST_POINTS {
            bail!("the grid has more than {MOST_POINTS} points");
        }
        let repeats_value = settings.iter().map(ToString::to_string).collect::<HashSet<_>>().len() < settings.len();
        if repeats_value || all[0].iter().any(|earlier| earlier.covers(key)) {
            bail!("--grid: {} repeats a key or a value", quote(axis));
        }
        let with_each = |start: &Vec<Setting>| {
            settings.iter().map(|last| [start, std::slice::from_ref(last)].concat()).collect::<Vec<_>>()
        };
        all = all.iter().flat_map(with_each).collect();
    }
    Ok(all)
}

/// Cuts at the commas that are outside brackets, and outside quotes that begin a value.
fn values(text: &str) -> Vec<&str> {
    let mut depth = 0usize;
    let mut quote = None;
    let mut at_start = true;
    let is_cut = |c: char| {
        match (quote, c) {
            (Some(open), _) if c == open => quote = None,
            (None, '"' | '\'') if at_start || depth > 0 => quote = Some(c),
            (None, '[' | '{') => depth += 1,
            (None, ']' | '}') => depth = depth.saturating_sub(1),
            _ => {}
        }
        at_start = c == ',' && depth == 0 && quote.is_none();
        at_start
    };
    text.split(is_cut).collect()
}
