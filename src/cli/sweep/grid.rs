//! Expands the `--grid` flags into points, and names the folders of the sweep and of each point.
//!
//! The names are hashes of the settings and the data, which is how a repeated sweep finds its finished points. Changing
//! what is hashed would make users' existing sweeps start again.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
};

use super::point_args::{SweepPointArgs, hash_of};
use crate::{
    config::{Experiment, Setting},
    data::fingerprint,
    error::{Result, bail},
    random::short_hash,
    runs::{self, READER_VERSION},
    text::quote,
};

const MAX_POINTS: usize = 10_000;

/// A sweep's folder, and the points whose runs go in it.
pub struct Grid {
    pub folder: PathBuf,
    pub points: Vec<Point>,
}

/// One combination of settings.
pub struct Point {
    /// The settings as text, such as `lora.r=8,seed=1`.
    pub label: String,
    /// The folder of the point's run.
    pub run: PathBuf,
    /// The arguments to `loradeck` that start the run or resume it.
    pub arguments: Vec<String>,
}

impl Grid {
    /// Builds every combination of `axes`, each of which is `KEY=A,B,…`. Fails if any gives an invalid config.
    pub fn new(experiment: &Experiment, axes: &[String]) -> Result<Self> {
        // Unreadable data gets an empty hash here, so that only the points that use it fail, when they are trained.
        let mut data_hashes = HashMap::new();
        let mut data_hash_of = |experiment: &Experiment| {
            let files = (experiment.train.data_dir.clone(), experiment.inputs());
            data_hashes.entry(files).or_insert_with(|| fingerprint(experiment).unwrap_or_default()).clone()
        };
        let base_data_hash = data_hash_of(experiment);
        let hash = hash_of(experiment, &base_data_hash)?;
        let folder = experiment.train.output_dir.join(format!("sweep-{}-{hash}", experiment.name()));
        // Points are compared with each other, so a sweep that the first release began keeps its reader and its split.
        let has_legacy_point = runs::list(&folder)
            .iter()
            .any(|(_, record)| record.as_ref().is_ok_and(|record| record.setting(READER_VERSION) == 1));
        let is_varied = axes.iter().any(|axis| axis.starts_with(READER_VERSION));
        let experiment =
            &experiment.overridden((has_legacy_point && !is_varied).then(|| Setting::new(READER_VERSION, 1)))?;

        let point = |mut settings: Vec<Setting>| {
            settings.sort_by(|a, b| a.key.cmp(&b.key));
            let label = settings.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
            let resolved = experiment.overridden(settings).map_err(|error| error.within("a point of --grid"))?;
            let is_safe_in_name = |c: char| c.is_ascii_alphanumeric() || "=,._-".contains(c);
            let mut name: String = label.chars().take(100).map(|c| if is_safe_in_name(c) { c } else { '_' }).collect();
            let data_hash = data_hash_of(&resolved);
            if name != label || data_hash != base_data_hash {
                name = format!("{name}-{}", short_hash(&format!("{label}{data_hash}")));
            }
            let run = folder.join(name);
            let paths = [experiment.file().unwrap_or(&experiment.root), &run].map(|path| path.to_string_lossy());
            let mut arguments = ["train", &paths[0], "--run-dir", &paths[1], "--resume"].map(String::from).to_vec();
            // Values are passed as JSON, which is valid YAML and keeps a string such as "1" from becoming a number.
            arguments
                .extend(resolved.overrides().iter().map(|setting| format!("--set={}={}", setting.key, setting.value)));
            arguments.push(SweepPointArgs::hash_flag(&hash_of(&resolved, &data_hash)?));
            Ok(Point { label, run, arguments })
        };
        let points = combinations(axes)?.into_iter().map(point).collect::<Result<_>>()?;
        Ok(Self { folder, points })
    }

    /// Copies the experiment's config files into the sweep's folder, and has every point read those.
    pub fn copy_config(&mut self, experiment: &Experiment) -> Result<()> {
        let flag = SweepPointArgs::copies_flag(&experiment.copy_files(&self.folder)?);
        self.points.iter_mut().for_each(|point| point.arguments.push(flag.clone()));
        Ok(())
    }
}

/// The Cartesian product of the axes, with one setting from each axis in each combination.
fn combinations(axes: &[String]) -> Result<Vec<Vec<Setting>>> {
    let mut points: Vec<Vec<Setting>> = vec![Vec::new()];
    for axis in axes {
        let Some((key, listed)) = axis.split_once('=') else { bail!("--grid: {} is not KEY=A,B", quote(axis)) };
        let settings = split_values(listed).into_iter().map(|value| format!("{key}={value}").parse());
        let settings = settings.collect::<Result<Vec<Setting>>>()?;
        if points.len() * settings.len() > MAX_POINTS {
            bail!("the grid has more than {MAX_POINTS} points");
        }
        let repeats_value = settings.iter().map(ToString::to_string).collect::<HashSet<_>>().len() < settings.len();
        if repeats_value || points[0].iter().any(|earlier| earlier.covers(key)) {
            bail!("--grid: {} repeats a key or a value", quote(axis));
        }
        let with_each = |start: &Vec<Setting>| {
            settings.iter().map(|last| [start, std::slice::from_ref(last)].concat()).collect::<Vec<_>>()
        };
        points = points.iter().flat_map(with_each).collect();
    }
    Ok(points)
}

/// Splits an axis's values at commas, except inside brackets or quotes. A quote counts only at the start of a value or
/// inside brackets, so the apostrophe in `it's` is plain text.
fn split_values(text: &str) -> Vec<&str> {
    let mut depth = 0usize;
    let mut quote = None;
    let mut at_start = true;
    let is_separator = |c: char| {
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
    text.split(is_separator).collect()
}
