//! The four files of an experiment: which of them are read beside a train file, and how copies of them are kept.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, Serializer};

use super::{other_tools::refuse_recipe, source::Source};
use crate::{
    config::schema::declare::File,
    error::{Result, bail},
    files::{file_name, write_atomic},
    random::short_hash,
    text::display_path,
};

pub const GRAPH_FILE: &str = "graph.yaml";

/// The usual names of the files, in the order of [`ConfigFiles::in_order`].
const FILE_NAMES: [&str; 4] = [File::Train.name(), File::Data.name(), File::Inject.name(), GRAPH_FILE];

/// One `T` for each config file that an experiment has.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct ConfigFiles<T> {
    pub train: Option<T>,
    pub data: Option<T>,
    pub inject: Option<T>,
    pub graph: Option<T>,
}

impl<T> ConfigFiles<T> {
    pub fn none() -> Self {
        Self { train: None, data: None, inject: None, graph: None }
    }

    pub fn get(&self, file: File) -> Option<&T> {
        match file {
            File::Train => self.train.as_ref(),
            File::Data => self.data.as_ref(),
            File::Inject => self.inject.as_ref(),
        }
    }

    /// All four, in the order in which their errors are shown.
    pub fn in_order(&self) -> [Option<&T>; 4] {
        [self.train.as_ref(), self.data.as_ref(), self.inject.as_ref(), self.graph.as_ref()]
    }

    pub fn map<'a, U>(&'a self, convert: impl Fn(&'a T) -> U) -> ConfigFiles<U> {
        ConfigFiles {
            train: self.train.as_ref().map(&convert),
            data: self.data.as_ref().map(&convert),
            inject: self.inject.as_ref().map(&convert),
            graph: self.graph.as_ref().map(&convert),
        }
    }
}

/// Processes exchange the files as a list, which the derived `Deserialize` reads in the order of the fields.
impl<T: Serialize> Serialize for ConfigFiles<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.in_order().serialize(serializer)
    }
}

impl ConfigFiles<Source> {
    /// Reads a train file. The other config files are read only beside a file that is named `train.yaml`.
    pub fn read(train_file: &Path) -> Result<Self> {
        let train = Source::read(train_file)?;
        refuse_recipe(&train)?;

        Ok(Self {
            train: Some(train),
            data: read_beside(train_file, File::Data.name())?,
            inject: read_beside(train_file, File::Inject.name())?,
            graph: read_beside(train_file, GRAPH_FILE)?,
        })
    }

    /// Reads the copies that [`Self::copy_into`] made in `copies`, and gives them the paths of `train_file` and of the
    /// files beside it.
    pub fn read_copies(train_file: &Path, copies: &Path) -> Result<Self> {
        let train = Source::read(&copies.join(File::Train.name()))?;

        Ok(Self {
            train: Some(Source { path: train_file.into(), text: train.text }),
            data: read_copy(train_file, copies, File::Data.name())?,
            inject: read_copy(train_file, copies, File::Inject.name())?,
            graph: read_copy(train_file, copies, GRAPH_FILE)?,
        })
    }

    /// Copies the files into a folder in `parent` that is named for their text. Returns that folder.
    pub fn copy_into(&self, parent: &Path) -> Result<PathBuf> {
        let texts = self.map(|source| source.text.as_str());
        let hash = short_hash(&format!("{:?}", texts.in_order()));
        let folder = parent.join(format!(".config-{hash}"));

        for (name, text) in FILE_NAMES.into_iter().zip(texts.in_order()) {
            if let Some(text) = text {
                write_atomic(&folder.join(name), text)?;
            }
        }
        Ok(folder)
    }
}

/// Reads the file called `name` beside a `train.yaml`. Beside a train file of any other name, there is none.
///
/// It fails where a `.yml` ending, on that file or on the train file, would leave it unread.
fn read_beside(train_file: &Path, name: &str) -> Result<Option<Source>> {
    let folder = train_file.parent().unwrap_or(Path::new("/"));
    let path = folder.join(name);
    let misnamed = path.with_extension("yml");
    let train_name = file_name(train_file);

    if train_name == File::Train.name() {
        if misnamed.exists() && !path.exists() {
            bail!("{} would not be read: name it {name}", display_path(&misnamed));
        }
        return Source::read_if_present(&path);
    }

    if train_name == "train.yml" && (path.exists() || misnamed.exists()) {
        bail!("{name} is read only beside a train.yaml: give {} that name", display_path(train_file));
    }
    Ok(None)
}

/// Reads the copy of the file called `name`, if there is one, as if it were beside `train_file`.
fn read_copy(train_file: &Path, copies: &Path, name: &str) -> Result<Option<Source>> {
    let Some(copy) = Source::read_if_present(&copies.join(name))? else {
        return Ok(None);
    };
    Ok(Some(Source { path: train_file.with_file_name(name), text: copy.text }))
}
