//! Finds the files that lie beside an adapter, such as its tokenizer and its chat template.

use std::path::Path;

use crate::files::{Repo, run_layout::adapter_path};

/// The name of a chat template's file in a model's or an adapter's folder.
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The file in which a trained adapter carries the rest of its prompt format.
pub const PROMPT_FORMAT: &str = "prompt_format.json";
/// The file that describes an exported folder.
pub const EXPORT_MANIFEST: &str = "loradeck-export.json";

/// An adapter, and where the files beside it are.
pub struct FilesBeside {
    /// The adapter's path or hub id.
    pub place: String,
    /// The folder or repository that it is in.
    pub repo: Repo,
}

/// Finds the adapter that `source` means. It is `None` for a GGUF file, which has no other files, and for an adapter that
/// cannot be found, which is reported when it is loaded.
pub fn files_beside(source: &str) -> Option<FilesBeside> {
    let place = adapter_path(source).ok()?;
    let path = Path::new(&place);
    // A place that is not an absolute path is a hub id.
    let is_one_file = path.is_absolute() && path.is_file();
    if is_one_file && path.extension().is_some_and(|extension| extension == "gguf") {
        return None;
    }

    let folder = if is_one_file { path.with_file_name("").to_string_lossy().into_owned() } else { place.clone() };
    let repo = Repo::open(&folder).ok()?;
    Some(FilesBeside { place, repo })
}
