//! Builds a [`Dataset`] from the rows of its sources, as they are loaded.

use super::{
    dataset::{Dataset, SourcePart},
    encoder::Encoder,
    load::{LoadedRow, SourceLoader, Weight},
    problem::only_calls_tools,
    sample::Sample,
    stats::Stats,
};
use crate::{
    data::row::{Content, LabelCounter},
    error::{Error, Result, input_error},
    random::Key,
    report::Reporter,
    text::{display_path, list, plural},
};

/// How many rows are kept as samples. Each source gives an equal share, from its first rows.
const MAX_SAMPLES: usize = 100;

/// A dataset to which sources are still being added.
pub struct DatasetBuilder {
    data: Dataset,
    label_counter: LabelCounter,
    samples_per_source: usize,
    /// The size of the dataset without the source that is being added.
    before_source: Size,
}

/// A dataset's counts. Their growth while a source is added is that source's share.
#[derive(Default)]
struct Size {
    rows: usize,
    tokens: usize,
    trained_tokens: usize,
    stored_sequences: usize,
    in_an_epoch: usize,
    samples: usize,
}

impl Size {
    fn of(data: &Dataset) -> Self {
        Self {
            rows: data.stats.rows,
            tokens: data.stats.tokens,
            trained_tokens: data.stats.trained_tokens,
            stored_sequences: data.sequence_ends.len(),
            in_an_epoch: data.len(),
            samples: data.samples.len(),
        }
    }
}

impl DatasetBuilder {
    /// An empty dataset, to which at most this many sources will be added.
    pub fn for_sources(count: usize) -> Self {
        Self {
            data: Dataset::default(),
            label_counter: LabelCounter::default(),
            samples_per_source: MAX_SAMPLES.div_ceil(count),
            before_source: Size::default(),
        }
    }

    /// The counts of the rows so far. Those of labels and duplicates are left for [`Self::finish`].
    pub fn stats(&self) -> &Stats {
        &self.data.stats
    }

    pub fn has_sources(&self) -> bool {
        !self.data.sources.is_empty()
    }

    /// Encodes the rows of one more source once, and adds them to each of `builders`.
    pub fn add_source(builders: &mut [&mut Self], source: &SourceLoader, reporter: &dyn Reporter) -> Result<()> {
        source.for_each_row(reporter, &mut |row| {
            for builder in builders.iter_mut() {
                match &row {
                    Ok(row) => builder.add_row(row, source.encoder),
                    Err(error) => builder.skip_row(error),
                }
            }
        })?;

        for builder in builders {
            builder.end_source(source);
        }
        Ok(())
    }

    fn add_row(&mut self, LoadedRow { row, encoded }: &LoadedRow, encoder: &Encoder) {
        let data = &mut self.data;
        // A reply that was cut is kept whole too, by its sequence's index, which now counts from the dataset's start.
        for (&index, whole) in &encoded.whole_replies {
            data.whole_replies.insert(data.sequence_ends.len() + index, whole.clone());
        }
        // This row is not counted yet, so the count is its index.
        let row_index = data.stats.rows;
        for sequence in encoded.sequences() {
            data.push_sequence(sequence, row_index);
        }
        for prompt in encoded.teacher_prompts.iter().flatten() {
            data.lessons.push_prompt(prompt);
        }
        if encoded.is_unanswered && !encoded.sequences.is_empty() {
            data.lessons.unanswered.push(data.sequence_ends.len() as u32 - 1);
        }
        if let Some(rejected) = encoded.rejected() {
            data.push_rejected(rejected);
        }
        data.lines.push(row.line as u32);
        data.row_ids.push(row.id());
        data.tools.push(row_index, &row.content);

        if data.first_unpaired_line.is_none() && row.rejected.is_none() {
            data.first_unpaired_line = Some(row.line);
        }
        let has_reply = !row.content.reply().is_empty() || row.content.calls_of_reply().is_some();
        if data.first_line_without_reply.is_none() && !has_reply {
            data.first_line_without_reply = Some(row.line);
        }
        if data.first_line_with_only_calls.is_none() && only_calls_tools(&row.content, encoder) {
            data.first_line_with_only_calls = Some(row.line);
        }
        if matches!(row.content, Content::Text(_)) {
            data.text_rows += 1;
        }
        data.stats.count_row(row, encoded, encoder);
        self.label_counter.add(row);

        if data.samples.len() < self.before_source.samples + self.samples_per_source {
            let last_sequence = if encoded.sequences.is_empty() { None } else { Some(data.sequence_ends.len() - 1) };
            // A source is listed only once it has ended, so this is the index that it will have.
            let source_index = data.sources.len();
            data.samples.push(Sample::new(row, encoded, last_sequence, source_index, encoder));
        }
    }

    fn skip_row(&mut self, error: &Error) {
        // A skipped row is recorded as the number of rows that came before it.
        self.data.skipped.push(self.data.stats.rows as u32);
        self.data.stats.count_skipped(error);
    }

    /// Applies the weight of the source whose rows have just been added, and records its counts.
    fn end_source(&mut self, source: &SourceLoader) {
        if let Some(weight) = source.weight {
            self.apply_weight(weight);
        } else if self.data.weighted.is_some() {
            // An earlier source has a weight, so an epoch is a list of sequences, and this source's must be in it too.
            self.apply_weight(Weight { repeats: 1.0, key: Key::default() });
        }
        // `part` is the split's name, if the split is only some of the rows of its files.
        if let Some(part) = source.part {
            self.data.part = Some(part.into());
        }

        let before = &self.before_source;
        let after = Size::of(&self.data);
        self.data.sources.push(SourcePart {
            path: source.shards.name.clone(),
            files: source.shards.files.clone(),
            reader: source.reader.clone(),
            index: source.index,
            rows: after.rows - before.rows,
            tokens: after.tokens - before.tokens,
            trained_tokens: after.trained_tokens - before.trained_tokens,
            in_an_epoch: after.in_an_epoch - before.in_an_epoch,
        });
        self.before_source = after;
    }

    /// Puts the last source's sequences into an epoch as often as its weight says, and at least one of them.
    fn apply_weight(&mut self, weight: Weight) {
        let first = self.before_source.stored_sequences as u32;
        let end = self.data.sequence_ends.len() as u32;
        let mut sequences: Vec<_> = (first..end).collect();
        // The order decides which sequences are taken for the fractional part of the weight.
        weight.key.draws().shuffle(&mut sequences);

        // The margin keeps 0.29 × 100, which is a little below 29 in binary, at 29.
        let count = ((sequences.len() as f64 * weight.repeats + 1e-9) as usize).max(1);
        // If this is the first source with a weight, each sequence of the earlier ones is in an epoch once.
        let weighted = self.data.weighted.get_or_insert_with(|| (0..first).collect());
        weighted.extend(sequences.iter().cycle().take(count));
        // This keeps a row's sequences together, and lets one be found by a binary search.
        weighted.sort();
    }

    /// Counts labels and duplicates, and explains why if no row gave a sequence.
    pub fn finish(self) -> Result<Dataset> {
        let mut data = self.data;
        data.path = match &data.sources[..] {
            [only] => only.path.clone(),
            several => list(several.iter().map(|source| display_path(&source.path))).into(),
        };
        if data.stats.sequences == 0 {
            return Err(empty_dataset_error(&data));
        }

        if let Some(weighted) = &data.weighted {
            data.samples = samples_in_epoch(data.samples, weighted);
        }
        data.tokens.shrink_to_fit();

        let labels = self.label_counter.finish();
        data.stats.labels = labels.counts;
        data.stats.unread_label_column = labels.unread_column;

        let sorted_hashes = data.row_hashes();
        data.stats.duplicates = sorted_hashes.windows(2).filter(|pair| pair[0] == pair[1]).count();
        Ok(data)
    }
}

/// Makes each sample point at its sequence's place among the `weighted` ones. A sample whose sequence is not among them
/// is left out.
fn samples_in_epoch(samples: Vec<Sample>, weighted: &[u32]) -> Vec<Sample> {
    let mut kept = Vec::new();
    for mut sample in samples {
        if let Some(stored) = sample.sequence {
            let Ok(place) = weighted.binary_search(&(stored as u32)) else { continue };
            sample.sequence = Some(place);
        }
        kept.push(sample);
    }
    kept
}

/// Explains why a dataset has no sequence.
fn empty_dataset_error(data: &Dataset) -> Error {
    let stats = &data.stats;
    let file = display_path(&data.path);
    let rows = plural(stats.rows, "row");

    if stats.cut + stats.too_long > 0 {
        let error = input_error!("{file}: `max_seq_length` cuts all that would be trained from its {rows}; raise it");
        return error.note("If it is not set, it is the model's context.").at_key("max_seq_length");
    }
    if stats.rows > 0 {
        return input_error!("{file} has nothing to train: its {rows} have no assistant turn");
    }
    match &stats.first_skipped {
        Some(first) => input_error!("{file} has only bad rows, such as {first}"),
        None => input_error!("{file} has no rows"),
    }
}
