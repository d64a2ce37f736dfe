//! Reads the `datasets` of a recipe for Axolotl, and sets how their rows are rendered and cut.

use super::{
    axolotl_pairs,
    axolotl_prompts::{self, RowFormat, Style},
    import::Import,
    section::{Given, Section},
    sources::{HeldOut, Place, locate, set_data},
    trainer_arguments::read_val_size,
};
use crate::{
    config::DataSource,
    data::Split,
    error::{Result, input_error},
    report::Reporter,
};

/// One item of `datasets` or of `test_datasets`.
struct Dataset {
    sources: Vec<DataSource>,
    style: Style,
}

pub fn read(import: &mut Import, reporter: &dyn Reporter) -> Result<()> {
    let datasets = import.take("datasets");
    let test_datasets = import.take("test_datasets");

    let mut sources = Vec::new();
    let mut styles = Vec::new();
    for section in datasets.sections()? {
        let dataset = read_dataset(import, section, Split::Train, reporter)?;
        sources.extend(dataset.sources);
        styles.push(dataset.style);
    }
    if sources.is_empty() {
        return Err(input_error!("the recipe has no `datasets`; `pretraining_dataset` is not read").at_key("datasets"));
    }

    let mut held_out = Vec::new();
    for section in test_datasets.sections()? {
        let dataset = read_dataset(import, section, Split::Test, reporter)?;
        for source in dataset.sources {
            held_out.push(HeldOut { given: test_datasets.clone(), source });
        }
    }

    let val_size = read_val_size(import, "val_set_size")?;
    set_data(import, sources, held_out, val_size);
    set_template(import, &datasets, &styles);
    set_rendering(import, &styles);
    read_long_rows(import, &datasets, &styles);
    Ok(())
}

/// Whether the recipe is for supervised training. For Axolotl, `objective` is set only by one that trains on pairs.
pub fn is_supervised(import: &Import) -> bool {
    import.setting("objective").is_null()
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

/// Axolotl renders a conversation once, and tokenises a plain prompt apart from its reply. Pairs go to TRL as texts.
///
/// `conversations: turns` trains each reply's whole turn, and `contents` only its text and the token that ends it.
fn set_rendering(import: &mut Import, styles: &[Style]) {
    if import.setting("objective") == "orpo" && styles.contains(&Style::Chat) {
        // Only for ORPO does a reply keep what follows its end-of-turn token.
        import.put("conversations", "turns");
    }
    if !is_supervised(import) {
        return;
    }

    if styles.contains(&Style::Chat) {
        import.put("conversations", "contents");
        if import.setting("train_on_inputs") == true {
            let given = Given { key: "train_on_inputs".into(), value: Some(true.into()) };
            import.not_supported(&given, "the headers of a conversation's turns are trained too");
        }
    } else if styles.contains(&Style::Plain) {
        import.put("tokenize_apart", true);
    }
}

/// Sets what becomes of a row that is too long. Plain texts are split, which is possible only if all the rows are such.
fn read_long_rows(import: &mut Import, datasets: &Given, styles: &[Style]) {
    let strategy = import.take("excess_length_strategy");
    if styles.iter().all(|style| *style == Style::Text) {
        import.set(&strategy, "long_rows", "split");
        return;
    }

    let name = strategy.text().unwrap_or_default().to_lowercase();
    let long_rows = if name == "truncate" { "cut" } else { "drop" };
    import.set(&strategy, "long_rows", long_rows);
    if name == "raise" {
        import.not_supported(&strategy, "a long row is no error, and `check` counts those that are dropped");
    }

    if styles.contains(&Style::Text) {
        let what_happens = "long texts are not split, unless you set `long_rows: split`, which cuts other long rows";
        import.not_supported(datasets, what_happens);
    }
}

/// Reads a data set whose rows are those of its `usual_split`, unless it names another.
fn read_dataset(
    import: &mut Import,
    mut dataset: Section,
    usual_split: Split,
    reporter: &dyn Reporter,
) -> Result<Dataset> {
    let place = Place::take_from(&mut dataset);
    let mut sources = locate(import, &place)?;
    // A test set that names no split gets the usual one. That is not done for files that are named one by one, by
    // `data_files` or by the path, since those are all of the split `train`.
    if usual_split != Split::Train && !place.split.is_present() && !place.data_files.is_present() {
        for source in sources.iter_mut().filter(|source| !source.path.is_file()) {
            source.split = Some(usual_split.name().into());
        }
    }

    let kind = dataset.take("type");
    let RowFormat { columns, style } = if is_supervised(import) {
        axolotl_prompts::read(import, &kind, &mut dataset, &sources[0], reporter)?
    } else {
        axolotl_pairs::read(import, &kind, &mut dataset)?
    };

    let weight = dataset.take("weight");
    // Only a weight below 1 is kept, as the share of the rows to take.
    let share = weight.number()?.filter(|share| *share < 1.0);
    import.carried_if_present(&weight, "in data_dir");

    for source in &mut sources {
        source.columns = columns.clone();
        source.weight = share;
    }
    import.report_rest(dataset);
    Ok(Dataset { sources, style })
}
