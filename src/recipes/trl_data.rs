//! Reads the data of a recipe for TRL, and names the columns that TRL would take from it.

use serde_json::Value;

use super::{
    import::Import,
    section::Given,
    sources::{HeldOut, Place, ValSize, first_row, locate, set_data, split_file},
    trainer_arguments::read_val_size,
};
use crate::{
    config::{Columns, DataSource},
    data::Record,
    error::Result,
    report::Reporter,
};

/// The columns that change a row in TRL, and are not read here.
const UNREAD_COLUMNS: [&str; 4] = ["chat_template_kwargs", "input_ids", "image", "images"];
/// The columns that would be taken for the prompt of a pair here. TRL takes only `prompt`.
const OTHER_PROMPT_COLUMNS: [&str; 5] = ["conversations", "messages", "instruction", "question", "input"];

/// The data that a recipe names.
pub struct Data {
    /// The key that names it.
    pub given: Given,
    /// It is empty if it could not be read.
    pub first_row: Record,
    /// There is at least one.
    sources: Vec<DataSource>,
    held_out: Option<HeldOut>,
}

/// What TRL takes a row for.
#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Pairs,
    PromptAndCompletion,
    /// A conversation, in the column of this name.
    Messages(&'static str),
    Text,
    Unknown,
}

impl Shape {
    pub fn of_supervised(import: &Import, row: &Record) -> Self {
        if row.contains_key("prompt") && row.contains_key("completion") {
            return Self::PromptAndCompletion;
        }
        for column in ["messages", "conversations"] {
            if row.get(column).is_some_and(Value::is_array) {
                return Self::Messages(column);
            }
        }
        if import.recipe.has("dataset_text_field") || row.contains_key("text") { Self::Text } else { Self::Unknown }
    }
}

impl Data {
    pub fn read(import: &mut Import, reporter: &dyn Reporter) -> Result<Self> {
        let mut data = read_places(import)?;
        let columns = import.recipe.get("dataset_text_field").text().map(text_columns);
        let source = DataSource { columns, ..data.sources[0].clone() };
        data.first_row = first_row(import, &data.given, &source, reporter)?;
        Ok(data)
    }

    /// Whether the rows hold messages, or might because the first row does not tell.
    pub fn may_hold_messages(&self, shape: Shape) -> bool {
        match shape {
            Shape::Messages(_) | Shape::Unknown => true,
            Shape::Text => false,
            Shape::Pairs | Shape::PromptAndCompletion => {
                let is_list = |column: &str| self.first_row.get(column).is_some_and(Value::is_array);
                self.first_row.is_empty() || is_list("prompt") || is_list("chosen")
            }
        }
    }

    /// Sets `data_dir` and the keys that go with it.
    pub fn set(mut self, import: &mut Import, shape: Shape) -> Result<()> {
        self.report_unread(import, shape);
        let columns = self.read_columns(import, shape);
        for source in self.sources.iter_mut().chain(self.held_out.as_mut().map(|held| &mut held.source)) {
            source.columns = columns.clone();
        }

        let val_size = if self.given.key == "datasets" {
            read_val_size(import, "test_split_size")?
        } else {
            let size = import.take("test_split_size");
            import.not_needed(&size, "it is only for `datasets`");
            ValSize::Unset
        };
        set_data(import, self.sources, self.held_out.into_iter().collect(), val_size);
        Ok(())
    }

    /// Names the columns, so that none is read here only because of its name.
    fn read_columns(&self, import: &mut Import, shape: Shape) -> Option<Columns> {
        let text_field = import.take("dataset_text_field");
        if shape == Shape::Text {
            import.carried(&text_field, "in columns");
            return Some(text_columns(text_field.text().unwrap_or("text")));
        }
        import.not_needed(&text_field, "the rows are not plain text");
        if self.first_row.is_empty() {
            return None;
        }

        let mut columns = Columns::default();
        // These are the columns that would be read here by their names, and that TRL does not read.
        let mut unwanted = vec!["history"];
        match shape {
            Shape::Messages(column) => columns.messages = Some(column.into()),
            Shape::PromptAndCompletion => {
                columns.prompt = Some("prompt".into());
                columns.completion = Some("completion".into());
            }
            Shape::Pairs => {
                columns.chosen = Some("chosen".into());
                columns.rejected = Some("rejected".into());
                unwanted.extend(OTHER_PROMPT_COLUMNS);
            }
            Shape::Text | Shape::Unknown => return None,
        }

        // Often only some rows have a system prompt, so the first one does not show whether there is such a column.
        columns.ignore.push("system".into());
        unwanted.retain(|column| self.first_row.contains_key(*column));
        columns.ignore.extend(unwanted.into_iter().map(String::from));
        Some(columns)
    }

    /// Reports what the first row shows that TRL would train otherwise.
    fn report_unread(&self, import: &mut Import, shape: Shape) {
        let row = &self.first_row;
        if shape == Shape::Unknown && !row.is_empty() {
            import.not_supported(&self.given, "it has none of TRL's columns, so they are found by their usual names");
        }
        for column in UNREAD_COLUMNS {
            if row.contains_key(column) {
                import.not_supported(&self.given, format!("its column `{column}` is not read"));
            }
        }

        let completion = row.get("completion").and_then(Value::as_array);
        if completion.is_some_and(|messages| messages.len() > 1) {
            import.not_supported(&self.given, "only the assistant's messages in a completion are trained");
        }
    }
}

fn text_columns(name: &str) -> Columns {
    Columns { text: Some(name.into()), ..Columns::default() }
}

/// Finds the data of `datasets`, or else of `dataset_name`. Its `first_row` is left for the caller to read.
fn read_places(import: &mut Import) -> Result<Data> {
    let mixture = import.take("datasets");
    let mut sources = Vec::new();
    for mut dataset in mixture.sections()? {
        let place = Place::take_from(&mut dataset);
        sources.extend(locate(import, &place)?);
        import.report_rest(dataset);
    }
    if !sources.is_empty() {
        return Ok(Data { given: mixture, first_row: Record::new(), sources, held_out: None });
    }

    let place = Place {
        path: import.take("dataset_name"),
        subset: import.take("dataset_config"),
        split: import.take("dataset_train_split"),
        revision: import.take("dataset_revision"),
        data_files: import.take("data_files"),
    };
    let sources = locate(import, &place)?;
    let held_out = read_test_split(import, &sources[0]);
    Ok(Data { given: place.path, first_row: Record::new(), sources, held_out })
}

/// The split of the `trained` data set on which the recipe evaluates, if it does.
fn read_test_split(import: &mut Import, trained: &DataSource) -> Option<HeldOut> {
    let given = import.take("dataset_test_split");
    let is_on = |key: &str| import.recipe.peek(key).as_str().is_some_and(|strategy| strategy != "no");
    if !is_on("eval_strategy") && !is_on("evaluation_strategy") {
        import.not_needed(&given, "nothing is evaluated");
        return None;
    }

    let split = given.text().unwrap_or("test");
    let source = DataSource { split: Some(split.into()), ..trained.clone() };
    if source.hub_id().is_none() && split_file(&source.path, split).is_none() {
        import.not_supported(&given, "the data has no one file for this split, so nothing is evaluated");
        return None;
    }

    import.carried(&given, "the validation rows");
    Some(HeldOut { given, source })
}
