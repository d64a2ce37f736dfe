//! Reads the `type` of one of Axolotl's supervised data sets, which says how a row becomes a prompt.

use serde_json::{Value, json};

use super::{
    import::Import,
    section::{Given, Section},
    sources::{first_row, literal, placeholder, templated},
};
use crate::{
    config::{Columns, DataSource},
    data::usual_role,
    error::Result,
    report::Reporter,
};

/// Alpaca's system prompts, for a row with an input and for one without.
const ALPACA_SYSTEM_PROMPTS: [&str; 2] = [
    "Below is an instruction that describes a task, paired with an input that provides further context. \
     Write a response that appropriately completes the request.",
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.",
];

/// How the rows of a data set are written out.
#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// With the chat template.
    Chat,
    /// As a prompt and its completion, with no chat template.
    Plain,
    /// As one text, all of which is trained.
    Text,
}

/// What the `type` of a data set says about its rows.
pub struct RowFormat {
    /// `None` if the columns are found by their usual names.
    pub columns: Option<Columns>,
    pub style: Style,
}

/// Reads the type `kind` of a `dataset`, whose first source is `source`.
pub fn read(
    import: &mut Import,
    kind: &Given,
    dataset: &mut Section,
    source: &DataSource,
    reporter: &dyn Reporter,
) -> Result<RowFormat> {
    if let Some(columns) = kind.text().and_then(alpaca_columns) {
        import.carried(kind, "in columns");
        return Ok(RowFormat { columns: Some(columns), style: Style::Plain });
    }

    match kind.text() {
        Some("chat_template" | "sharegpt") => {
            import.carried(kind, "conversations");
            let messages = read_conversations(import, dataset);
            let columns = messages.map(|messages| Columns { messages: Some(messages), ..Columns::default() });
            Ok(RowFormat { columns, style: Style::Chat })
        }
        Some("completion") => {
            import.carried(kind, "plain text");
            let text = import.take_column_or(dataset, "field", "text");
            let columns = Columns { text: Some(text), ..Columns::default() };
            Ok(RowFormat { columns: Some(columns), style: Style::Text })
        }
        // A type that is not a name is a mapping.
        None if kind.is_present() => {
            let column_names: Vec<_> = first_row(import, kind, source, reporter)?.keys().cloned().collect();
            let columns = read_custom(import, kind.section()?, &column_names);
            Ok(RowFormat { columns: Some(columns), style: Style::Plain })
        }
        _ => {
            let what_happens = "its prompt is not used: the columns are found by their usual names, as `check` shows";
            import.not_supported(kind, what_happens);
            Ok(RowFormat { columns: None, style: Style::Chat })
        }
    }
}

/// The columns of the type `alpaca`, which may have the name of a prompt style after a colon.
fn alpaca_columns(kind: &str) -> Option<Columns> {
    // In a format, `{input}` stands for the `input_section`, which only a row with an input has.
    let (format, input_section) = match kind {
        "alpaca" | "alpaca:instruct" => {
            ("{system}\n\n### Instruction:\n{instruction}{input}\n\n### Response:\n", "\n\n### Input:\n{input}")
        }
        "alpaca:chat" => ("SYSTEM: {system}\nUSER: {instruction}{input}\nASSISTANT:", "\n{input}"),
        "alpaca:chatml" => (
            "<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{instruction}{input}<|im_end|>\n\
             <|im_start|>assistant\n",
            "\n{input}",
        ),
        _ => return None,
    };

    let with_input = format.replace("{system}", ALPACA_SYSTEM_PROMPTS[0]).replace("{input}", input_section);
    let without_input = format.replace("{system}", ALPACA_SYSTEM_PROMPTS[1]).replace("{input}", "");
    Some(Columns { completion: Some("output".into()), ..templated(vec![with_input, without_input]) })
}

/// Reads the keys that describe conversations, and gives their column if the recipe names it.
pub fn read_conversations(import: &mut Import, dataset: &mut Section) -> Option<String> {
    let mappings = dataset.take("message_property_mappings");
    let usual_mappings = [json!({"role": "role", "content": "content"}), json!({"role": "from", "content": "value"})];
    import.expect(&mappings, &usual_mappings, "messages have `role` and `content`, or `from` and `value`");

    let role = dataset.take("message_field_role");
    import.expect(&role, &["role".into(), "from".into()], "a message's role is in `role` or `from`");

    let content = dataset.take("message_field_content");
    import.expect(&content, &["content".into(), "value".into()], "a message's text is in `content` or `value`");

    read_roles(import, dataset);
    let trained_roles = dataset.take("roles_to_train");
    import.expect(&trained_roles, &[json!(["assistant"]), json!(["gpt"])], "the assistant's messages are trained");

    let train_on_eos = dataset.take("train_on_eos");
    import.expect(&train_on_eos, &["turn".into()], "the end of each trained turn is trained");

    let template = dataset.take("chat_template");
    // This is Axolotl's name for the template that the run has.
    let of_the_run = match import.setting("chat_template").as_str() {
        None | Some("auto") => "tokenizer_default".into(),
        Some(other) => other.into(),
    };
    import.expect(&template, &[of_the_run], "a run has one chat template");

    import.take_column(dataset, "field_messages").filter(|name| !name.is_empty())
}

/// Reads `roles`, which lists for each role the names that it has in the data.
fn read_roles(import: &mut Import, dataset: &mut Section) {
    let given = dataset.take("roles");
    let Some(Value::Object(names_by_role)) = &given.value else { return };

    let mut are_usual = true;
    for (role, names) in names_by_role {
        let is_usual = |name: &Value| name.as_str().and_then(usual_role) == Some(role.as_str());
        are_usual &= names.as_array().is_some_and(|names| names.iter().all(is_usual));
    }

    if are_usual {
        import.not_needed(&given, "these are the roles' usual names");
    } else {
        import.not_supported(&given, "roles are known only by their usual names");
    }
}

/// A type that is a mapping, with a `format` for the prompt. `column_names` are those of the data's first row.
fn read_custom(import: &mut Import, mut kind: Section, column_names: &[String]) -> Columns {
    let instruction = import.take_column_or(&mut kind, "field_instruction", "instruction");
    let input = import.take_column_or(&mut kind, "field_input", "input");
    let output = import.take_column_or(&mut kind, "field_output", "output");
    let openings = read_openings(import, &mut kind, column_names);

    // `take_column_or` takes any text that goes into `columns`, a format too. Its last argument is the default.
    let given_format = kind.get("format");
    let format = import.take_column_or(&mut kind, "format", "{instruction} {input} ");
    let no_input_format = import.take_column_or(&mut kind, "no_input_format", "{instruction} ");
    let with_input = with_column_names(&format, &instruction, &input);
    let without_input = with_column_names(&no_input_format, &instruction, &input);

    // In Axolotl, rows with an input take `format` even if it does not use the input. A template here cannot say that.
    let turns = if with_input.contains(&placeholder(&input)) {
        vec![with_input, without_input]
    } else {
        if with_input != without_input && column_names.contains(&input) {
            import
                .not_supported(&given_format, "it does not use the input, so `no_input_format` is used for every row");
        }
        vec![without_input]
    };

    let mut templates = Vec::new();
    for opening in openings {
        templates.extend(turns.iter().map(|turn| format!("{opening}{turn}")));
    }
    import.report_rest(kind);
    Columns { completion: Some(output), ..templated(templates) }
}

/// What may come before a custom type's prompt, with the first choice first.
///
/// If the data has a column of system prompts, `system_prompt` is not used, even for the rows in which that is empty.
fn read_openings(import: &mut Import, kind: &mut Section, column_names: &[String]) -> Vec<String> {
    let column = import.take_column_or(kind, "field_system", "system");
    let prompt = import.take_column_or(kind, "system_prompt", "");
    let format = import.take_column_or(kind, "system_format", "{system}");

    if column_names.contains(&column) {
        vec![format.replace("{system}", &placeholder(&column)), String::new()]
    } else if prompt.is_empty() {
        vec![String::new()]
    } else {
        vec![format.replace("{system}", &literal(&prompt))]
    }
}

/// A format in which `{instruction}` and `{input}` have become the placeholders of those columns.
fn with_column_names(format: &str, instruction: &str, input: &str) -> String {
    // The names are replaced in one pass, since the instruction's column may itself be called `input`.
    let parts = format.split("{instruction}");
    let parts: Vec<_> = parts.map(|part| part.replace("{input}", &placeholder(input))).collect();
    parts.join(&placeholder(instruction))
}
