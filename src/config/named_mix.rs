//! Mixes that are saved under a name. Each is a file like mix.yaml, and beside it: `short` is in `mix.short.yaml`.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use super::{Mix, load::train_file::root_of};
use crate::{
    error::{Result, bail, input_error},
    files::{entries, file_name},
    text::quote,
};

const MAX_NAME_CHARS: usize = 40;
/// The server's own models have these names.
const RESERVED_NAMES: [&str; 2] = ["mix", "base"];

/// The name of a mix. It is safe as a part of a file's name, of a URL and of a command.
#[derive(Clone, Debug, PartialEq)]
pub struct MixName(String);

impl MixName {
    /// Checks a name that the user has given.
    pub fn parse(text: &str) -> Result<Self> {
        let is_plain = text.chars().all(|c| c.is_alphanumeric() || matches!(c, '-' | '_' | '.'));
        if !is_plain || !text.starts_with(char::is_alphanumeric) {
            bail!("a mix's name is letters and digits, with `-`, `_` or `.` between, not {}", quote(text));
        }
        if text.chars().count() > MAX_NAME_CHARS {
            bail!("a mix's name has at most {MAX_NAME_CHARS} characters");
        }
        if text.ends_with(".yaml") || text.ends_with(".yml") {
            bail!("{} is a file's name: give the mix a name without that ending", quote(text));
        }
        if RESERVED_NAMES.contains(&text) {
            bail!("the server has a model named {} already: choose another name", quote(text));
        }
        Ok(Self(text.into()))
    }

    /// The name as it was given.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Fails if an adapter of the mix has this name, since the server offers each adapter under its own.
    pub fn ensure_free_in(&self, mix: &Mix) -> Result<()> {
        if mix.adapters.contains_key(&self.0) {
            bail!("an adapter is named {} too, and the server could offer only one of them", quote(&self.0));
        }
        Ok(())
    }
}

impl fmt::Display for MixName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The named mixes of one experiment.
pub struct NamedMixes {
    mix_file: PathBuf,
}

impl NamedMixes {
    /// Those beside an experiment's own mix file, which need not exist.
    pub fn beside(mix_file: PathBuf) -> Self {
        Self { mix_file }
    }

    /// The folder that has their files.
    pub fn folder(&self) -> &Path {
        self.mix_file.parent().unwrap_or(Path::new("/"))
    }

    /// Where the mix of this name is saved, whether or not that file exists.
    pub fn file(&self, name: &MixName) -> PathBuf {
        self.mix_file.with_extension(format!("{name}.yaml"))
    }

    /// The names that have a file, in order.
    pub fn names(&self) -> Vec<MixName> {
        let mix_file_name = file_name(&self.mix_file);
        let prefix = mix_file_name.trim_end_matches("yaml");

        let mut names = Vec::new();
        for path in entries(self.folder()).unwrap_or_default() {
            if let Some(rest) = file_name(&path).strip_prefix(prefix)
                && let Some(text) = rest.strip_suffix(".yaml")
                && let Ok(name) = MixName::parse(text)
                && path.is_file()
            {
                names.push(name);
            }
        }
        names
    }

    /// Reads the mix of this name.
    pub fn read(&self, name: &MixName) -> Result<Mix> {
        let file = self.file(name);
        if !file.exists() {
            let error = input_error!("there is no file or saved mix named {}", quote(name.as_str()));
            return Err(error.with_candidates(name.as_str(), self.names().iter().map(MixName::as_str)));
        }
        Mix::load(&file)
    }

    /// Saves a mix under this name. If one had that name, it returns where a copy of it is kept.
    pub fn save(&self, name: &MixName, mix: &Mix) -> Result<Option<PathBuf>> {
        name.ensure_free_in(mix)?;
        let file = self.file(name);
        mix.save_with_backup(&file, root_of(&file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::MixEntry;

    #[test]
    fn a_name_can_be_neither_a_path_nor_a_control_code_nor_a_model_of_the_server() {
        for name in ["short", "v1.2-a_b", "简短", "7"] {
            assert_eq!(MixName::parse(name).unwrap().as_str(), name);
        }
        let long = "a".repeat(41);
        for name in ["", "..", "../a", "a/b", "-a", "a b", "a\x1b[2J", "a\u{202e}", "$(a)", "a.yaml", "base", &long] {
            assert!(MixName::parse(name).is_err(), "{name:?}");
        }
    }

    #[test]
    fn each_experiment_of_a_folder_has_its_own_mixes_and_a_replaced_one_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let mixes = NamedMixes::beside(folder.path().join("mix.yaml"));
        let name = MixName::parse("v1.2").unwrap();
        let mut mix = Mix::default();
        mix.adapters.insert("a".into(), MixEntry::new(folder.path().join("runs/a").to_string_lossy()));

        assert_eq!(mixes.save(&name, &mix).unwrap(), None);
        assert_eq!(mixes.read(&name).unwrap(), mix);
        let backup = mixes.save(&name, &Mix::default()).unwrap().unwrap();
        assert_eq!(Mix::load(&backup).unwrap(), mix);
        assert!(mixes.save(&MixName::parse("a").unwrap(), &mix).is_err());

        mix.save(&folder.path().join("mix.yaml"), folder.path()).unwrap();
        assert_eq!(mixes.names(), [name]);
        assert_eq!(NamedMixes::beside(folder.path().join("big.mix.yaml")).names(), []);
    }
}
