//! Reads the arguments of TRL's command line as YAML, by the rules of its version 1.20.
//!
//! Such a file does not say which trainer it is for, and what TRL trains depends on the data's columns. So the first row is
//! read too.

use serde_json::{Value, json};

use super::{
    import::Import,
    section::Given,
    sources::{HeldOut, Place, locate, set_data, split_file},
    trainer_arguments::{self, read_bitsandbytes, read_simpo, read_val_size, set_default_targets, set_preference_loss},
};
use crate::{
    config::{Columns, DataSource},
    data::{Record, first_record},
    error::{ErrorKind, Result, input_error},
    files::file_name,
    report::Reporter,
};

/// A length at which no row is cut.
const NO_LIMIT: u64 = 1_000_000;

/// The data that a recipe names.
struct Data {
    /// The key that names it.
    given: Given,
    /// There is at least one.
    sources: Vec<DataSource>,
    held_out: Option<HeldOut>,
}

pub fn read(import: &mut Import, reporter: &dyn Reporter) -> Result<()> {
    let keys_of_other_trainers = ["reward_funcs", "reward_model_name_or_path", "num_generations", "desirable_weight"];
    for key in keys_of_other_trainers {
        if import.recipe.has(key) {
            return Err(input_error!("only recipes for supervised training, DPO, ORPO and SimPO are read").at_key(key));
        }
    }
    import.copy_model("model_name_or_path", "model_revision")?;

    let mut data = read_places(import)?;
    let text_field = import.take("dataset_text_field");
    let first_row = read_first_row(import, &data, &text_field, reporter)?;
    read_text_column(import, &mut data.sources, &text_field, &first_row);

    let mut held_out = Vec::new();
    if let Some(mut held) = data.held_out {
        held.source.columns = data.sources[0].columns.clone();
        held_out.push(held);
    }
    let val_size = read_val_size(import, "test_split_size")?;
    set_data(import, data.sources, held_out, val_size);
    read_template(import, &data.given, &first_row);

    let has_pairs = trains_on_pairs(import, &first_row);
    if has_pairs {
        read_preference_objective(import, &data.given)?;
    } else {
        let loss = import.take("loss_type");
        import.expect(&loss, &["nll".into(), "chunked_nll".into()], "the loss is the cross-entropy");
        read_loss_mask(import, &first_row);
    }

    read_max_length(import)?;
    read_adapter(import)?;
    let default_learning_rate = if has_pairs { 1e-6 } else { 2e-5 };
    trainer_arguments::read(import, default_learning_rate)
}

fn read_places(import: &mut Import) -> Result<Data> {
    let mixture = import.take("datasets");
    let mut sources = Vec::new();
    for mut dataset in mixture.sections()? {
        let place = Place::take_from(&mut dataset);
        sources.extend(locate(import, &place)?);
        import.report_rest(dataset);
    }
    if !sources.is_empty() {
        return Ok(Data { given: mixture, sources, held_out: None });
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
    Ok(Data { given: place.path, sources, held_out })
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
    let mut source = DataSource { rows: None, ..trained.clone() };
    if source.hub_id().is_some() {
        source.split = Some(split.into());
    } else if let Some(file) = split_file(&source.path, split) {
        source.path = file;
    } else {
        import.not_supported(&given, "the data has no one file for this split, so nothing is evaluated");
        return None;
    }

    import.carried(&given, "the validation rows");
    Some(HeldOut { given, source })
}

/// The first row of the first source. It is empty if it cannot be read, and the report then says so.
fn read_first_row(import: &mut Import, data: &Data, text_field: &Given, reporter: &dyn Reporter) -> Result<Record> {
    let source = DataSource { columns: text_field.text().map(text_columns), ..data.sources[0].clone() };

    match first_record(&source, reporter) {
        Ok(first_row) => Ok(first_row),
        Err(error) if error.kind() == ErrorKind::Cancelled => Err(error),
        Err(error) => {
            let why =
                format!("its first row could not be read, so see with `check` what is trained: {}", error.headline());
            import.not_supported(&data.given, why);
            Ok(Record::new())
        }
    }
}

fn text_columns(name: &str) -> Columns {
    Columns { text: Some(name.into()), ..Columns::default() }
}

fn holds_messages(row: &Record) -> bool {
    let columns = ["messages", "conversations", "prompt", "chosen"];
    columns.iter().any(|name| row.get(*name).is_some_and(Value::is_array))
}

/// Gives each source its column of text, if the first row is plain text.
fn read_text_column(import: &mut Import, sources: &mut [DataSource], text_field: &Given, first_row: &Record) {
    let has_text = text_field.text().is_some() || first_row.contains_key("text");
    let has_replies =
        holds_messages(first_row) || first_row.contains_key("rejected") || first_row.contains_key("prompt");
    if !has_text || has_replies {
        import.not_needed(text_field, "the rows are not plain text");
        return;
    }

    import.carried(text_field, "in columns");
    let name = text_field.text().unwrap_or("text");
    for source in sources {
        source.columns = Some(text_columns(name));
    }
}

/// TRL applies the chat template only to rows that hold messages.
fn read_template(import: &mut Import, data: &Given, first_row: &Record) {
    import.copy("eos_token", "eos_token");

    let given = import.take("chat_template_path");
    let may_hold_messages = holds_messages(first_row) || first_row.is_empty();
    if !may_hold_messages {
        import.set(data, "chat_template", "none");
        import.not_needed(&given, "the rows hold no messages");
        return;
    }

    let Some(path) = given.text() else { return };
    match import.find(path) {
        Some(file) if file.is_file() => import.set(&given, "chat_template", json!(import.written_path(&file))),
        _ => import.not_supported(&given, "the model's own template is used; `chat_template` takes a Jinja file"),
    }
}

/// Whether the recipe's file name or its `output_dir` has this word, which is in lower case.
fn is_named_for(import: &Import, word: &str) -> bool {
    let names = format!("{} {}", file_name(&import.file), import.recipe.peek("output_dir"));
    names.to_lowercase().contains(word)
}

/// Whether the rows are pairs. If the first row could not be read, the recipe's keys and names decide.
fn trains_on_pairs(import: &Import, first_row: &Record) -> bool {
    if !first_row.is_empty() {
        return first_row.contains_key("rejected");
    }
    import.recipe.has("beta") || ["dpo", "orpo", "simpo"].iter().any(|word| is_named_for(import, word))
}

fn read_preference_objective(import: &mut Import, data: &Given) -> Result<()> {
    let loss = import.take("loss_type");
    if loss.is_present() {
        set_preference_loss(import, &loss, &loss.items().join("+"));
    } else if is_named_for(import, "orpo") {
        import.put("objective", "orpo");
        import.carried(data, "objective: orpo, since the recipe's name or `output_dir` says so");
    } else {
        import.put("objective", "dpo");
        import.carried(data, "objective: dpo, since the rows are pairs; change that if it is for ORPOTrainer");
    }

    import.copy_number("beta", "beta", Some(0.1))?;
    import.copy("disable_dropout", "disable_dropout");
    if loss.text() == Some("simpo") {
        read_simpo(import)?;
    }
    Ok(())
}

/// TRL trains on all of a conversation, and on only the completion of a prompt, unless it is told otherwise.
fn read_loss_mask(import: &mut Import, first_row: &Record) {
    let completion_only = import.take("completion_only_loss");
    let assistant_only = import.take("assistant_only_loss");

    if first_row.contains_key("prompt") && !assistant_only.is_true() {
        import.set(&completion_only, "train_on_inputs", completion_only.is_false());
        import.not_needed(&assistant_only, "it is off");
    } else {
        import.set(&assistant_only, "train_on_inputs", !assistant_only.is_true());
        import.not_needed(&completion_only, "`assistant_only_loss` decides for these rows");
    }
}

fn read_max_length(import: &mut Import) -> Result<()> {
    let mut length = import.recipe.take_any(&["max_length", "max_seq_length"]);
    if import.recipe.is_null("max_length") {
        // Here a null means no limit. It is put back so that the report shows it, and not the key as absent.
        length.value = Some(Value::Null);
        import.set(&length, "max_seq_length", NO_LIMIT);
    } else {
        let tokens = length.number()?.unwrap_or(1024.0);
        import.set(&length, "max_seq_length", tokens as u64);
    }

    let truncation = import.take("truncation_mode");
    import.expect(&truncation, &["keep_start".into()], "a long row loses its end");
    Ok(())
}

fn read_adapter(import: &mut Import) -> Result<()> {
    let use_peft = import.take("use_peft");
    if use_peft.is_true() {
        import.not_needed(&use_peft, "a LoRA is always trained");
    } else {
        import.not_supported(&use_peft, "a LoRA is trained, and not the whole model");
    }

    import.copy_number("lora_r", "lora.r", Some(16.0))?;
    import.copy_number("lora_alpha", "lora.alpha", Some(32.0))?;
    import.copy_number("lora_dropout", "lora.dropout", Some(0.05))?;
    import.copy("use_rslora", "lora.use_rslora");
    import.copy("use_dora", "lora.use_dora");
    read_target_modules(import);
    import.copy_items("lora_modules_to_save", "lora.modules_to_save");
    import.copy_items("lora_target_parameters", "lora.target_parameters");

    read_bitsandbytes(import);
    let dtype = import.recipe.take_any(&["dtype", "torch_dtype"]);
    import.not_needed(&dtype, "weights are read as they are stored, and `bf16` sets the precision");
    Ok(())
}

fn read_target_modules(import: &mut Import) {
    let given = import.take("lora_target_modules");
    let items = given.items();

    if items.is_empty() {
        set_default_targets(import, &given);
    } else if items == ["all-linear"] {
        import.set(&given, "lora.target_modules", "all-linear");
    } else if let Some(pattern) = given.text()
        && pattern.contains(['*', '|', '\\'])
    {
        // Only a regular expression has these characters.
        import.set(&given, "lora.target_modules", pattern);
    } else {
        let names: Vec<_> = items.iter().flat_map(|item| item.split(' ')).collect();
        import.set(&given, "lora.target_modules", names);
    }
}
