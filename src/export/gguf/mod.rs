//! Writes a whole model, with a mix merged into it, as one GGUF file for llama.cpp and Ollama.
//!
//! All that can be refused is found by [`Plan::new`], before a weight is read. The file is then written a tensor at a
//! time, so the model never has to fit in memory.

mod architecture;
mod conversion;
mod file;
mod hyperparameters;
mod quantization;
mod tensors;
mod tokenizer;

use std::{collections::HashMap, path::Path};

use candle_core::{Device, Tensor};

use self::{
    conversion::{Conversion, Source},
    file::{Metadata, Reader, Writer},
};
use super::{
    merge::{merged_values, untied_head},
    request::{Provenance, Quant},
};
use crate::{
    adapter::{
        Scales,
        file::gguf::{EXPORT_MARKER, PROVENANCE},
    },
    data::Encoder,
    error::{Result, bail, input_error},
    files::file_name,
    graph::Parameter,
    model::{Base, Model, Weights},
    report::{ProgressReport, Reporter},
    text::quote,
};

/// What a GGUF file of a model will hold.
pub struct Plan<'a> {
    model: &'a Model,
    base: &'a Base,
    scales: &'a Scales,
    metadata: Metadata,
    conversions: Vec<Conversion>,
    /// A sentence for each way in which llama.cpp's results will differ from the model's.
    pub differences: Vec<String>,
    /// Whether llama.cpp and Ollama put a BOS token before every prompt.
    pub adds_bos: bool,
}

impl<'a> Plan<'a> {
    /// Fails if llama.cpp cannot run the model or its tokenizer.
    pub fn new(
        model: &'a Model,
        scales: &'a Scales,
        encoder: &Encoder,
        provenance: &Provenance,
        quant: Quant,
    ) -> Result<Self> {
        let Some(base) = model.base.as_deref().filter(|_| model.is_standard()) else {
            bail!("llama.cpp has no architecture for a model built from graph.yaml: use `--format merged`");
        };
        let (mut metadata, mut differences) = (Metadata::default(), Vec::new());
        let architecture = hyperparameters::describe(model, base, &mut metadata, &mut differences)?;
        metadata.set("general.type", "model");
        metadata.set("general.name", file_name(base.name.as_ref()).as_str());
        metadata.set(EXPORT_MARKER.0, EXPORT_MARKER.1);
        metadata.set("general.file_type", quantization::file_type(quant));
        metadata.set("general.quantization_version", 2usize);
        metadata.set(PROVENANCE, serde_json::json!(provenance).to_string().as_str());
        let adds_bos = tokenizer::describe(encoder, &architecture, &mut metadata, &mut differences)?;
        let is_untied = untied_head(model, scales).is_some();
        let conversions = tensors::plan(model, &architecture, is_untied, quant)?;
        Ok(Self { model, base, scales, metadata, conversions, differences, adds_bos })
    }

    pub fn write(&self, path: &Path, reporter: &dyn Reporter) -> Result<()> {
        let weights = Weights::open(self.base, reporter)?;
        let entries = self.conversions.iter().flat_map(|conversion| &conversion.parts).map(|part| &part.entry);
        let mut writer = Writer::create(path, &self.metadata, entries)?;
        for (done, conversion) in (0..).zip(&self.conversions) {
            let total = self.conversions.len() as u64;
            let mut report =
                || reporter.progress(ProgressReport { what: "writing the model".into(), done, total, in_bytes: false });
            let values = match &conversion.source {
                Source::Parameter { parameter, name } => {
                    merged_values(self.model, self.scales, &weights, parameter, name)?
                }
                Source::Constant(values) => Tensor::new(&values[..], &Device::Cpu)?,
            };
            conversion.write(&values, &mut writer, &mut report)?;
        }
        Ok(())
    }

    /// The model that the file at `path` holds, which reads each weight from there when it is used.
    pub fn reload(&self, path: &Path) -> Result<Model> {
        let reader = Reader::open(path)?;
        let by_name: HashMap<_, _> = self
            .conversions
            .iter()
            .filter_map(|conversion| match &conversion.source {
                Source::Parameter { name, .. } => Some((name.clone(), conversion.clone())),
                Source::Constant(_) => None,
            })
            .collect();
        let read = move |parameter: &Parameter| {
            let conversion = by_name.get(parameter.name());
            let conversion = conversion.ok_or_else(|| input_error!("the file lacks {}", quote(parameter.name())))?;
            Ok(conversion.read(&reader)?.reshape(parameter.shape())?)
        };
        Model::with_other_weights(self.base, untied_head(self.model, self.scales).is_some(), read)
    }
}
