//! Gives a task of Label Studio's JSON export the columns that a table would have.
//!
//! A task has its inputs under `data`. Each of its `annotations` has a `result` with an entry for each control that was
//! filled in: the control is `from_name`, and the answer is in `value`, under a key that depends on the control's type.

use serde_json::{Value, json};

use super::{
    cells::Record,
    columns::{RowFormat, same_column_name},
    unknown_columns::with_guess,
};
use crate::{
    config::Columns,
    error::{Result, bail, input_error},
    text::{list, quote},
};

/// The columns that a task stands for. A record that is no task, or has the columns of a known format itself, stays as
/// it is.
pub fn with_label_studio_columns(record: Record, columns: Option<&Columns>) -> Result<Record> {
    if !is_task(&record) {
        return Ok(record);
    }

    let names: Vec<_> = record.keys().map(String::as_str).collect();
    let has_own_columns = RowFormat::detect(&names, columns).is_some();
    if has_own_columns { Ok(record) } else { columns_of_task(&record, columns) }
}

fn is_task(record: &Record) -> bool {
    let Some(Value::Array(annotations)) = record.get("annotations") else { return false };
    record.get("data").is_some_and(Value::is_object) && annotations.iter().all(|one| one["result"].is_array())
}

/// A task's inputs, and a column for each control. Unless those have usual names or the config names them, the one
/// input is the `prompt`, and the one answer is the `completion`.
fn columns_of_task(task: &Record, columns: Option<&Columns>) -> Result<Record> {
    let inputs = task["data"].as_object().cloned().unwrap_or_default();
    let answers = agreed_answers(&task["annotations"])?;

    let mut record = inputs.clone();
    for answer in &answers {
        record.insert(answer.control.into(), answer.value.clone());
    }

    if let Some(columns) = columns {
        // A task that has yet to be answered has an empty reply, and can still be asked.
        if let Some(completion) = &columns.completion {
            record.entry(completion).or_insert(Value::Null);
        }
        return Ok(record);
    }

    // A `text` alone is not enough, since the answers beside it would go unread.
    let names: Vec<_> = record.keys().map(String::as_str).collect();
    let usual_format = RowFormat::detect(&names, None);
    if usual_format.is_some_and(|format| !matches!(format, RowFormat::Text(_))) {
        return Ok(record);
    }

    let Some(input) = answered_input(&inputs, &answers) else { return Ok(record) };
    if let [first, _, ..] = &answers[..] {
        let controls = list(answers.iter().map(|answer| quote(answer.control)));
        let error = input_error!("this task of Label Studio has several answers: {controls}");
        return Err(with_guess(error, json!({"prompt": input, "completion": first.control})));
    }

    let mut record = inputs.clone();
    let prompt = record.shift_remove(input).unwrap_or_default();
    record.insert("prompt".into(), prompt);
    record.insert("completion".into(), answers.first().map(|answer| answer.value.clone()).unwrap_or_default());
    Ok(record)
}

/// What was entered in one control.
#[derive(PartialEq)]
struct Answer<'a> {
    control: &'a str,
    /// The name of the element that it is about, which is usually that of an input too.
    target: &'a str,
    value: Value,
}

/// The input that the answers are about: the only one, or the one that an answer's `target` names, or else `text`.
fn answered_input<'a>(inputs: &'a Record, answers: &[Answer]) -> Option<&'a str> {
    let names: Vec<_> = inputs.keys().map(String::as_str).collect();
    if let [only] = names[..] {
        return Some(only);
    }

    let mut wanted = answers.iter().map(|answer| answer.target).chain(["text"]);
    wanted.find_map(|wanted| names.iter().copied().find(|name| same_column_name(name, wanted)))
}

/// The answers of the annotation that is marked as the ground truth, or else those on which all agree.
fn agreed_answers(annotations: &Value) -> Result<Vec<Answer<'_>>> {
    let mut annotations: Vec<_> = annotations.as_array().into_iter().flatten().collect();
    annotations.retain(|annotation| annotation["was_cancelled"] != true);
    if let Some(truth) = annotations.iter().find(|annotation| annotation["ground_truth"] == true) {
        return answers_of(truth);
    }

    let Some((first, others)) = annotations.split_first() else { return Ok(Vec::new()) };
    let answers = answers_of(first)?;
    for other in others {
        if answers_of(other)? != answers {
            bail!(
                "the annotations of this task of Label Studio disagree; delete the wrong ones, or mark the ground truth"
            );
        }
    }
    Ok(answers)
}

/// An annotation's answers, in the order of their controls' names.
fn answers_of(annotation: &Value) -> Result<Vec<Answer<'_>>> {
    let mut answers = Vec::new();
    for result in annotation["result"].as_array().into_iter().flatten() {
        // An entry that names no control is no answer.
        let Some(control) = result["from_name"].as_str() else { continue };
        let Some(value) = answer_value(result) else {
            let kind = quote(result["type"].as_str().unwrap_or_default());
            bail!("{} is of Label Studio's type {kind}, and only choices, texts and numbers are read", quote(control));
        };
        answers.push(Answer { control, target: result["to_name"].as_str().unwrap_or_default(), value });
    }
    answers.sort_by_key(|answer| answer.control);
    Ok(answers)
}

fn answer_value(result: &Value) -> Option<Value> {
    let value = &result["value"];
    match result["type"].as_str()? {
        "choices" => joined(&value["choices"], ", "),
        "textarea" => joined(&value["text"], "\n"),
        kind @ ("rating" | "number" | "datetime") => value.get(kind).cloned(),
        _ => None,
    }
}

fn joined(texts: &Value, separator: &str) -> Option<Value> {
    let texts: Option<Vec<_>> = texts.as_array()?.iter().map(Value::as_str).collect();
    Some(texts?.join(separator).into())
}
