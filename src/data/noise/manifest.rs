//! Records what `prepare` last wrote in a folder and what from, in the file `.prepared.json`. Its layout is fixed.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    config::Experiment,
    data::source::Split,
    error::Result,
    files::{digest, read_json, write_json},
};

const FILE_NAME: &str = ".prepared.json";

/// The version of the way in which rows are split and given noise. Raising it makes every prepared folder stale.
const METHOD_VERSION: u32 = 2;

/// All that the prepared files depend on: the seed file's hash, and some settings.
pub struct Recipe {
    inputs: Value,
}

impl Recipe {
    pub fn of(seed: &Path, experiment: &Experiment) -> Result<Self> {
        let hash = digest([seed]).map_err(|error| error.at_key("seed_path"))?;
        let Experiment { train, data, inject, .. } = experiment;
        // This is stored in manifests, so changing its members or their order makes every prepared folder stale.
        let inputs =
            json!([hash, data.splits, data.random_seed, inject, train.language, train.columns, train.bad_rows]);
        Ok(Self { inputs })
    }

    /// The form in which a manifest has it.
    pub fn to_json(&self) -> Value {
        json!([METHOD_VERSION, self.inputs])
    }

    /// The form in which the first method stored it, with no version.
    pub fn of_first_method(&self) -> &Value {
        &self.inputs
    }
}

/// What `prepare` last wrote in a folder.
#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    /// The [`Recipe`] that the files were made with. It is null while they are being replaced.
    pub recipe: Value,
    /// The number of rows in the train, validation and test splits.
    pub rows: [usize; 3],
    #[serde(default)]
    pub warnings: Vec<String>,
    /// For each file, the hashes that count as unedited. While it is being replaced, both the old and the new one do.
    pub files: BTreeMap<String, Vec<String>>,
}

/// The name of a split's prepared file.
pub fn file_name_of(split: Split) -> String {
    format!("{}.jsonl", split.name())
}

impl Manifest {
    /// A folder's manifest, or an empty one if it has none.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE_NAME);
        if path.exists() { read_json(&path) } else { Ok(Self::default()) }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        write_json(&folder.join(FILE_NAME), self)
    }

    pub fn has_all_files(&self, folder: &Path) -> bool {
        self.files.keys().all(|name| folder.join(name).exists())
    }

    /// The first file of a split that is in the folder, and is not as `prepare` wrote it.
    pub fn first_edited_file(&self, folder: &Path) -> Option<PathBuf> {
        for split in Split::ALL {
            let name = file_name_of(split);
            let path = folder.join(&name);
            if path.exists() && !self.is_unedited(&name, &path) {
                return Some(path);
            }
        }
        None
    }

    fn is_unedited(&self, name: &str, path: &Path) -> bool {
        let Some(hashes) = self.files.get(name) else { return false };
        digest([path]).is_ok_and(|hash| hashes.contains(&hash))
    }
}
