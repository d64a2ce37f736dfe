//! The demo experiments, which are compiled into the binary from `configs/`, and the code that writes them to disk.

use std::path::{Path, PathBuf};

use crate::{
    error::Result,
    files::{absolute, is_taken, write_new},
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

/// Writes a file unless it exists. Another process may be writing the same file at the same time.
fn write_if_missing(path: &Path, text: &str) -> Result<()> {
    if is_taken(path) {
        return Ok(());
    }

    match write_new(path, text) {
        // The other process has written it first.
        Err(_) if is_taken(path) => Ok(()),
        written => written,
    }
}

/// Writes the demo into `folder`. Files that exist are left alone, so the user's edits stay.
pub fn write_demo(folder: &Path) -> Result<()> {
    for (name, text) in DEMO_FILES {
        write_if_missing(&folder.join(name), text)?;
    }
    Ok(())
}

/// Writes the offline demo into a subfolder of the demo, whose seed.txt it trains on, and returns that subfolder.
pub fn write_offline_demo() -> Result<PathBuf> {
    let folder = absolute(DEMO_FOLDER).join("bytes");
    for (name, text) in OFFLINE_DEMO_FILES {
        let text = text.replace("../cleanup/seed.txt", "../seed.txt");
        write_if_missing(&folder.join(name), &text)?;
    }
    Ok(folder)
}
