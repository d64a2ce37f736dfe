//! Puts a message that a user has typed or sent into the form that `prompt_template` gave the training prompts.
//!
//! A message is the value of the template's column. If there are several columns it names them as *fields*, in a JSON
//! object or in lines of `name: value`. A message that has the form already stays as it is.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};

use super::{
    cells::Record,
    columns::{is_one_of, same_column_name},
    prompt_template::{fill_in, find_cell, fitting_template},
};
use crate::{
    config::{Columns, Piece, PromptTemplates, TrainConfig},
    error::{Error, Result, bail, input_error},
    text::{list, quote},
};

/// The template that leaves a message as it is.
const AS_IT_IS: &str = "{message}";
const HOW_TO_NAME_FIELDS: &str = "Write a line `name: value` for each field, or a JSON object.";

/// How a prompt is made from named values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MessageForm {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt_template: Option<PromptTemplates>,
    /// How the training rows were read, so that a file like them can be.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Columns>,
}

/// The texts of one template: before its first column, between its columns, and after its last.
pub struct Frame(pub Vec<String>);

impl MessageForm {
    /// If the config's sources have different templates, a message chooses one by its fields, or else stays as it is.
    pub fn of_config(config: &TrainConfig) -> Self {
        let of_sources = config.columns_of_sources().into_iter().flatten();
        let mut templates: Vec<_> = of_sources.filter_map(|columns| columns.prompt_template).collect();
        templates.dedup();

        let prompt_template = if templates.len() > 1 {
            let mut texts: Vec<_> = templates.iter().flat_map(PromptTemplates::texts).cloned().collect();
            texts.push(AS_IT_IS.into());
            Some(PromptTemplates::Several(texts))
        } else {
            templates.pop()
        };
        Self { prompt_template, columns: config.columns.clone() }
    }

    fn templates(&self) -> Vec<Vec<Piece<'_>>> {
        self.prompt_template.as_ref().map(PromptTemplates::parsed).unwrap_or_default()
    }

    /// The names of all the fields.
    pub fn fields(&self) -> Vec<&str> {
        columns_of(self.templates().iter().flatten())
    }

    /// The fields of the last template, which is the one that a message takes if it fits no other.
    fn required_fields(&self) -> Vec<&str> {
        columns_of(self.templates().last().into_iter().flatten())
    }

    /// What goes around a message that names no field: the last template's frame, if that template has only one field.
    pub fn frame_of_plain_message(&self) -> Option<Frame> {
        if self.required_fields().len() != 1 {
            return None;
        }
        self.frames().pop()
    }

    pub fn frames(&self) -> Vec<Frame> {
        self.templates().iter().map(|template| Frame::of(template)).collect()
    }

    /// Whether a text is sure to be in one of the forms.
    pub fn is_filled(&self, text: &str) -> bool {
        self.frames().iter().any(|frame| frame.is_distinctive() && frame.is_around(text))
    }

    /// A sentence that tells a user what becomes of their message, if anything does.
    pub fn hint(&self) -> Option<String> {
        let template = self.prompt_template.as_ref()?.texts().last()?;
        match &self.fields()[..] {
            [_] => Some(format!("A message is put into the form {template:?}.")),
            fields => Some(format!("The prompt has the fields {}. {HOW_TO_NAME_FIELDS}", quoted_list(fields))),
        }
    }

    /// The prompt for a message, and for any fields that are `given` apart from it.
    pub fn fill(&self, message: &str, given: &Record) -> Result<String> {
        if self.prompt_template.is_none() {
            if !given.is_empty() {
                bail!("fields are for a prompt that is made by a `prompt_template`, and this one is not");
            }
            return Ok(message.into());
        }

        let mut fields = given.clone();
        if let Some(named) = self.fields_named_in(message) {
            fields.extend(named);
        } else if let Some(prompt) = self.as_written(message)
            && given.is_empty()
        {
            return Ok(prompt);
        } else if !message.is_empty() || given.is_empty() {
            // The message is one field's value. Only an empty message beside given fields skips this, and adds nothing.
            fields.insert(self.field_for_message(given)?.into(), message.into());
        }
        self.fill_from(&fields)
    }

    /// Fills each of the user's messages. An earlier one that lacks fields stays as it is, as a row's history does.
    pub fn fill_conversation(&self, messages: &mut [Record], given: &Record) -> Result<()> {
        let of_user = messages.iter_mut().rev().filter(|message| message["role"] == "user");
        for (turns_back, message) in of_user.enumerate() {
            let Some(Value::String(content)) = message.get_mut("content") else { continue };
            match self.fill(content, given) {
                Ok(prompt) => *content = prompt,
                Err(error) if turns_back == 0 => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// The fields that a message names. With only one field, a message is its value whatever it looks like.
    fn fields_named_in(&self, message: &str) -> Option<Record> {
        let known = self.fields();
        if known.len() == 1 {
            return None;
        }
        if let Some(object) = json_fields(message) {
            return object.keys().any(|name| is_one_of(name, &known)).then_some(object);
        }

        // A template such as `Question: {question}` itself begins with `name:`. A message that has such a form already
        // is a finished prompt, and must not be read as lines of fields.
        for frame in self.frames() {
            if frame.has_opening() && frame.completed(message).is_some() {
                return None;
            }
        }
        line_fields(message, &known)
    }

    /// The prompt, if the message is one already.
    fn as_written(&self, message: &str) -> Option<String> {
        // A message that cannot be a field's value is either in the form or of no use, so any likeness is enough.
        let may_be_value = self.required_fields().len() == 1;
        let mut frames = self.frames().into_iter().filter(|frame| frame.is_distinctive() || !may_be_value);
        frames.find_map(|frame| frame.completed(message))
    }

    /// The field of which a plain message is the value: the only required one that is not `given`, or else the only
    /// other.
    fn field_for_message(&self, given: &Record) -> Result<&str> {
        let mut open = absent_from(given, self.required_fields());
        if open.is_empty() {
            open = absent_from(given, self.fields());
        }

        match open[..] {
            [only] => Ok(only),
            [] => bail!("each field of the prompt is given, so there is no place for a message"),
            _ => Err(lacking_error(&open)),
        }
    }

    /// The prompt that these fields make. It is an error if one is unknown, or one that the template needs is missing.
    fn fill_from(&self, fields: &Record) -> Result<String> {
        let known = self.fields();
        if let Some(unknown) = fields.keys().find(|name| !is_one_of(name, &known)) {
            bail!("the prompt has no field {}, only {}", quote(unknown), quoted_list(&known));
        }

        let templates = self.templates();
        let template = fitting_template(&templates, fields);
        let lacking = absent_from(fields, columns_of(template));
        if !lacking.is_empty() {
            return Err(lacking_error(&lacking));
        }
        fill_in(template, fields)
    }
}

impl Frame {
    fn of(template: &[Piece]) -> Self {
        let mut texts = Vec::new();
        let mut text = String::new();
        for piece in template {
            match piece {
                Piece::Text(more) => text.push_str(more),
                Piece::Column(_) => texts.push(std::mem::take(&mut text)),
            }
        }
        texts.push(text);
        Self(texts)
    }

    /// Whether it has more than the spaces and punctuation that any message might have.
    pub fn is_distinctive(&self) -> bool {
        self.0.concat().contains(|character: char| !character.is_whitespace() && !".,?!'\"".contains(character))
    }

    fn has_opening(&self) -> bool {
        self.0.first().is_some_and(|opening| !opening.is_empty())
    }

    /// Whether some values would make the template give this text.
    fn is_around(&self, text: &str) -> bool {
        let [opening, between @ .., ending] = &self.0[..] else { return false };
        let Some(mut rest) = text.strip_prefix(opening).and_then(|rest| rest.strip_suffix(ending)) else {
            return false;
        };

        for separator in between {
            let Some((_, after)) = rest.split_once(separator) else { return false };
            rest = after;
        }
        true
    }

    /// The text if it has this frame, with the white space at the frame's end, which shells and editors remove.
    fn completed(&self, text: &str) -> Option<String> {
        if self.is_around(text) {
            return Some(text.into());
        }

        let ending = self.0.last()?;
        let final_space = &ending[ending.trim_end().len()..];
        let completed = [text.trim_end(), final_space].concat();
        self.is_around(&completed).then_some(completed)
    }
}

/// The columns among some pieces, each once.
fn columns_of<'a: 'p, 'p>(pieces: impl IntoIterator<Item = &'p Piece<'a>>) -> Vec<&'a str> {
    let mut names = Vec::new();
    for name in pieces.into_iter().filter_map(Piece::column) {
        if !is_one_of(name, &names) {
            names.push(name);
        }
    }
    names
}

/// Those of the `names` that `fields` does not have.
fn absent_from<'a>(fields: &Record, mut names: Vec<&'a str>) -> Vec<&'a str> {
    names.retain(|name| find_cell(fields, name).is_none());
    names
}

fn quoted_list(names: &[&str]) -> String {
    list(names.iter().map(|name| quote(name)))
}

fn lacking_error(names: &[&str]) -> Error {
    input_error!("the prompt is made from several fields, and lacks {}", quoted_list(names)).note(HOW_TO_NAME_FIELDS)
}

/// The fields of a message that is a JSON object. A number is the text that was written, as it is in a data file.
fn json_fields(message: &str) -> Option<Record> {
    let raw_fields: IndexMap<String, &RawValue> = serde_json::from_str(message).ok()?;

    let mut fields = Record::new();
    for (name, raw) in raw_fields {
        let value: Value = serde_json::from_str(raw.get()).ok()?;
        fields.insert(name, if value.is_number() { raw.get().into() } else { value });
    }
    Some(fields)
}

/// The fields of a message that begins with `name:`. A value goes on until a line begins with another `known` name.
fn line_fields(message: &str, known: &[&str]) -> Option<Record> {
    let mut values: IndexMap<&str, String> = IndexMap::new();
    for line in message.trim_start().split_inclusive('\n') {
        if let Some((label, value)) = line.split_once(':')
            && let Some(&name) = known.iter().find(|name| same_column_name(name, label))
            && !values.contains_key(name)
        {
            values.insert(name, value.into());
        } else {
            // The line goes on with the last value. If there is none, the message does not begin with a field.
            let (_, value) = values.last_mut()?;
            value.push_str(line);
        }
    }

    if values.is_empty() {
        return None;
    }
    Some(values.into_iter().map(|(name, value)| (name.into(), value.trim().into())).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn fill(templates: &[&str], message: &str, given: Value) -> Result<String> {
        let form: MessageForm = serde_json::from_value(json!({"prompt_template": templates})).unwrap();
        form.fill(message, given.as_object().unwrap())
    }

    #[test]
    fn a_message_fills_its_template_once() {
        let one = ["Q: {q}\nA: "];
        let optional = ["{context}\n\nQ: {q}", "Q: {q}"];
        let two = ["Topic: {topic}\nAsk: {ask}\nSay:"];
        for (templates, message, expected) in [
            (&one[..], "why", "Q: why\nA: "),
            (&one, "Q: why", "Q: Q: why\nA: "),
            (&one, "Q: why\nA: ", "Q: why\nA: "),
            (&one, "Q: why\nA:", "Q: why\nA: "),
            (&one, r#"{"q": 1}"#, "Q: {\"q\": 1}\nA: "),
            (&["{q}?"], "why?", "why??"),
            (&["{{{q}}} {q}"], "a", "{a} a"),
            (&optional, "why", "Q: why"),
            (&optional, "Q: why", "Q: why"),
            (&optional, "It rains.\n\nQ: why", "It rains.\n\nQ: why"),
            (&optional, "context: It\nrains: hard\nq: why", "It\nrains: hard\n\nQ: why"),
            (&optional, r#"{"q": 1.50, "context": ""}"#, "Q: 1.50"),
            (&two, "ASK: b\r\ntopic: a\r\n", "Topic: a\nAsk: b\nSay:"),
            (&two, "Topic: a\nAsk: b\nSay:", "Topic: a\nAsk: b\nSay:"),
            (&["{topic}: {ask}"], "topic: a\nask: b", "a: b"),
            (&["{a}\n{b}"], "x\ny", "x\ny"),
        ] {
            assert_eq!(fill(templates, message, json!({})).unwrap(), expected, "{message:?}");
        }

        assert_eq!(fill(&optional, "why", json!({"context": "So."})).unwrap(), "So.\n\nQ: why");
        assert_eq!(fill(&two, "", json!({"topic": "a", "ask": "b"})).unwrap(), "Topic: a\nAsk: b\nSay:");
    }

    #[test]
    fn a_missing_or_unknown_field_is_refused_by_name() {
        for (message, given, cause) in [
            ("hello", json!({}), "lacks `topic`, `ask`"),
            ("topic: a", json!({}), "lacks `ask`"),
            (r#"{"topic": "a", "aks": "b"}"#, json!({}), "no field `aks`, only `topic`, `ask`"),
            ("hello", json!({"topic": "a", "ask": "b"}), "no place for a message"),
        ] {
            let error = fill(&["About {topic}, {ask}"], message, given).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
