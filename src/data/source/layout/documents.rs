//! Finds the Markdown and text documents in a folder and below it. Each of them is one row.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use crate::{
    data::{
        read::{is_document, is_markdown},
        source::shards::{Shards, is_data_file, is_ignored, list_names},
    },
    error::{FileResult, Result, bail},
    files::{entries, file_name},
    text::display_path,
};

/// The endings of documents that cannot be read.
const OTHER_DOCUMENTS: [&str; 10] = ["pdf", "doc", "docx", "odt", "rtf", "epub", "html", "htm", "rst", "tex"];
/// How the names begin of the files that describe a folder, when they are at its top.
const DESCRIPTIONS: [&str; 4] = ["readme", "license", "licence", "requirements.txt"];
/// Folders that tools leave beside documents.
const TOOL_FOLDERS: [&str; 2] = ["__MACOSX", "node_modules"];
/// A folder with one of these is a run, an adapter, a model or Python's packages, whose texts are not the user's.
const TOOL_FILES: [&str; 4] = ["run.json", "adapter_config.json", "tokenizer.json", "pyvenv.cfg"];
/// A folder with rows in a data file is one of documents only if it has this many for each such file. With fewer, they
/// are more likely notes about the rows.
const DOCUMENTS_PER_DATA_FILE: usize = 10;

pub(super) struct Documents {
    pub folder: PathBuf,
    /// In the order of their paths.
    pub files: Vec<PathBuf>,
    /// The files that look like documents or data, and are not read.
    pub unread: Vec<PathBuf>,
}

impl Documents {
    /// A folder's documents, unless it has none, or they are only some notes beside its data files.
    pub fn if_main_content(folder: &Path) -> Result<Option<Self>> {
        let documents = Self::under(folder)?;
        let places_of_rows = [folder.to_owned(), folder.join("data")];
        let is_rows = |file: &&PathBuf| is_data_file(file) && places_of_rows.contains(&file.with_file_name(""));
        let data_files = documents.unread.iter().filter(is_rows).count();

        let fewest = (data_files * DOCUMENTS_PER_DATA_FILE).max(1);
        Ok((documents.files.len() >= fewest).then_some(documents))
    }

    /// All the documents in a folder and below it, however few they are.
    pub fn under(folder: &Path) -> Result<Self> {
        let mut documents = Self { folder: folder.into(), files: Vec::new(), unread: Vec::new() };
        // A link can lead to a folder again, or to one above it.
        let mut seen = BTreeSet::new();
        let mut waiting = vec![folder.to_owned()];

        while let Some(place) = waiting.pop() {
            if !seen.insert(place.canonicalize().reading(&place)?) {
                continue;
            }
            for path in entries(&place)? {
                if documents.is_passed_over(&path) {
                    continue;
                }
                if path.is_dir() {
                    waiting.push(path);
                } else if is_document(&path) && path.is_file() {
                    documents.files.push(path);
                } else if is_data_file(&path) || is_other_document(&path) || is_document(&path) {
                    documents.unread.push(path);
                }
            }
        }

        documents.files.sort();
        documents.unread.sort();
        Ok(documents)
    }

    /// Whether a path is hidden, temporary, a tool's folder or a description of the folder. No warning names those.
    fn is_passed_over(&self, path: &Path) -> bool {
        let name = file_name(path);
        if name.starts_with(['.', '~']) {
            return true;
        }
        if path.is_dir() {
            return TOOL_FOLDERS.contains(&&*name) || TOOL_FILES.iter().any(|file| path.join(file).exists());
        }

        let name = name.to_lowercase();
        path.parent() == Some(&self.folder) && DESCRIPTIONS.iter().any(|start| name.starts_with(start))
    }

    /// The documents as a split's files. It is an error if more documents cannot be read than can.
    pub fn shards(&self) -> Result<Shards> {
        let mut others = self.unread.clone();
        others.retain(|file| is_other_document(file));
        if others.len() > self.files.len() {
            bail!(
                "only .md and .txt documents are read, and most of those in {} are not: {}; convert them, or move them away",
                display_path(&self.folder),
                list_names(&others)
            );
        }
        Ok(Shards { name: self.folder.clone(), files: self.files.clone(), rows: None })
    }
}

/// Whether the data files in a train split's folder are its rows. Text files have a row on each line there, unless
/// Markdown beside them shows that they are documents.
pub(super) fn has_shards(folder: &Path) -> Result<bool> {
    let found = entries(folder)?;
    let has_markdown = found.iter().any(|path| is_markdown(path) && !is_ignored(path));
    Ok(found.iter().any(|path| is_data_file(path) && !(has_markdown && is_document(path))))
}

fn is_other_document(path: &Path) -> bool {
    path.extension().is_some_and(|ending| OTHER_DOCUMENTS.iter().any(|other| ending.eq_ignore_ascii_case(other)))
}
