//! Expands the `--grid` flags into points, and names the folders of the sweep and of each point.
//!
//! The names are hashes of the settings and the data, which is how a repeated sweep finds its finished points. Changing
//! what is hashed would make users' existing sweeps start again.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    path::{Path, PathBuf},
};

use super::{
    halving::Halving,
    point::{HASH_FLAG, Point, hash_of},
};
use crate::{
    config::{Experiment, Setting},
    data::fingerprint,
    error::{Result, bail},
    files::file_name,
    random::short_hash,
    runs::{self, Record},
    text::quote,
    train::StopAt,
};

const MAX_POINTS: usize = 10_000;

/// A sweep's folder, and the points whose runs go in it.
pub struct Grid {
    pub folder: PathBuf,
    pub points: Vec<Point>,
}

impl Grid {
    /// Builds every combination of `axes`, each of which is `KEY=A,B,…`. Fails if any gives an invalid config.
    /// The worse half of the points is dropped at each of `halve_at`.
    pub fn new(experiment: &Experiment, axes: &[String], halve_at: &[StopAt]) -> Result<Self> {
        let is_in_order = |pair: &[StopAt]| match *pair {
            [StopAt::Step(first), StopAt::Step(second)] => first < second,
            [StopAt::Share(first), StopAt::Share(second)] => first < second,
            _ => false,
        };
        if !halve_at.windows(2).all(is_in_order) {
            bail!(
                "the values to halve at must rise, and be all steps (100,200) or all fractions of the run (0.25,0.5)"
            );
        }
        let mut data_hashes = DataHashes::default();
        let hash = hash_of(experiment, &data_hashes.of(experiment))?;
        let name = format!("sweep-{}-{hash}", experiment.name());

        let mut folder = experiment.train.output_dir.join(&name);
        let mut points = points_in(&folder, experiment, axes, &mut data_hashes)?;
        if would_mix_splits(&points) {
            folder.set_file_name(format!("{name}-2"));
            points = points_in(&folder, experiment, axes, &mut data_hashes)?;
        }

        let runs: BTreeSet<_> = points.iter().map(|point| file_name(&point.run)).collect();
        let file =
            folder.join(format!(".halving-{}.json", short_hash(&serde_json::json!([halve_at, runs]).to_string())));
        let halving = (!halve_at.is_empty()).then(|| Halving { at: halve_at.into(), file });
        points.iter_mut().for_each(|point| point.halving.clone_from(&halving));
        Ok(Self { folder, points })
    }

    /// Makes the sweep's folder, with copies of the experiment's config files, and has every point read those.
    pub fn create_folder(&mut self, experiment: &Experiment) -> Result<()> {
        let copies = experiment.copy_files(&self.folder)?;
        self.points.iter_mut().for_each(|point| point.use_copies(&copies));
        let runs = self.points.iter().map(|point| file_name(&point.run)).collect();
        self.points.first().and_then(|point| point.halving.as_ref()).map_or(Ok(()), |halving| halving.begin(runs))
    }
}

/// The fingerprints of the data that the points read, each computed once.
#[derive(Default)]
struct DataHashes(HashMap<String, String>);

impl DataHashes {
    /// Unreadable data gets an empty hash, so that only the points that use it fail, when they are trained.
    fn of(&mut self, experiment: &Experiment) -> String {
        let files = format!("{:?} {:?}", experiment.train.data_dir, experiment.inputs());
        self.0.entry(files).or_insert_with(|| fingerprint(experiment).unwrap_or_default()).clone()
    }
}

/// A point for each combination of `axes`, with its run in `folder`.
fn points_in(
    folder: &Path,
    experiment: &Experiment,
    axes: &[String],
    data_hashes: &mut DataHashes,
) -> Result<Vec<Point>> {
    let base_data_hash = data_hashes.of(experiment);
    let is_safe_in_name = |c: char| c.is_ascii_alphanumeric() || "=,._-".contains(c);

    let mut points = Vec::new();
    for mut settings in combinations(axes)? {
        settings.sort_by(|a, b| a.key.cmp(&b.key));
        let label = settings.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let resolved = experiment.overridden(settings).map_err(|error| error.within("a point of --grid"))?;
        let data_hash = data_hashes.of(&resolved);

        let mut name: String = label.chars().take(100).map(|c| if is_safe_in_name(c) { c } else { '_' }).collect();
        if name != label || data_hash != base_data_hash {
            name = format!("{name}-{}", short_hash(&format!("{label}{data_hash}")));
        }

        let mut point = Point::new(label, &resolved, folder.join(name));
        point.arguments.push(format!("--{HASH_FLAG}={}", hash_of(&resolved, &data_hash)?));
        points.push(point);
    }
    Ok(points)
}

/// Whether the points that have not begun would be validated on other rows than some that have. They could then not be
/// compared.
fn would_mix_splits(points: &[Point]) -> bool {
    let has_older_split = |point: &Point| Record::stored(&point.run).is_ok_and(|record| runs::has_older_split(&record));
    points.iter().any(has_older_split) && !points.iter().all(has_older_split)
}

/// The Cartesian product of the axes, with one setting from each axis in each combination.
fn combinations(axes: &[String]) -> Result<Vec<Vec<Setting>>> {
    let mut points: Vec<Vec<Setting>> = vec![Vec::new()];
    for axis in axes {
        let Some((key, listed)) = axis.split_once('=') else { bail!("--grid: {} is not KEY=A,B", quote(axis)) };
        let settings = split_outside_quotes(listed, ',').into_iter().map(|value| format!("{key}={value}").parse());
        let settings = settings.collect::<Result<Vec<Setting>>>()?;
        if points.len() * settings.len() > MAX_POINTS {
            bail!("the grid has more than {MAX_POINTS} combinations: give it fewer values");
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

/// Splits the axes that are written on one line, such as `lora.r=8,32 seed=1,2`.
pub fn split_axes(line: &str) -> Vec<String> {
    let mut axes: Vec<String> = Vec::new();
    for word in split_outside_quotes(line, ' ').into_iter().filter(|word| !word.is_empty()) {
        match axes.last_mut().filter(|axis| axis.ends_with(',')) {
            Some(unfinished) => *unfinished += word,
            None => axes.push(word.into()),
        }
    }
    axes
}

/// Splits text at `separator`, except inside brackets or quotes. A quote counts only at the start of a value or
/// inside brackets, so the apostrophe in `it's` is plain text.
fn split_outside_quotes(text: &str, separator: char) -> Vec<&str> {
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
        let is_outside = depth == 0 && quote.is_none();
        at_start = is_outside && (c == ',' || c == '=' && separator != ',');
        is_outside && c == separator
    };
    text.split(is_separator).collect()
}
