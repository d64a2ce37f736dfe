//! Chooses the rows on which a fused adapter is taught and validated.
//!
//! They are copied from each run's data, and not named by its paths. The runs may have split their files by different
//! settings, of which one experiment can have only one, and those files may change.

use std::collections::BTreeMap;

use super::parts::Part;
use crate::{
    config::{Columns, DataSource, EvalSet, ObjectiveName, Piece},
    data::{Content, Record, Split, Splits, WrittenRow, message, same_column_name},
    error::{Result, bail},
    report::Reporter,
    runs,
    text::quote,
};

/// The rows that one adapter has from one source.
pub struct SourceRows {
    /// The index of the adapter among those that are fused.
    pub part: usize,
    pub name: String,
    pub columns: Option<Columns>,
    pub system_prompt: Option<String>,
    pub train: Vec<Record>,
    pub val: Vec<Record>,
    /// How often each training row is in an epoch.
    pub weight: f64,
}

/// The sources of all the adapters. Each adapter gets up to `max_train` of the rows that it was trained on, and up to
/// `max_val` of its validation rows on which none of them was trained.
pub fn choose(parts: &[Part], max_train: usize, max_val: usize, reporter: &dyn Reporter) -> Result<Vec<SourceRows>> {
    let is_trained_by = |part: &Part, id: u64| part.trained_ids.binary_search(&id).is_ok();

    let mut all: Vec<SourceRows> = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        let read = |splits: Splits| {
            let train = sample(&splits, Split::Train, max_train, |id| is_trained_by(part, id), reporter)?;
            let is_unseen = |id| !parts.iter().any(|part| is_trained_by(part, id));
            let val = sample(&splits, Split::Val, max_val, is_unseen, reporter)?;
            Ok(by_source(index, &splits, train, val))
        };
        let name = quote(&part.name);
        let sources = runs::with_own_splits(&part.run, reporter, read)
            .map_err(|error| error.within(format_args!("the rows of {name} cannot be read")))?;
        if sources.is_empty() {
            bail!("the data of {name} no longer has any of the rows that it was trained on");
        }

        for mut source in sources {
            source.name = EvalSet::name_for(part.name.as_ref(), |name| all.iter().any(|other| other.name == name));
            all.push(source);
        }
    }

    balance(&mut all, parts.len());
    Ok(all)
}

/// Up to `limit` of a split's rows whose ids are wanted. An id is a hash, so the lowest ones are a random sample.
fn sample(
    splits: &Splits,
    split: Split,
    limit: usize,
    is_wanted: impl Fn(u64) -> bool,
    reporter: &dyn Reporter,
) -> Result<Vec<WrittenRow>> {
    let mut by_id = BTreeMap::new();
    splits.visit_written_rows(split, reporter, |written| {
        let id = written.row.id();
        if is_wanted(id) {
            by_id.entry(id).or_insert(written);
        }
        if by_id.len() > limit {
            by_id.pop_last();
        }
    })?;
    Ok(by_id.into_values().collect())
}

/// Sorts one run's rows by their sources, and leaves out a source that has none to train on. They have no names yet.
fn by_source(part: usize, splits: &Splits, train: Vec<WrittenRow>, val: Vec<WrittenRow>) -> Vec<SourceRows> {
    // Pairs and the references of rewards are not what the adapter writes. Given only prompts, the teacher writes replies.
    let objective = splits.experiment.train.objective;
    let keeps_replies = !objective.takes_pairs() && objective != ObjectiveName::Grpo;

    let mut sources = Vec::new();
    for (index, DataSource { columns, system_prompt, .. }) in splits.sources_as_read().into_iter().enumerate() {
        let mut columns = if keeps_replies { columns } else { columns.and_then(columns_of_template) };
        // Under a teacher, a text is taken for a prompt unless `columns` says that it is a text.
        let mut rows = train.iter().filter(|written| written.source == index);
        if keeps_replies && columns.is_none() && rows.all(|written| matches!(written.row.content, Content::Text(_))) {
            columns = Some(Columns { text: Some("text".into()), ..Columns::default() });
        }

        let records_of = |rows: &[WrittenRow]| -> Vec<Record> {
            let of_source = rows.iter().filter(|written| written.source == index);
            if keeps_replies {
                return of_source.map(|written| written.record.clone()).collect();
            }
            of_source.map(|written| prompt_alone(written, columns.as_ref())).collect()
        };

        let train = records_of(&train);
        let val = records_of(&val);
        if !train.is_empty() {
            let system_prompt = system_prompt.flatten();
            sources.push(SourceRows { part, name: String::new(), columns, system_prompt, train, val, weight: 1.0 });
        }
    }
    sources
}

/// The columns that make a prompt by a template, if there is one. The fused adapter must record that template.
fn columns_of_template(columns: Columns) -> Option<Columns> {
    let Columns { prompt_template, system, history, ignore, .. } = columns;
    Some(Columns { prompt_template: Some(prompt_template?), system, history, ignore, ..Columns::default() })
}

/// A row without its replies. With a `template` it has the columns that go into that, and otherwise the usual ones.
fn prompt_alone(written: &WrittenRow, template: Option<&Columns>) -> Record {
    if let Some(Columns { prompt_template: Some(templates), system, history, .. }) = template {
        let pieces = templates.parsed();
        let mut needed: Vec<_> = pieces.iter().flatten().filter_map(Piece::column).collect();
        needed.push(system.as_deref().unwrap_or("system"));
        needed.push(history.as_deref().unwrap_or("history"));
        needed.push("tools");

        let mut record = written.record.clone();
        record.retain(|name, _| needed.iter().any(|column| same_column_name(name, column)));
        return record;
    }

    let mut record = Record::new();
    match &written.row.content {
        Content::Text(prompt) | Content::Pair { system: None, prompt, .. } => {
            record.insert("prompt".into(), prompt.as_str().into());
        }
        Content::Pair { system: Some(system), prompt, .. } => {
            record.insert("messages".into(), vec![message("system", system), message("user", prompt)].into());
        }
        Content::Chat { messages, tools, first_trained } => {
            let is_reply = |index: &usize| messages[*index]["role"] == "assistant";
            let prompt_length = (*first_trained..messages.len()).find(is_reply).unwrap_or(messages.len());
            record.insert("messages".into(), messages[..prompt_length].to_vec().into());
            if let Some(tools) = tools {
                record.insert("tools".into(), tools.clone());
            }
        }
    }
    record
}

/// Repeats the rows of the adapters that have fewer, so that each has the same share of the few steps.
fn balance(sources: &mut [SourceRows], parts: usize) {
    let mut counts = vec![0; parts];
    for source in sources.iter() {
        counts[source.part] += source.train.len();
    }

    let most = counts.iter().copied().max().unwrap_or(0);
    for source in sources {
        let weight = most as f64 / counts[source.part] as f64;
        source.weight = (weight * 100.0).round() / 100.0;
    }
}
