//! A recipe that is being translated: its remaining keys, the settings so far, and the report.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::{
    leftovers::{self, Verdict},
    report::{Line, Report},
    section::{Given, Section},
    train_file,
};
use crate::{
    config::{Experiment, Tool, root_of, show},
    error::{ErrorKind, Result},
    files::{absolute, relative, resolve},
    text::{clip, display_path},
};

pub struct Import {
    pub recipe: Section,
    /// The recipe's file.
    pub file: PathBuf,
    /// Where train.yaml will be.
    train_file: PathBuf,
    /// The model that replaces the recipe's.
    model: Option<String>,
    /// Our settings by dotted key.
    settings: IndexMap<&'static str, Value>,
    /// The text of a chat template that the recipe holds or names.
    pub template: Option<String>,
    report: Report,
}

/// A file of an experiment that has not been written yet.
pub struct NewFile {
    pub name: &'static str,
    pub text: String,
}

/// An experiment that has not been written yet.
pub struct Imported {
    /// Its files, with train.yaml first.
    pub files: Vec<NewFile>,
    pub report: Report,
}

/// The file that [`Import::template`] is written to.
pub const TEMPLATE_FILE: &str = "chat_template.jinja";

impl Import {
    pub fn new(tool: Tool, recipe: Map<String, Value>, file: &Path, folder: &Path, model: Option<String>) -> Self {
        Self {
            recipe: Section::new(String::new(), recipe),
            file: file.into(),
            train_file: folder.join("train.yaml"),
            model,
            settings: IndexMap::new(),
            template: None,
            report: Report { tool, carried_over: Vec::new(), not_needed: Vec::new(), not_supported: Vec::new() },
        }
    }

    pub fn tool(&self) -> Tool {
        self.report.tool
    }

    /// Takes a key out of the recipe. The caller must then report it, as `set` and `not_needed` do.
    pub fn take(&mut self, name: &str) -> Given {
        self.recipe.take(name)
    }

    /// One of our settings, or null if it has not been set.
    pub fn setting(&self, ours: &str) -> &Value {
        self.settings.get(ours).unwrap_or(&Value::Null)
    }

    /// Sets one of our keys because of one of the recipe's, and reports that one as carried over.
    pub fn set(&mut self, given: &Given, ours: &'static str, value: impl Into<Value>) {
        let value = value.into();
        self.carried(given, format!("{ours}: {}", clip(&show(&value), 80)));
        self.settings.insert(ours, value);
    }

    /// Sets one of our keys, and adds no line to the report.
    pub fn put(&mut self, ours: &'static str, value: impl Into<Value>) {
        self.settings.insert(ours, value.into());
    }

    /// Gives one of our keys the value of one of the recipe's, if it has that.
    pub fn copy(&mut self, theirs: &str, ours: &'static str) {
        let given = self.take(theirs);
        if let Some(value) = &given.value {
            self.set(&given, ours, value.clone());
        }
    }

    /// Gives one of our flags the value of one of the recipe's, if it has that.
    pub fn copy_flag(&mut self, theirs: &str, ours: &'static str) {
        let given = self.take(theirs);
        match (given.flag(), &given.value) {
            (Some(is_on), _) => self.set(&given, ours, is_on),
            // Loading the experiment will refuse it.
            (None, Some(other)) => self.set(&given, ours, other.clone()),
            (None, None) => {}
        }
    }

    /// Gives one of our keys the items of one of the recipe's as a list, if it has that.
    pub fn copy_items(&mut self, theirs: &str, ours: &'static str) {
        let given = self.take(theirs);
        if given.is_present() {
            self.set(&given, ours, given.items());
        }
    }

    /// Gives one of our keys the number of one of the recipe's, or else the tool's default. It returns that number.
    pub fn copy_number(&mut self, theirs: &str, ours: &'static str, default: Option<f64>) -> Result<Option<f64>> {
        let given = self.take(theirs);
        let value = given.number()?.or(default);
        if let Some(value) = value {
            self.set(&given, ours, number(value));
        }
        Ok(value)
    }

    /// Reports a key as carried over, with what it became.
    pub fn carried(&mut self, given: &Given, note: impl Into<String>) {
        self.report.carried_over.push(line(given, note));
    }

    /// Reports a key as carried over, if the recipe has it.
    pub fn carried_if_present(&mut self, given: &Given, note: impl Into<String>) {
        if given.is_present() {
            self.carried(given, note);
        }
    }

    /// Reports a key as not needed, if the recipe has it.
    pub fn not_needed(&mut self, given: &Given, why: &str) {
        if given.is_present() {
            self.report.not_needed.push(line(given, why));
        }
    }

    /// Reports a key as not supported, even if the recipe leaves it at the tool's default.
    pub fn not_supported(&mut self, given: &Given, what_happens: impl Into<String>) {
        self.report.not_supported.push(line(given, what_happens));
    }

    /// The `outcome` of reading what `given` names. A failure gives `None`, and is listed as not supported with the `doubt`
    /// that it leaves.
    pub fn or_report<T>(&mut self, outcome: Result<T>, given: &Given, doubt: &str) -> Result<Option<T>> {
        match outcome {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind() == ErrorKind::Cancelled => Err(error),
            Err(error) => {
                self.not_supported(given, format!("{doubt}: {}", error.headline()));
                Ok(None)
            }
        }
    }

    /// Reports a key as not needed if its value is one of the `usual` ones, and otherwise as not supported.
    pub fn expect(&mut self, given: &Given, usual: &[Value], what_happens: &str) {
        let Some(value) = &given.value else { return };
        if usual.contains(value) {
            self.not_needed(given, what_happens);
        } else {
            self.not_supported(given, what_happens);
        }
    }

    /// Takes the column, or other text of `columns`, that `key` gives in a section.
    pub fn take_column(&mut self, section: &mut Section, key: &str) -> Option<String> {
        let given = section.take(key);
        self.carried_if_present(&given, "in columns");
        given.text().map(String::from)
    }

    /// Takes a column as [`Self::take_column`] does, and gives the `usual` one if the section names none.
    pub fn take_column_or(&mut self, section: &mut Section, key: &str, usual: &str) -> String {
        self.take_column(section, key).unwrap_or_else(|| usual.into())
    }

    /// Reports the keys that are left in a part of the recipe.
    pub fn report_rest(&mut self, section: Section) {
        for (name, given) in section.rest() {
            match leftovers::judge(&name, &given) {
                Verdict::NotNeeded(why) => self.not_needed(&given, why),
                Verdict::NotSupported(what_happens) => self.not_supported(&given, what_happens),
            }
        }
    }

    /// The file or folder that a recipe means. The tools start from the current folder, which is usually the recipe's or
    /// one above it.
    pub fn find(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let here = absolute(&path);
        if here.exists() {
            return Some(here);
        }

        // These are the recipe's folder and the three above it.
        let folders = self.file.ancestors().skip(1).take(4);
        folders.map(|folder| resolve(folder, &path)).find(|found| found.exists())
    }

    /// A path as train.yaml has it. One that is not absolute is an id on the hub.
    pub fn written_path(&self, path: &Path) -> PathBuf {
        if path.is_absolute() { relative(root_of(&self.train_file), path) } else { path.into() }
    }

    /// Sets one of our keys to a model or an adapter, which is a folder or else on the hub.
    pub fn set_repository(&mut self, given: &Given, ours: &'static str, name: &str, revision: Option<&str>) {
        let place = if let Some(folder) = self.find(name) {
            self.written_path(&folder).to_string_lossy().into_owned()
        } else if let Some(revision) = revision {
            format!("{name}@{revision}")
        } else {
            name.to_owned()
        };
        self.set(given, ours, place);
    }

    /// Sets `base_model` from the recipe's keys for the model and its revision, unless the user has named another.
    pub fn copy_model(&mut self, name_key: &str, revision_key: &str) -> Result<()> {
        let name = self.take(name_key);
        let revision = self.take(revision_key);

        match self.model.take() {
            Some(model) => self.set_repository(&name, "base_model", &model, None),
            None => self.set_repository(&name, "base_model", name.required_text()?, revision.name().as_deref()),
        }
        self.carried_if_present(&revision, "in base_model");
        Ok(())
    }

    fn train_file_text(&self) -> String {
        train_file::render(&self.settings, &self.report, &self.file)
    }

    /// The experiment with the settings so far. Its template, if the recipe holds one, is not on the disk yet.
    pub fn experiment(&self) -> Result<Experiment> {
        Experiment::of_text(&self.train_file, self.train_file_text()).map_err(|error| {
            let recipe = display_path(&self.file);
            error.note(format_args!("That file would be made from {recipe}, so nothing was written."))
        })
    }

    /// Reports the keys that no reader has taken, and gives the experiment's files.
    pub fn finish(mut self) -> Result<Imported> {
        let rest = std::mem::replace(&mut self.recipe, Section::empty());
        self.report_rest(rest);
        self.report.merge_partly_carried();

        // The experiment is loaded only to check that the file would be accepted.
        self.experiment()?;

        let mut files = vec![NewFile { name: "train.yaml", text: self.train_file_text() }];
        if let Some(template) = self.template {
            files.push(NewFile { name: TEMPLATE_FILE, text: template });
        }
        Ok(Imported { files, report: self.report })
    }
}

fn line(given: &Given, note: impl Into<String>) -> Line {
    Line { key: given.key.clone(), value: given.value.clone(), note: note.into() }
}

/// A number as a value, which is whole if it can be, so that a key that takes a count accepts it.
pub fn number(value: f64) -> Value {
    let whole = value as i64;
    if whole as f64 == value { whole.into() } else { value.into() }
}
