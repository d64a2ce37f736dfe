//! Expands the `--grid` flags into points, and names the folders of the sweep and of each point.
//!
//! The names are hashes of the settings and the data, which is how a repeated sweep finds its finished points. Changing
//! what is hashed would make users' existing sweeps start again.

use std::{
    collections::{BTreeSet, HashMap},
    path::{Path, PathBuf},
};

use serde_json::json;

use super::{
    axes::combinations,
    halving::Halving,
    point::{HASH_FLAG, Point, hash_of},
};
use crate::{
    config::Experiment,
    data::fingerprint,
    error::{Result, bail},
    files::file_name,
    random::short_hash,
    runs::{self, Record},
    train::StopAt,
};

/// The most characters of a point's label that go into its folder's name.
const MAX_NAME_CHARS: usize = 100;

/// A sweep's folder, and the points whose runs go in it.
pub struct Grid {
    pub folder: PathBuf,
    pub points: Vec<Point>,
}

impl Grid {
    /// Builds every combination of `axes`, each of which is `KEY=A,B,…`. Fails if any gives an invalid config.
    /// The worse half of the points is dropped at each of `halve_at`.
    pub fn new(experiment: &Experiment, axes: &[String], halve_at: &[StopAt]) -> Result<Self> {
        if !halve_at.is_sorted_by(is_before) {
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

        if !halve_at.is_empty() {
            let halving = Halving { at: halve_at.into(), file: folder.join(halving_file_name(halve_at, &points)) };
            for point in &mut points {
                point.halving = Some(halving.clone());
            }
        }
        Ok(Self { folder, points })
    }

    /// Makes the sweep's folder, with copies of the experiment's config files, and has every point read those.
    pub fn create_folder(&mut self, experiment: &Experiment) -> Result<()> {
        let copies = experiment.copy_files(&self.folder)?;
        for point in &mut self.points {
            point.use_copies(&copies);
        }

        // All the points have the same halving.
        if let Some(first) = self.points.first()
            && let Some(halving) = &first.halving
        {
            let runs = self.points.iter().map(|point| file_name(&point.run)).collect();
            halving.begin(runs)?;
        }
        Ok(())
    }
}

/// Whether `first` comes before `second` in any run. A step and a fraction have no such order.
fn is_before(first: &StopAt, second: &StopAt) -> bool {
    match (first, second) {
        (StopAt::Step(first), StopAt::Step(second)) => first < second,
        (StopAt::Share(first), StopAt::Share(second)) => first < second,
        _ => false,
    }
}

/// The name of the file of decisions. Other grids and other stops in the same folder get another.
fn halving_file_name(halve_at: &[StopAt], points: &[Point]) -> String {
    let runs: BTreeSet<_> = points.iter().map(|point| file_name(&point.run)).collect();
    let hash = short_hash(&json!([halve_at, runs]).to_string());
    format!(".halving-{hash}.json")
}

/// The fingerprints of the data that the points read, each computed once.
#[derive(Default)]
struct DataHashes(HashMap<String, String>);

impl DataHashes {
    /// Unreadable data gets an empty hash, so that only the points that use it fail, when they are trained.
    fn of(&mut self, experiment: &Experiment) -> String {
        let cache_key = format!("{:?} {:?}", experiment.train.data_dir, experiment.inputs());
        self.0.entry(cache_key).or_insert_with(|| fingerprint(experiment).unwrap_or_default()).clone()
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

    let mut points = Vec::new();
    for mut settings in combinations(axes)? {
        settings.sort_by(|a, b| a.key.cmp(&b.key));
        let spelled_settings: Vec<_> = settings.iter().map(ToString::to_string).collect();
        let label = spelled_settings.join(",");
        let resolved = experiment.overridden(settings).map_err(|error| error.within("a point of --grid"))?;
        let data_hash = data_hashes.of(&resolved);

        let mut name: String = label.chars().take(MAX_NAME_CHARS).map(safe_in_name).collect();
        // A hash keeps the name unique if the label has been cut or altered, or the point has other data.
        if name != label || data_hash != base_data_hash {
            name = format!("{name}-{}", short_hash(&format!("{label}{data_hash}")));
        }

        let mut point = Point::new(label, &resolved, folder.join(name));
        point.arguments.push(format!("--{HASH_FLAG}={}", hash_of(&resolved, &data_hash)?));
        points.push(point);
    }
    Ok(points)
}

/// The character, or an underscore if it does not belong in a folder's name.
fn safe_in_name(character: char) -> char {
    if character.is_ascii_alphanumeric() || "=,._-".contains(character) { character } else { '_' }
}

/// Whether the points that have not begun would be validated on other rows than some that have. They could then not be
/// compared.
fn would_mix_splits(points: &[Point]) -> bool {
    points.iter().any(has_older_split) && !points.iter().all(has_older_split)
}

fn has_older_split(point: &Point) -> bool {
    Record::stored(&point.run).is_ok_and(|record| runs::has_older_split(&record))
}
