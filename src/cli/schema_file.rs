//! `--schema FILE`, which holds the replies of a command to a JSON Schema.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{
    data::Encoder,
    error::{Result, bail, input_error},
    files::{absolute, read_text},
    infer::{Constraint, ContentRule},
};

/// The limit on a schema is on its compact form, so its file may be much larger.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// An object that has none of these keywords says nothing about the kind of a reply.
const MAIN_KEYWORDS: [&str; 11] =
    ["type", "properties", "required", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"];

/// The flag that names a schema's file.
#[derive(clap::Args)]
pub struct SchemaArg {
    /// Hold each reply's content to the JSON Schema in this file
    #[arg(long, value_name = "FILE")]
    pub schema: Option<PathBuf>,
}

/// A schema, and the file that it is from.
pub struct SchemaFile {
    path: PathBuf,
    pub schema: Value,
}

impl SchemaArg {
    /// Reads the schema, if one is given.
    pub fn read(&self) -> Result<Option<SchemaFile>> {
        let Some(path) = &self.schema else { return Ok(None) };
        SchemaFile::read(&absolute(path)).map(Some)
    }

    /// Reads and compiles the schema, if one is given.
    pub fn constraint(&self, encoder: &Encoder) -> Result<Option<Constraint>> {
        self.read()?.map(|file| file.constraint(encoder)).transpose()
    }
}

impl SchemaFile {
    fn read(path: &Path) -> Result<Self> {
        let text = read_text(path, MAX_FILE_BYTES)?;
        let schema = parse_schema(&text).map_err(|error| error.in_file(path, None))?;
        Ok(Self { path: path.into(), schema })
    }

    /// Compiles it for the replies to an encoder's prompts. That needs no weights.
    pub fn constraint(&self, encoder: &Encoder) -> Result<Constraint> {
        let rule = ContentRule::Json(self.schema.clone()).into();
        let compiled = Constraint::new(&rule, &encoder.reply_format, &encoder.tokenizer);
        compiled.map_err(|error| error.in_file(&self.path, None))
    }
}

/// Reads a schema, which may be inside OpenAI's `{name, schema}`, or inside a whole `response_format`.
fn parse_schema(text: &str) -> Result<Value> {
    let mut schema: Value = serde_json::from_str(text).map_err(|error| input_error!("this is not JSON: {error}"))?;
    // Neither key is a keyword of JSON Schema.
    for wrapper_key in ["json_schema", "schema"] {
        if schema[wrapper_key].is_object() {
            schema = schema[wrapper_key].take();
        }
    }

    // JSON Schema ignores unknown keys, so an example of a reply would pass for a schema that allows anything.
    let Some(keys) = schema.as_object() else { bail!("a schema must be a JSON object") };
    if !keys.is_empty() && !MAIN_KEYWORDS.iter().any(|keyword| keys.contains_key(*keyword)) {
        let error = input_error!("this is not a JSON Schema, since it has no keyword such as `type` or `properties`");
        return Err(
            error.note(r#"An example of one is {"type": "object", "properties": {"city": {"type": "string"}}}."#)
        );
    }
    Ok(schema)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_schema_is_found_inside_openais_wrappers() {
        let schema =
            json!({"type": "object", "properties": {"schema": {"type": "string"}, "name": {"type": "string"}}});
        let named = json!({"name": "table", "strict": true, "schema": schema});
        let response_format = json!({"type": "json_schema", "json_schema": named});
        for saved in [&schema, &named, &response_format] {
            assert_eq!(parse_schema(&format!("{saved:#}")).unwrap(), schema);
        }
    }

    #[test]
    fn what_is_no_schema_is_refused() {
        for (text, cause) in [
            (r#"{"city": "Oslo"}"#, "no keyword"),
            (r#"["a", "b"]"#, "must be a JSON object"),
            ("{}\n{}", "not JSON: trailing characters at line 2"),
            ("", "not JSON"),
        ] {
            let error = parse_schema(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
