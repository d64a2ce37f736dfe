//! Reads the `datasets` of a recipe for Axolotl, whose `type` says how a row becomes a prompt.

use serde_json::{Value, json};

use super::{
    import::Import,
    section::{Given, Section},
    sources::{Place, locate, set_data, templated},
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

pub fn read(import: &mut Import) -> Result<()> {
    let (mut sources, mut styles, mut held_out) = (Vec::new(), Vec::new(), Vec::new());
    let (datasets, tests) = (import.take("datasets"), import.take("test_datasets"));
    for section in datasets.sections()? {
        let (own, style) = read_dataset(import, section)?;
        sources.extend(own);
        styles.push(style);
    }
    if sources.is_empty() {
        return Err(input_error!("the recipe has no `datasets`; `pretraining_dataset` is not read").at_key("datasets"));
    }
    for section in tests.sections()? {
        held_out.extend(read_dataset(import, section)?.0.into_iter().map(|source| (tests.clone(), source)));
    }
    let has_val_size = read_val_size(import, "val_set_size")?;
    set_data(import, sources, held_out, has_val_size);
    match (styles.contains(&Style::Plain), styles.contains(&Style::Chat)) {
        (true, true) => import.not_supported(
            &datasets,
            "a run has one chat template, so the prompts of `alpaca` and custom types are put in it too",
        ),
        (true, false) => import.put("chat_template", "none"),
        _ => {}
    }
    let given = import.take("excess_length_strategy");
    let is_text = styles.iter().all(|style| *style == Style::Text);
    import.set(
        &given,
        "long_rows",
        if is_text {
            "split"
        } else if given.text() == Some("truncate") {
            "cut"
        } else {
            "drop"
        },
    );
    if !is_text && styles.contains(&Style::Text) {
        import.not_supported(
            &datasets,
            "long texts are not split, unless you set `long_rows: split`, which cuts other long rows",
        );
    }
    Ok(())
}

fn read_dataset(import: &mut Import, mut dataset: Section) -> Result<(Vec<DataSource>, Style)> {
    let [path, subset, split, revision, data_files] =
        ["path", "name", "split", "revision", "data_files"].map(|name| dataset.take(name));
    let mut sources = locate(import, &Place { path, subset, split, revision, data_files })?;
    let kind = dataset.take("type");
    let (columns, style) = match (import.setting("objective").is_null(), kind.text()) {
        (false, _) => read_pairs(import, &kind, &mut dataset)?,
        (_, Some("chat_template" | "sharegpt")) => {
            import.carried(&kind, "conversations");
            (
                read_conversations(import, &mut dataset)
                    .map(|messages| Columns { messages: Some(messages), ..Columns::default() }),
                Style::Chat,
            )
        }
        (_, Some("completion")) => {
            import.carried(&kind, "plain text");
            (
                Some(Columns { text: Some(column(import, &mut dataset, "field", "text")), ..Columns::default() }),
                Style::Text,
            )
        }
        (_, Some("alpaca")) => {
            import.not_supported(
                &kind,
                "`prompt_template` has Alpaca's headings but not its opening sentences, which you can add there",
            );
            let templates = ["\n\n### Input:\n{input}", ""]
                .map(|input| format!("### Instruction:\n{{instruction}}{input}\n\n### Response:\n"));
            (Some(Columns { completion: Some("output".into()), ..templated(templates.into()) }), Style::Plain)
        }
        (_, None) if kind.value.is_some() => (Some(read_custom(import, kind.section()?)), Style::Plain),
        _ => {
            import.not_supported(&kind, "the columns are found by their usual names, and `check` shows the result");
            (None, Style::Chat)
        }
    };
    let weight = dataset.take("weight");
    let share = weight.number()?.filter(|share| *share < 1.0);
    weight.value.iter().for_each(|_| import.carried(&weight, "in data_dir"));
    for source in &mut sources {
        (source.columns, source.weight) = (columns.clone(), share);
    }
    import.report_rest(dataset);
    Ok((sources, style))
}

/// The column that a key names, or else the usual one.
fn column(import: &mut Import, section: &mut Section, key: &str, usual: &str) -> String {
    let given = section.take(key);
    given.value.iter().for_each(|_| import.carried(&given, "in columns"));
    given.text().unwrap_or(usual).into()
}

/// Reads the keys that describe conversations, and gives their column if the recipe names it.
fn read_conversations(import: &mut Import, dataset: &mut Section) -> Option<String> {
    let mappings = [json!({"role": "role", "content": "content"}), json!({"role": "from", "content": "value"})];
    let usual: [(&str, &[Value], &str); 6] = [
        ("message_property_mappings", &mappings, "messages have `role` and `content`, or `from` and `value`"),
        ("message_field_role", &["role".into(), "from".into()], "a message's role is in `role` or `from`"),
        ("message_field_content", &["content".into(), "value".into()], "a message's text is in `content` or `value`"),
        ("roles_to_train", &[json!(["assistant"]), json!(["gpt"])], "the assistant's messages are trained"),
        ("train_on_eos", &["turn".into()], "the end of each trained turn is trained"),
        (
            "chat_template",
            &["tokenizer_default".into(), import.setting("chat_template").clone()],
            "a run has one chat template",
        ),
    ];
    for (key, values, what_happens) in usual {
        import.expect(&dataset.take(key), values, what_happens);
    }
    Some(column(import, dataset, "field_messages", "")).filter(|name| !name.is_empty())
}

/// A type that is a mapping, with a `format` for the prompt.
fn read_custom(import: &mut Import, mut kind: Section) -> Columns {
    let [instruction, input, output] =
        ["instruction", "input", "output"].map(|name| column(import, &mut kind, &format!("field_{name}"), name));
    let system = column(import, &mut kind, "system_prompt", "").replace('{', "{{").replace('}', "}}");
    let system = column(import, &mut kind, "system_format", "{system}")
        .replace("{system}", &system)
        .repeat(usize::from(!system.is_empty()));
    let formats = [("format", "{instruction} {input} "), ("no_input_format", "{instruction} ")];
    let given_format = kind.get("format");
    let templates = formats.map(|(key, usual)| {
        let format = column(import, &mut kind, key, usual);
        // The names are replaced in one pass, since the instruction's column may itself be called `input`.
        let parts = format.split("{instruction}").map(|part| part.replace("{input}", &format!("{{{input}}}")));
        system.clone() + &parts.collect::<Vec<_>>().join(&format!("{{{instruction}}}"))
    });
    // In Axolotl, rows with an input take `format` even if it does not use the input. A template here cannot say that.
    let has_input = templates[0].contains(&format!("{{{input}}}")) || templates[0] == templates[1];
    if !has_input {
        import.not_supported(&given_format, "it does not use the input, so `no_input_format` is used for every row");
    }
    import.report_rest(kind);
    Columns { completion: Some(output), ..templated(templates.into_iter().skip(usize::from(!has_input)).collect()) }
}

fn read_pairs(import: &mut Import, kind: &Given, dataset: &mut Section) -> Result<(Option<Columns>, Style)> {
    let sides = |import: &mut Import, section: &mut Section| Columns {
        chosen: Some(column(import, section, "field_chosen", "chosen")),
        rejected: Some(column(import, section, "field_rejected", "rejected")),
        ..Columns::default()
    };
    match kind.text().map(|name| name.split('.').next().unwrap_or(name)) {
        Some("chat_template") => {
            import.carried(kind, "pairs of replies");
            Ok((Some(Columns { prompt: read_conversations(import, dataset), ..sides(import, dataset) }), Style::Chat))
        }
        Some("chatml") => {
            import.set(kind, "chat_template", "chatml");
            Ok((None, Style::Chat))
        }
        None | Some("passthrough") => {
            let mut custom =
                if kind.text().is_some() { Section::new(String::new(), Default::default()) } else { kind.section()? };
            let prompt = format!("{{{}}}", column(import, &mut custom, "field_prompt", "prompt"));
            let template = column(import, &mut custom, "prompt_format", "{prompt}").replace("{prompt}", &prompt);
            let columns =
                Columns { prompt_template: templated(vec![template]).prompt_template, ..sides(import, &mut custom) };
            for side in ["chosen", "rejected"] {
                import.expect(
                    &custom.take(&format!("{side}_format")),
                    &[format!("{{{side}}}").into()],
                    "a reply is trained as its column has it",
                );
            }
            import.report_rest(custom);
            Ok((Some(columns), Style::Plain))
        }
        Some(_) => {
            import.not_supported(
                kind,
                "the model's own template is used, and the columns are found by their usual names",
            );
            Ok((None, Style::Chat))
        }
    }
}
