//! Loads the rows that `eval` and `tune` score, and prints any warnings about them.

use std::{path::Path, sync::Arc};

use super::{held_out::HeldOut, session::Session};
use crate::{
    config::{EvalSet, Experiment, TemplateChoice},
    data::{self, Dataset, Encoder, LoadedSet, SetSource, Split, Splits, data_extension},
    error::{Result, input_error},
    eval::{added_sets, sets_of_other_experiments},
    files::{absolute, file_name},
    text::{display_path, quote},
};

/// What a value of `--data` stands for.
pub enum Rows {
    /// The first of these splits that the experiment has.
    Splits(Vec<Split>),
    /// A file, which is read as the experiment's own are.
    File(std::path::PathBuf),
    Set(Box<SetSource>),
}

pub struct SetLoader<'a> {
    session: &'a Session,
    encoder: Arc<Encoder>,
    /// The session's experiment, with any chat template that an adapter has brought.
    experiment: Experiment,
}

impl<'a> SetLoader<'a> {
    pub fn new(session: &'a Session) -> Result<Self> {
        let (encoder, mut experiment) = (Arc::new(session.encoder()?), session.experiment.clone());
        if let Some(file) = &encoder.own_template_file {
            experiment.train.chat_template = TemplateChoice::File(file.clone());
        }
        Ok(Self { session, encoder, experiment })
    }

    /// The sets that the config and the mix name.
    pub fn named_sets(&self) -> Result<Vec<SetSource>> {
        let added = added_sets(&self.experiment, &self.session.mix).map(|(_, source)| source);
        SetSource::of_config(&self.experiment).chain(added).collect()
    }

    /// The sets that the mix's adapters from other experiments bring.
    pub fn brought_sets(&self) -> Vec<SetSource> {
        sets_of_other_experiments(&self.experiment, &self.session.mix)
    }

    /// The rows that the user means, and a name for them: a data file, an experiment, or else a split or a set.
    pub fn find(&self, given: &Path) -> Result<(String, Rows)> {
        let (path, word) = (absolute(given), given.to_string_lossy());
        let name = EvalSet::name_for(&path, |_| false);
        if let Some(split) = Split::ALL.into_iter().find(|split| split.name() == word) {
            return Ok((word.into(), Rows::Splits(vec![split])));
        }
        if data_extension(&path).is_some() && !path.is_dir() {
            return Ok((name, Rows::File(path)));
        }
        let sets = [self.named_sets()?, self.brought_sets()].concat();
        if let Some(set) = sets.iter().find(|set| set.name == word) {
            return Ok((word.into(), Rows::Set(set.clone().into())));
        }
        if !path.exists() {
            let names = Split::ALL.map(Split::name).into_iter().chain(sets.iter().map(|set| set.name.as_str()));
            return Err(input_error!("{} is not a file, a split or an evaluation set", quote(&word))
                .with_candidates(&word, names));
        }
        let source = SetSource::new(&name, &EvalSet::Path(path), &self.experiment)?;
        Ok((name, Rows::Set(source.into())))
    }

    /// Tokenises the rows. It gives `None` for splits that do not exist.
    pub fn load(&self, name: &str, rows: &Rows) -> Result<Option<LoadedSet>> {
        let Session { model, mix, output, .. } = self.session;
        let (experiment, progress) = (&self.experiment, output);
        let own = |data: Dataset| LoadedSet { name: name.into(), data: data.into(), encoder: self.encoder.clone() };
        let mut found_split = None;
        let loaded = match rows {
            Rows::File(file) => Some(own(Dataset::of_file(file, None, experiment, &self.encoder, progress)?)),
            Rows::Splits(_) if experiment.train.data_dir.is_none() => None,
            Rows::Splits(splits) => {
                let files = Splits::find(experiment, progress)?;
                let mut load = |split| files.load(*found_split.insert(split), &self.encoder, progress).transpose();
                splits.iter().find_map(|&split| load(split)).transpose()?.map(own)
            }
            Rows::Set(source) => source.load_if_present(&model.tokenizer, data::now(), progress)?,
        };
        let Some(LoadedSet { mut data, encoder, .. }) = loaded else { return Ok(None) };
        HeldOut { experiment, mix, encoder: &encoder, output }.check(&mut data, found_split);
        for warning in data.stats.warnings(&file_name(&data.path)) {
            output.note(format_args!("warning: {warning}"));
        }
        if data.text_rows == data.stats.rows {
            output.note(format_args!(
                "{} was read as plain text, with no references: the loss is on all of each text, and a reply is compared \
                 with its second half. `columns` names a prompt and a completion.",
                display_path(&data.path)
            ));
        }
        Ok(Some(LoadedSet { name: name.into(), data, encoder }))
    }
}
