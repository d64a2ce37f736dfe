//! The form in which a run keeps a dataset: a safetensors file of its tokens, with what is known of its rows as JSON.
//!
//! This is part of the run folder's format. A new field needs a default, and no name may change.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    dataset::{Dataset, SourcePart},
    lesson::StoredLessons,
    reference::WholeReply,
    row_tools::RowTools,
    sample::Sample,
    stats::Stats,
};
use crate::{
    data::read::Reader,
    error::{Error, Result},
    files::TensorFile,
};

const DESCRIPTION: &str = "description";
const ROW_IDS: &str = "row_ids";
const TEACHER_PROMPT_ENDS: &str = "teacher_prompt_ends";

/// All of a dataset that is not a long list.
#[derive(Serialize, Deserialize)]
struct Description<'a> {
    path: Cow<'a, Path>,
    part: Option<String>,
    sources: Vec<StoredSource>,
    text_rows: usize,
    first_unpaired_line: Option<usize>,
    first_line_without_reply: Option<usize>,
    stats: Cow<'a, Stats>,
    samples: Cow<'a, [Sample]>,
    #[serde(default)]
    whole_replies: Cow<'a, BTreeMap<usize, WholeReply>>,
    #[serde(default)]
    tools: Cow<'a, RowTools>,
    #[serde(default)]
    first_line_with_only_calls: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct StoredSource {
    path: PathBuf,
    index: usize,
    rows: usize,
    tokens: usize,
    trained_tokens: usize,
    in_an_epoch: usize,
}

impl From<&SourcePart> for StoredSource {
    fn from(source: &SourcePart) -> Self {
        let &SourcePart { index, rows, tokens, trained_tokens, in_an_epoch, .. } = source;
        Self { path: source.path.clone(), index, rows, tokens, trained_tokens, in_an_epoch }
    }
}

impl From<StoredSource> for SourcePart {
    fn from(StoredSource { path, index, rows, tokens, trained_tokens, in_an_epoch }: StoredSource) -> Self {
        Self { path, files: Vec::new(), reader: Reader::default(), index, rows, tokens, trained_tokens, in_an_epoch }
    }
}

/// A list as a tensor of one dimension. `dtype` need only have the size of `T`, since [`values`] reads the bytes back.
fn view<T: Pod>(dtype: Dtype, values: &[T]) -> Result<TensorView<'_>> {
    TensorView::new(dtype, vec![values.len()], cast_slice(values)).map_err(Error::failure)
}

fn values<T: Pod>(file: &SafeTensors, name: &str) -> Result<Vec<T>> {
    let tensor = file.tensor(name).map_err(Error::failure)?;
    Ok(pod_collect_to_vec(tensor.data()))
}

/// Only the dataset of an objective with a teacher has these tensors.
fn read_lessons(file: &SafeTensors) -> Result<StoredLessons> {
    if !file.names().contains(&TEACHER_PROMPT_ENDS) {
        return Ok(StoredLessons::default());
    }
    Ok(StoredLessons {
        prompt_tokens: values(file, "teacher_prompt_tokens")?,
        prompt_ends: values(file, TEACHER_PROMPT_ENDS)?,
        unanswered: values(file, "unanswered")?,
    })
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(Error::failure)
}

impl Dataset {
    /// The contents of its file. Equal datasets give equal bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let description = Description {
            path: Cow::Borrowed(&self.path),
            part: self.part.clone(),
            sources: self.sources.iter().map(StoredSource::from).collect(),
            text_rows: self.text_rows,
            first_unpaired_line: self.first_unpaired_line,
            first_line_without_reply: self.first_line_without_reply,
            stats: Cow::Borrowed(&self.stats),
            samples: Cow::Borrowed(&self.samples),
            whole_replies: Cow::Borrowed(&self.whole_replies),
            tools: Cow::Borrowed(&self.tools),
            first_line_with_only_calls: self.first_line_with_only_calls,
        };
        let description = serde_json::to_vec(&description).map_err(Error::failure)?;
        let problems = serde_json::to_vec(&self.problems).map_err(Error::failure)?;

        let mut tensors = vec![
            (DESCRIPTION, view(Dtype::U8, &description)?),
            ("problems", view(Dtype::U8, &problems)?),
            ("tokens", view(Dtype::U32, &self.tokens)?),
            ("sequence_ends", view(Dtype::I64, &self.sequence_ends)?),
            ("sequence_rows", view(Dtype::U32, &self.sequence_rows)?),
            ("rejected_tokens", view(Dtype::U32, &self.rejected_tokens)?),
            ("rejected_ends", view(Dtype::I64, &self.rejected_ends)?),
            ("weighted", view(Dtype::U32, self.weighted.as_deref().unwrap_or_default())?),
            ("lines", view(Dtype::U32, &self.lines)?),
            ("skipped", view(Dtype::U32, &self.skipped)?),
            (ROW_IDS, view(Dtype::I64, &self.row_ids)?),
        ];
        if self.side_count() > 0 {
            tensors.push(("teacher_prompt_tokens", view(Dtype::U32, &self.lessons.prompt_tokens)?));
            tensors.push((TEACHER_PROMPT_ENDS, view(Dtype::I64, &self.lessons.prompt_ends)?));
            tensors.push(("unanswered", view(Dtype::U32, &self.lessons.unanswered)?));
        }
        safetensors::serialize(tensors, None).map_err(Error::failure)
    }

    /// The dataset whose [`Self::to_bytes`] gave these bytes. It does not know its files, so it cannot read them again.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let file = SafeTensors::deserialize(bytes).map_err(Error::failure)?;
        let description: Description = parse(&values(&file, DESCRIPTION)?)?;
        let weighted = values(&file, "weighted")?;

        Ok(Self {
            path: description.path.into_owned(),
            part: description.part,
            sources: description.sources.into_iter().map(SourcePart::from).collect(),
            text_rows: description.text_rows,
            first_unpaired_line: description.first_unpaired_line,
            first_line_without_reply: description.first_line_without_reply,
            stats: description.stats.into_owned(),
            samples: description.samples.into_owned(),
            whole_replies: description.whole_replies.into_owned(),
            tools: description.tools.into_owned(),
            first_line_with_only_calls: description.first_line_with_only_calls,
            problems: parse(&values(&file, "problems")?)?,
            tokens: values(&file, "tokens")?,
            sequence_ends: values(&file, "sequence_ends")?,
            sequence_rows: values(&file, "sequence_rows")?,
            rejected_tokens: values(&file, "rejected_tokens")?,
            rejected_ends: values(&file, "rejected_ends")?,
            weighted: if weighted.is_empty() { None } else { Some(weighted) },
            lessons: read_lessons(&file)?,
            lines: values(&file, "lines")?,
            skipped: values(&file, "skipped")?,
            row_ids: values(&file, ROW_IDS)?,
        })
    }

    /// The [`Self::row_ids`] of the dataset in a file, without reading its tokens.
    pub fn stored_row_ids(path: &Path) -> Result<Vec<u64>> {
        let bytes = TensorFile::open(path)?.read_bytes(ROW_IDS)?;
        Ok(pod_collect_to_vec(&bytes))
    }

    /// The counts of the dataset in a file, without reading its tokens.
    pub fn stored_stats(path: &Path) -> Result<Stats> {
        let json = TensorFile::open(path)?.read_bytes(DESCRIPTION)?;
        Ok(parse::<Description>(&json)?.stats.into_owned())
    }
}
