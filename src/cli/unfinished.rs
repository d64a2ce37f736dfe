//! The marker beside a file of replies that is not complete yet, by which the same command can continue it.
//!
//! It holds hashes of all that decides the replies, so that one file never has those of two models.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::schema_file::SchemaFile;
use crate::{
    data::PromptRow,
    error::{FileResult, Result, input_error},
    files::{is_taken, read_json, sha256, write_json},
    infer::{AdaptedModel, Request},
    text::display_path,
};

/// Hashes of what the replies in a file come from.
#[derive(Serialize, Deserialize)]
pub struct ReplyInputs {
    prompts: String,
    weights: String,
    sampling: String,
    #[serde(default)]
    schema: Option<String>,
}

impl ReplyInputs {
    /// `request` has the settings that all the rows share.
    pub fn of(
        rows: &[PromptRow],
        adapted: &AdaptedModel,
        request: &Request,
        schema: Option<&SchemaFile>,
    ) -> Result<Self> {
        let prompt_hashes: String = rows.iter().map(|row| sha256(bytemuck::cast_slice(&row.prompt))).collect();
        let sampling = format!("{:?} {:?} {:?}", request.sampling, request.stop_tokens, request.stop_texts);
        Ok(Self {
            prompts: sha256(prompt_hashes.as_bytes()),
            weights: adapted.digest()?,
            sampling: sha256(sampling.as_bytes()),
            schema: schema.map(|file| sha256(file.schema.to_string().as_bytes())),
        })
    }

    /// Refuses to continue the file `out`, which was begun with these inputs, with others.
    pub fn ensure_same(&self, current: &Self, out: &Path) -> Result<()> {
        let difference = if self.weights != current.weights {
            "another model, other adapters or other scales"
        } else if self.prompts != current.prompts {
            "other prompts"
        } else if self.sampling != current.sampling {
            "other settings for generation"
        } else if self.schema != current.schema {
            if self.schema.is_some() { "another schema" } else { "no schema" }
        } else {
            return Ok(());
        };

        let error = input_error!("{} is unfinished, and was begun with {difference}", display_path(out));
        Err(error.note("To continue it, run the command as it was. Otherwise remove it, or give another `--out`."))
    }
}

/// The file `OUT.unfinished`, which need not exist.
pub struct UnfinishedMarker {
    out: PathBuf,
    path: PathBuf,
}

impl UnfinishedMarker {
    pub fn beside(out: &Path) -> Self {
        Self { out: out.into(), path: out.with_added_extension("unfinished") }
    }

    /// The file of replies.
    pub fn out(&self) -> &Path {
        &self.out
    }

    /// The inputs with which the file was begun, if it is there and unfinished.
    pub fn read(&self) -> Result<Option<ReplyInputs>> {
        if !is_taken(&self.out) || !is_taken(&self.path) {
            return Ok(None);
        }
        read_json(&self.path).map(Some)
    }

    pub fn write(&self, inputs: &ReplyInputs) -> Result<()> {
        write_json(&self.path, inputs)
    }

    pub fn remove(self) -> Result<()> {
        fs::remove_file(&self.path).writing(&self.path)
    }
}
