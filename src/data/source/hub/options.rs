//! Reads the options by which a card says how its files are parsed. One that would change the rows is honoured or refused.
//!
//! Any other is ignored, as the datasets library ignores those that a format does not have.
//! A card is the README of a data set on the hub. Its YAML header has a `config` for each subset.

use encoding_rs::{Encoding, UTF_8};
use indexmap::IndexMap;
use serde_json::{Value, json};

use super::{
    card::{Subset, as_name, items},
    format::Format,
};
use crate::{
    data::read::{Declared, Delimited, Syntax, WideRows},
    error::{Error, Result, input_error},
    text::quote,
};

/// The options of a table that are honoured.
const TABLE_OPTIONS: [&str; 9] =
    ["sep", "delimiter", "names", "column_names", "header", "skiprows", "quotechar", "quoting", "on_bad_lines"];
/// The value of Python's `csv.QUOTE_NONE`.
const QUOTE_NONE: u64 = 3;

/// The options that are not implemented, each with the value at which it has no effect.
fn unsupported_options(format: Format) -> Value {
    match format {
        Format::Table => json!({
            "index_col": false, "usecols": null, "prefix": null, "converters": null, "true_values": null,
            "false_values": null, "skipinitialspace": false, "nrows": null, "na_values": null, "skip_blank_lines": true,
            "thousands": null, "decimal": ".", "lineterminator": "\n", "escapechar": null, "comment": null,
            "dialect": null, "error_bad_lines": true, "skipfooter": 0, "doublequote": true, "encoding_errors": "strict",
        }),
        Format::Text => json!({"keep_linebreaks": false, "encoding_errors": "strict"}),
        Format::Json => json!({"encoding_errors": "strict"}),
        Format::Parquet => json!({"filters": null, "on_bad_files": "error"}),
    }
}

/// How the card says that a subset's files are read. `file` is one of them.
pub fn declared(subset: &Subset, format: Format, file: &str) -> Result<Declared> {
    let config = subset.config;
    for (option, harmless) in unsupported_options(format).as_object().into_iter().flatten() {
        if !config[option].is_null() && config[option] != *harmless {
            return Err(refusal(config, option));
        }
    }

    let syntax = match format {
        Format::Table => table_syntax(config, file)?.map(Syntax::Delimited),
        Format::Json => config["field"].as_str().map(|field| Syntax::JsonField(field.into())),
        Format::Text => text_syntax(config)?,
        Format::Parquet => None,
    };
    let encoding = if format == Format::Parquet { None } else { encoding(config)? };

    let features = if config["features"].is_null() { &subset.info["features"] } else { &config["features"] };
    Ok(Declared { encoding, syntax, columns: kept_columns(config, format), class_names: class_names(features) })
}

fn refusal(config: &Value, option: &str) -> Error {
    input_error!("its card sets {} to {}, which is not supported", quote(option), config[option])
        .note("Load it with the datasets library, and save each split with `to_parquet`.")
}

/// The encoding that the card names, or `None` for UTF-8.
fn encoding(config: &Value) -> Result<Option<&'static Encoding>> {
    let Some(name) = config["encoding"].as_str() else { return Ok(None) };
    // Python also has names such as `latin_1`, `utf_8_sig` and `cp932`.
    let name = name.to_lowercase().replace('_', "-");
    let label = match name.trim_end_matches("-sig") {
        "cp932" => "shift-jis",
        "cp936" => "gbk",
        "cp949" => "euc-kr",
        "utf-16-le" => "utf-16le",
        "utf-16-be" => "utf-16be",
        other => other,
    };

    let by_label = |label: &str| Encoding::for_label_no_replacement(label.as_bytes());
    match by_label(label).or_else(|| by_label(&label.replace('-', ""))) {
        // A decoder would replace bytes that are not UTF-8, and the readers report them.
        Some(encoding) if encoding == UTF_8 => Ok(None),
        Some(encoding) => Ok(Some(encoding)),
        None => Err(refusal(config, "encoding")),
    }
}

fn text_syntax(config: &Value) -> Result<Option<Syntax>> {
    match config["sample_by"].as_str() {
        None | Some("line") => Ok(None),
        Some("paragraph") => Ok(Some(Syntax::Paragraphs)),
        Some("document") => Ok(Some(Syntax::Document)),
        Some(_) => Err(refusal(config, "sample_by")),
    }
}

/// The form of a table, unless the card leaves all of it to be detected.
fn table_syntax(config: &Value, file: &str) -> Result<Option<Delimited>> {
    if TABLE_OPTIONS.iter().all(|option| config.get(option).is_none()) {
        return Ok(None);
    }

    // Another extension may follow, as in `train.tsv.gz`.
    let usual_delimiter = if file.contains(".tsv") { b'\t' } else { b',' };
    let delimiter = character(config, "delimiter")?.or(character(config, "sep")?).unwrap_or(usual_delimiter);
    let quote = character(config, "quotechar")?.unwrap_or(b'"');
    let has_quotes = config["quoting"] != QUOTE_NONE;

    let listed_names = config["column_names"].as_array().or(config["names"].as_array());
    let names: Option<Vec<_>> = listed_names.map(|names| names.iter().map(as_name).collect());
    // Unless the card says otherwise, a table has a header only if the card does not name its columns.
    let is_header_inferred = config.get("header").is_none_or(|header| header == "infer");
    // This is the index of the record that is the header, or `None` if there is no header.
    let header = if is_header_inferred { names.is_none().then_some(0) } else { number(config, "header")? };

    let skips_wide_rows = config["on_bad_lines"] == "skip" || config["on_bad_lines"] == "warn";
    Ok(Some(Delimited {
        delimiter,
        quote: has_quotes.then_some(quote),
        skipped_lines: number(config, "skiprows")?.unwrap_or(0),
        header,
        names,
        wide_rows: if skips_wide_rows { WideRows::Skipped } else { WideRows::Bad },
    }))
}

/// The value of an option that must be one ASCII character. pandas takes a longer delimiter for a regular expression.
fn character(config: &Value, option: &str) -> Result<Option<u8>> {
    if config[option].is_null() {
        return Ok(None);
    }
    match config[option].as_str().map(str::as_bytes) {
        Some(&[byte]) => Ok(Some(byte)),
        Some(br"\t") => Ok(Some(b'\t')),
        _ => Err(refusal(config, option)),
    }
}

fn number(config: &Value, option: &str) -> Result<Option<usize>> {
    if config[option].is_null() {
        return Ok(None);
    }
    let number = config[option].as_u64().ok_or_else(|| refusal(config, option))?;
    Ok(Some(number as usize))
}

/// The columns to which the card limits its files, if it does.
fn kept_columns(config: &Value, format: Format) -> Option<Vec<String>> {
    match (format, &config["columns"], &config["features"]) {
        // A text file's one feature only names its column.
        (Format::Text, _, _) => None,
        (Format::Parquet, Value::Array(columns), _) => Some(columns.iter().map(as_name).collect()),
        (_, _, Value::Array(features)) => Some(features.iter().map(|feature| as_name(&feature["name"])).collect()),
        _ => None,
    }
}

/// The names of the classes of each column that has some. A card lists them, or gives each under its number.
fn class_names(features: &Value) -> IndexMap<String, Vec<String>> {
    let mut by_column = IndexMap::new();
    for feature in items(features) {
        let names = match &feature["dtype"]["class_label"]["names"] {
            Value::Array(names) => names.iter().map(as_name).collect(),
            Value::Object(names) => {
                (0..).map_while(|class: usize| names.get(&class.to_string())).map(as_name).collect()
            }
            _ => continue,
        };
        by_column.insert(as_name(&feature["name"]), names);
    }
    by_column
}
