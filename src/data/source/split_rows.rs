//! Reads the rows of splits that have been found: as tokens, or only for their ids or their labels.

use std::{ops::ControlFlow, path::Path};

use super::{
    found_source::FoundSource,
    shards::{Shards, Split},
    splits::Splits,
};
use crate::{
    config::TrainConfig,
    data::{
        read::Reader,
        row::{DataRow, LabelCounter},
        tokens::{Dataset, DatasetBuilder, Encoder, SourceLoader, Weight},
    },
    error::Result,
    random::Key,
    report::Reporter,
};

/// The validation split, as a whole and by source.
pub struct ValRows {
    pub whole: Option<Dataset>,
    /// Each source's rows, or `None` for a source that has no sequence in the split. With one source, this is empty.
    pub by_source: Vec<Option<Dataset>>,
}

impl Splits<'_> {
    /// The [`DataRow::id`] of each training row, without tokenizing any.
    pub fn train_row_ids(&self) -> Result<Vec<u64>> {
        let mut ids = Vec::new();
        self.visit_train_rows(|row| {
            ids.push(row.id());
            ControlFlow::Continue(())
        })?;
        Ok(ids)
    }

    /// The labels that the training rows' completions are, if they are labels. No row is tokenized.
    pub fn train_labels(&self) -> Result<Vec<String>> {
        let mut counter = LabelCounter::default();
        self.visit_train_rows(|row| {
            counter.add(row);
            if counter.may_be_labels() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;

        let labels = counter.finish();
        // These labels stand beside plain texts, and so are no completions.
        if labels.unread_column.is_some() {
            return Ok(Vec::new());
        }
        Ok(labels.counts.into_keys().collect())
    }

    /// Calls `visit` with each good training row, until it breaks.
    fn visit_train_rows(&self, mut visit: impl FnMut(&DataRow) -> ControlFlow<()>) -> Result<()> {
        let mut rows_left = self.experiment.train.train_rows.unwrap_or(usize::MAX);
        for source in &self.sources {
            // This counts on through the source's files, and counts bad rows too.
            let mut row_index = 0;
            for part in source.files.train.parts() {
                if rows_left == 0 {
                    return Ok(());
                }
                part.read(&source.reader, &mut |row, _| {
                    if let Ok(row) = row
                        && source.has_row(Split::Train, row_index)
                    {
                        match visit(&row) {
                            ControlFlow::Continue(()) => rows_left -= 1,
                            ControlFlow::Break(()) => rows_left = 0,
                        }
                    }
                    row_index += 1;
                    if rows_left > 0 { Ok(ControlFlow::Continue(())) } else { Ok(ControlFlow::Break(())) }
                })?;
            }
        }
        Ok(())
    }

    /// Loads a split, or gives `None` if it has no file or the config limits it to no rows.
    pub fn load(&self, split: Split, encoder: &Encoder, reporter: &dyn Reporter) -> Result<Option<Dataset>> {
        let mut no_source_builders: [DatasetBuilder; 0] = [];
        self.load_with_source_builders(split, encoder, &mut no_source_builders, reporter)
    }

    /// Loads one source's rows of the validation split, or gives `None` if it has none.
    pub fn load_source_val(
        &self,
        source: usize,
        encoder: &Encoder,
        reporter: &dyn Reporter,
    ) -> Result<Option<Dataset>> {
        let val = self.load_val(encoder, reporter)?;
        Ok(val.by_source.into_iter().nth(source).flatten())
    }

    /// Loads the validation split, and if there are several sources, each one's rows as a dataset of their own.
    pub(in crate::data) fn load_val(&self, encoder: &Encoder, reporter: &dyn Reporter) -> Result<ValRows> {
        let mut source_builders = Vec::new();
        if self.sources.len() > 1 {
            source_builders.resize_with(self.sources.len(), || DatasetBuilder::for_sources(1));
        }
        let whole = self.load_with_source_builders(Split::Val, encoder, &mut source_builders, reporter)?;

        let mut by_source = Vec::new();
        for builder in source_builders {
            let data = if builder.stats().sequences > 0 { Some(builder.finish()?) } else { None };
            by_source.push(data);
        }
        Ok(ValRows { whole, by_source })
    }

    /// Loads a split, and also adds each source's rows to the one of `source_builders` that has its index, if there is
    /// one. `train_rows` limits all the sources together, and `val_rows` each.
    fn load_with_source_builders(
        &self,
        split: Split,
        encoder: &Encoder,
        source_builders: &mut [DatasetBuilder],
        reporter: &dyn Reporter,
    ) -> Result<Option<Dataset>> {
        let config = &self.experiment.train;
        let mut whole = DatasetBuilder::for_sources(self.sources.len());

        for (index, source) in self.sources.iter().enumerate() {
            let Some(shards) = source.shards(split) else { continue };
            let limit = match split {
                Split::Train => config.train_rows.map(|rows| rows.saturating_sub(whole.stats().rows)),
                Split::Val => config.val_rows,
                Split::Test => None,
            };
            if limit == Some(0) {
                continue;
            }

            let source_encoder = self.source_encoder(index, encoder)?;
            let loader = SourceLoader {
                index,
                shards,
                reader: &source.reader_of(split),
                encoder: source_encoder.as_ref().unwrap_or(encoder),
                workers: config.dataloader_num_workers,
                limit: limit.unwrap_or(usize::MAX),
                rows_read: source.rows_read(split),
                keep: &|row| source.has_row(split, row),
                part: source.shares_files(split).then_some(split.name()),
                weight: self.weight_of(source, split),
            };

            let mut builders = vec![&mut whole];
            if let Some(source_builder) = source_builders.get_mut(index) {
                builders.push(source_builder);
            }
            DatasetBuilder::add_source(&mut builders, &loader, reporter)?;
        }

        if !whole.has_sources() {
            return Ok(None);
        }
        whole.finish().map(Some)
    }

    /// A source's `weight`, which applies only to its training rows.
    fn weight_of(&self, source: &FoundSource, split: Split) -> Option<Weight> {
        if split != Split::Train {
            return None;
        }
        let repeats = source.settings.weight?;
        Some(Weight { repeats, key: Key(self.experiment.data.random_seed).named("weight") })
    }

    /// The encoder of a source that has a system prompt or a teacher of its own.
    pub(in crate::data) fn source_encoder(&self, source: usize, usual: &Encoder) -> Result<Option<Encoder>> {
        let settings = &self.sources[source].settings;
        if settings.system_prompt.is_none() && settings.teacher.is_none() {
            return Ok(None);
        }

        let mut config = self.experiment.train.clone();
        if let Some(system_prompt) = &settings.system_prompt {
            config.system_prompt.clone_from(system_prompt);
        }
        if settings.teacher.is_some() {
            config.teacher.clone_from(&settings.teacher);
        }
        usual.for_config(&config).map(Some)
    }
}

impl Dataset {
    /// Loads the rows of any file, up to `limit`.
    pub(super) fn of_file(
        path: &Path,
        limit: Option<usize>,
        reader: &Reader,
        config: &TrainConfig,
        encoder: &Encoder,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let loader = SourceLoader {
            index: 0,
            shards: &Shards::one(path),
            reader,
            encoder,
            workers: config.dataloader_num_workers,
            limit: limit.unwrap_or(usize::MAX),
            rows_read: usize::MAX,
            keep: &|_| true,
            part: None,
            weight: None,
        };

        let mut builder = DatasetBuilder::for_sources(1);
        DatasetBuilder::add_source(&mut [&mut builder], &loader, reporter)?;
        builder.finish()
    }
}
