//! [`Fields`], the fields of a request that have not been used yet.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    data::Record,
    serve::api_error::ApiError,
    text::{clip, quote},
};

/// The fields that have no bearing on a reply.
const IGNORED: [&str; 8] = [
    "user",
    "store",
    "prediction",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
];

pub type Result<T> = std::result::Result<T, ApiError>;

pub struct Fields(Record);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let mut fields: Record = serde_json::from_slice(body).map_err(|error| {
            ApiError::bad_request("invalid_json", format!("the body is not a JSON object: {error}"))
        })?;
        fields.retain(|name, value| !value.is_null() && !IGNORED.contains(&name.as_str()));
        Ok(Self(fields))
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.0.shift_remove(name) else {
            return Ok(None);
        };
        match serde_json::from_value(value) {
            Ok(value) => Ok(Some(value)),
            Err(error) => Err(ApiError::invalid(name, format!("`{name}`: {}", clip(&error.to_string(), 200)))),
        }
    }

    pub fn take_required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        let Some(value) = self.take(name)? else {
            return Err(ApiError::bad_request("missing_required_parameter", format!("`{name}` is missing")).about(name));
        };
        Ok(value)
    }

    /// How many bytes these fields have together, as compact JSON.
    pub fn bytes_of(&self, names: &[&str]) -> usize {
        names.iter().filter_map(|&name| self.0.get(name)).map(|value| value.to_string().len()).sum()
    }

    pub fn refuse_the_rest(self) -> Result<()> {
        for (name, value) in &self.0 {
            if !asks_for_nothing(name, value) {
                let message =
                    format!("this server does not support {} set to {}", quote(name), clip(&value.to_string(), 60));
                return Err(ApiError::unsupported(name, message));
            }
        }
        Ok(())
    }
}

/// Whether a field that the endpoint does not support has a value that changes nothing.
fn asks_for_nothing(name: &str, value: &Value) -> bool {
    match name {
        "best_of" => value == 1,
        "echo" => value == false,
        "verbosity" => value == "medium",
        "suffix" => value == "",
        "modalities" => *value == json!(["text"]),
        "tool_choice" => value == "auto" || value == "none",
        "parallel_tool_calls" => true,
        _ => false,
    }
}
