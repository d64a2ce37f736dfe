//! Reads the `type` of one of Axolotl's data sets of preference pairs.

use super::{
    axolotl_prompts::{RowFormat, Style, read_conversations},
    import::Import,
    section::{Given, Section},
    sources::{placeholder, templated},
};
use crate::{config::Columns, error::Result};

/// Reads the type `kind` of a `dataset`. It is a name such as `chatml.intel`, or else a mapping.
pub fn read(import: &mut Import, kind: &Given, dataset: &mut Section) -> Result<RowFormat> {
    let Some(name) = kind.text() else { return Ok(read_custom(import, kind.section()?)) };
    let (family, variant) = name.split_once('.').unwrap_or((name, "default"));

    match family {
        "chat_template" => {
            import.carried(kind, "pairs of replies");
            let mut prompt = read_conversations(import, dataset);
            if variant == "default" {
                prompt.get_or_insert("messages".into());
            }
            let sides = read_sides(import, dataset);
            // Only ORPO's type reads a column of system prompts.
            let ignore = if variant == "argilla" { Vec::new() } else { vec!["system".into()] };
            Ok(RowFormat { columns: Some(Columns { prompt, ignore, ..sides }), style: Style::Chat })
        }
        "chatml" => {
            import.set(kind, "chat_template", "chatml");
            import.template = None;
            Ok(RowFormat { columns: chatml_columns(variant), style: Style::Chat })
        }
        "passthrough" => {
            import.carried(kind, "in columns");
            Ok(read_custom(import, Section::empty()))
        }
        _ => {
            let what_happens = "the model's own template is used, and the columns are found by their usual names";
            import.not_supported(kind, what_happens);
            Ok(RowFormat { columns: None, style: Style::Chat })
        }
    }
}

/// The columns that a variant of the type `chatml` reads, or `None` if it goes by their usual names.
fn chatml_columns(variant: &str) -> Option<Columns> {
    let sides = Columns { chosen: Some("chosen".into()), rejected: Some("rejected".into()), ..Columns::default() };
    let prompt = match variant {
        "intel" => "question",
        "icr" => "input",
        "prompt_pairs" => "prompt",
        "argilla_chat" => return Some(Columns { ignore: vec!["system".into()], ..sides }),
        _ => return None,
    };
    Some(Columns { prompt: Some(prompt.into()), ..sides })
}

/// A type that is a mapping, with a `prompt_format`.
fn read_custom(import: &mut Import, mut kind: Section) -> RowFormat {
    let prompt = import.take_column_or(&mut kind, "field_prompt", "prompt");
    let system = import.take_column_or(&mut kind, "field_system", "system");
    let format = import.take_column_or(&mut kind, "prompt_format", "{prompt}");

    // The second template is for a row with no system prompt, which has nothing in its place. The format is split at
    // `{prompt}` first, so that a column's name is not itself replaced.
    let mut templates = Vec::new();
    for system in [placeholder(&system), String::new()] {
        let parts: Vec<_> = format.split("{prompt}").map(|part| part.replace("{system}", &system)).collect();
        templates.push(parts.join(&placeholder(&prompt)));
    }
    templates.dedup();

    let mut columns = read_sides(import, &mut kind);
    columns.prompt_template = templated(templates).prompt_template;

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
