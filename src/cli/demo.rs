//! The demo experiments, which are compiled into the binary from `configs/`, and the code that writes them to disk.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{
    error::{FileResult, Result},
    files::{absolute, write_atomic},
};

/// Where the workbench writes the demo when the current folder has no experiment.
pub const DEMO_FOLDER: &str = "loradeck-demo";
/// The `base_model` in the demo's train.yaml.
pub const DEMO_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// An array of `(file name, contents)` for files in a folder of `configs/`.
macro_rules! embedded_files {
    ($folder:literal: $($name:literal),*) => {
        [$(($name, include_str!(concat!("../../configs/", $folder, "/", $name)))),*]
    };
}

/// The demo, which teaches a small chat model to clean up dictated text.
pub const DEMO_FILES: [(&str, &str); 4] =
    embedded_files!("cleanup": "train.yaml", "data.yaml", "inject.yaml", "seed.txt");
/// A byte-level model that is trained from scratch, and so needs no download.
const OFFLINE_DEMO_FILES: [(&str, &str); 2] = embedded_files!("bytes": "train.yaml", "graph.yaml");

/// Writes a file atomically, creating its parent folders first.
pub fn write_with_parents(path: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(path.with_file_name("")).writing(path)?;
    write_atomic(path, text)
}

/// Writes the demo into `folder`. Files that exist are left alone, so the user's edits stay.
pub fn write_demo(folder: &Path) -> Result<()> {
    DEMO_FILES
        .iter()
        .filter(|(name, _)| !folder.join(name).exists())
        .try_for_each(|(name, text)| write_with_parents(&folder.join(name), text))
}

/// Writes the offline demo into a subfolder of the demo, whose seed.txt it trains on, and returns that subfolder.
pub fn write_offline_demo() -> Result<PathBuf> {
    let folder = absolute(DEMO_FOLDER).join("bytes");
    let missing = OFFLINE_DEMO_FILES.iter().filter(|(name, _)| !folder.join(name).exists());
    for (name, text) in missing {
        write_with_parents(&folder.join(name), &text.replace("../cleanup/seed.txt", "../seed.txt"))?;
    }
    Ok(folder)
}
