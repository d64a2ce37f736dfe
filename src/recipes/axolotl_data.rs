//! Reads the `datasets` of a recipe for Axolotl, whose `type` says how a row becomes a prompt.

use serde_json::json;

use super::{
    import::Import,
    section::{Given, Section},
    sources::{HeldOut, Place, locate, placeholder, set_data, templated},
    trainer_arguments::read_val_size,
};
use crate::{
    config::{Columns, DataSource},
    error::{Result, input_error},
};

/// How the rows of a data set are written out.
#[derive(Clone, Copy, PartialEq)]
enum Style {
    /// With the chat template.
    Chat,
    /// As a prompt and its completion, with no chat template.
    Plain,
    Text,
}

/// What the `type` of a data set says about its rows.
struct RowFormat {
    /// `None` if the columns are found by their usual names.
    columns: Option<Columns>,
    style: Style,
}

/// One item of `datasets` or of `test_datasets`.
struct Dataset {
    sources: Vec<DataSource>,
    style: Style,
}

pub fn read(import: &mut Import) -> Result<()> {
    let datasets = import.take("datasets");
    let test_datasets = import.take("test_datasets");

    let mut sources = Vec::new();
    let mut styles = Vec::new();
    for section in datasets.sections()? {
        let dataset = read_dataset(import, section)?;
        sources.extend(dataset.sources);
        styles.push(dataset.style);
    }
    if sources.is_empty() {
        return Err(input_error!("the recipe has no `datasets`; `pretraining_dataset` is not read").at_key("datasets"));
    }

    let mut held_out = Vec::new();
    for section in test_datasets.sections()? {
        let dataset = read_dataset(import, section)?;
        for source in dataset.sources {
            held_out.push(HeldOut { given: test_datasets.clone(), source });
        }
    }

    let val_size = read_val_size(import, "val_set_size")?;
    set_data(import, sources, held_out, val_size);
    set_template(import, &datasets, &styles);
    read_long_rows(import, &datasets, &styles);
    Ok(())
}

/// Turns the chat template off for plain prompts, unless another data set needs it.
fn set_template(import: &mut Import, datasets: &Given, styles: &[Style]) {
    if !styles.contains(&Style::Plain) {
        return;
    }

    if styles.contains(&Style::Chat) {
        let what_happens = "a run has one chat template, so the prompts of `alpaca` and custom types are put in it too";
        import.not_supported(datasets, what_happens);
    } else {
        import.put("chat_template", "none");
    }
}

fn read_long_rows(import: &mut Import, datasets: &Given, styles: &[Style]) {
    let strategy = import.take("excess_length_strategy");
    if styles.iter().all(|style| *style == Style::Text) {
        import.set(&strategy, "long_rows", "split");
        return;
    }

    let long_rows = if strategy.text() == Some("truncate") { "cut" } else { "drop" };
    import.set(&strategy, "long_rows", long_rows);

    if styles.contains(&Style::Text) {
        let what_happens = "long texts are not split, unless you set `long_rows: split`, which cuts other long rows";
        import.not_supported(datasets, what_happens);
    }
}

fn read_dataset(import: &mut Import, mut dataset: Section) -> Result<Dataset> {
    let place = Place::take_from(&mut dataset);
    let mut sources = locate(import, &place)?;

    let kind = dataset.take("type");
    // For Axolotl, `objective` is set only by a recipe that trains on pairs.
    let is_supervised = import.setting("objective").is_null();
    let format = if is_supervised {
        read_supervised(import, &kind, &mut dataset)?
    } else {
        read_pairs(import, &kind, &mut dataset)?
    };

    let weight = dataset.take("weight");
    // Only a weight below 1 is kept, as the share of the rows to take.
    let share = weight.number()?.filter(|share| *share < 1.0);
    import.carried_if_present(&weight, "in data_dir");

    for source in &mut sources {
        source.columns = format.columns.clone();
        source.weight = share;
    }
    import.report_rest(dataset);
    Ok(Dataset { sources, style: format.style })
}

fn read_supervised(import: &mut Import, kind: &Given, dataset: &mut Section) -> Result<RowFormat> {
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
        Some("alpaca") => {
            import.not_supported(
                kind,
                "`prompt_template` has Alpaca's headings but not its opening sentences, which you can add there",
            );
            Ok(RowFormat { columns: Some(alpaca_columns()), style: Style::Plain })
        }
        // A type that is not a name is a mapping.
        None if kind.is_present() => {
            let columns = read_custom(import, kind.section()?);
            Ok(RowFormat { columns: Some(columns), style: Style::Plain })
        }
        _ => {
            import.not_supported(kind, "the columns are found by their usual names, and `check` shows the result");
            Ok(RowFormat { columns: None, style: Style::Chat })
        }
    }
}

fn alpaca_columns() -> Columns {
    let with_input = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n";
    let without_input = "### Instruction:\n{instruction}\n\n### Response:\n";
    Columns { completion: Some("output".into()), ..templated(vec![with_input.into(), without_input.into()]) }
}

/// Reads the keys that describe conversations, and gives their column if the recipe names it.
fn read_conversations(import: &mut Import, dataset: &mut Section) -> Option<String> {
    let mappings = dataset.take("message_property_mappings");
    let usual_mappings = [json!({"role": "role", "content": "content"}), json!({"role": "from", "content": "value"})];
    import.expect(&mappings, &usual_mappings, "messages have `role` and `content`, or `from` and `value`");

    let role = dataset.take("message_field_role");
    import.expect(&role, &["role".into(), "from".into()], "a message's role is in `role` or `from`");

    let content = dataset.take("message_field_content");
    import.expect(&content, &["content".into(), "value".into()], "a message's text is in `content` or `value`");

    let trained_roles = dataset.take("roles_to_train");
    import.expect(&trained_roles, &[json!(["assistant"]), json!(["gpt"])], "the assistant's messages are trained");

    let train_on_eos = dataset.take("train_on_eos");
    import.expect(&train_on_eos, &["turn".into()], "the end of each trained turn is trained");

    let template = dataset.take("chat_template");
    let same_as_the_run = ["tokenizer_default".into(), import.setting("chat_template").clone()];
    import.expect(&template, &same_as_the_run, "a run has one chat template");

    import.take_column(dataset, "field_messages").filter(|name| !name.is_empty())
}

/// A type that is a mapping, with a `format` for the prompt.
fn read_custom(import: &mut Import, mut kind: Section) -> Columns {
    let instruction = import.take_column_or(&mut kind, "field_instruction", "instruction");
    let input = import.take_column_or(&mut kind, "field_input", "input");
    let output = import.take_column_or(&mut kind, "field_output", "output");
    let system = read_system_text(import, &mut kind);

    let given_format = kind.get("format");
    let format = import.take_column_or(&mut kind, "format", "{instruction} {input} ");
    let no_input_format = import.take_column_or(&mut kind, "no_input_format", "{instruction} ");
    let with_input = format!("{system}{}", with_column_names(&format, &instruction, &input));
    let without_input = format!("{system}{}", with_column_names(&no_input_format, &instruction, &input));

    // In Axolotl, rows with an input take `format` even if it does not use the input. A template here cannot say that.
    let templates = if with_input.contains(&placeholder(&input)) || with_input == without_input {
        vec![with_input, without_input]
    } else {
        import.not_supported(&given_format, "it does not use the input, so `no_input_format` is used for every row");
        vec![without_input]
    };

    import.report_rest(kind);
    Columns { completion: Some(output), ..templated(templates) }
}

/// The part of a custom type's templates that comes before the prompt. It is empty without a system prompt.
fn read_system_text(import: &mut Import, kind: &mut Section) -> String {
    let prompt = import.take_column_or(kind, "system_prompt", "");
    let format = import.take_column_or(kind, "system_format", "{system}");
    if prompt.is_empty() {
        return String::new();
    }

    let escaped = prompt.replace('{', "{{").replace('}', "}}");
    format.replace("{system}", &escaped)
}

/// A format in which `{instruction}` and `{input}` have become the placeholders of those columns.
fn with_column_names(format: &str, instruction: &str, input: &str) -> String {
    // The names are replaced in one pass, since the instruction's column may itself be called `input`.
    let parts = format.split("{instruction}");
    let parts: Vec<_> = parts.map(|part| part.replace("{input}", &placeholder(input))).collect();
    parts.join(&placeholder(instruction))
}

fn read_pairs(import: &mut Import, kind: &Given, dataset: &mut Section) -> Result<RowFormat> {
    let family = kind.text().map(|name| name.split('.').next().unwrap_or(name));
    match family {
        Some("chat_template") => {
            import.carried(kind, "pairs of replies");
            let prompt = read_conversations(import, dataset);
            let sides = read_sides(import, dataset);
            Ok(RowFormat { columns: Some(Columns { prompt, ..sides }), style: Style::Chat })
        }
        Some("chatml") => {
            import.set(kind, "chat_template", "chatml");
            Ok(RowFormat { columns: None, style: Style::Chat })
        }
        Some("passthrough") => Ok(read_custom_pairs(import, Section::empty())),
        None => Ok(read_custom_pairs(import, kind.section()?)),
        Some(_) => {
            let what_happens = "the model's own template is used, and the columns are found by their usual names";
            import.not_supported(kind, what_happens);
            Ok(RowFormat { columns: None, style: Style::Chat })
        }
    }
}

/// A type of pairs that is a mapping, with a `prompt_format`.
fn read_custom_pairs(import: &mut Import, mut kind: Section) -> RowFormat {
    let prompt = import.take_column_or(&mut kind, "field_prompt", "prompt");
    let format = import.take_column_or(&mut kind, "prompt_format", "{prompt}");
    let template = format.replace("{prompt}", &placeholder(&prompt));

    let mut columns = read_sides(import, &mut kind);
    columns.prompt_template = templated(vec![template]).prompt_template;

    for side in ["chosen", "rejected"] {
        let side_format = kind.take(&format!("{side}_format"));
        import.expect(&side_format, &[placeholder(side).into()], "a reply is trained as its column has it");
    }

    import.report_rest(kind);
    RowFormat { columns: Some(columns), style: Style::Plain }
}

/// The columns of the chosen and the rejected reply.
fn read_sides(import: &mut Import, section: &mut Section) -> Columns {
    let chosen = import.take_column_or(section, "field_chosen", "chosen");
    let rejected = import.take_column_or(section, "field_rejected", "rejected");
    Columns { chosen: Some(chosen), rejected: Some(rejected), ..Columns::default() }
}
