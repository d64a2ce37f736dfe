//! Writes a whole model, with a mix merged into it, as one GGUF file.
//!
//! All that can be refused is found by [`Plan::new`], before a weight is read. The file is then written a parameter at a
//! time, so the model never has to fit in memory.

use std::{collections::HashMap, path::Path, sync::Arc};

use candle_core::{Device, Tensor};

use super::{
    conversion::{Conversion, Source},
    file::{Metadata, Reader, Version, Writer},
    hyperparameters, quantization, tensors, tokenizer,
};
use crate::{
    adapter::{
        Scales,
        file::gguf::{EXPORT_MARKER, EXPORT_MARKER_KEY, PROVENANCE},
    },
    data::Encoder,
    error::{Result, bail},
    export::{
        merge::{merged_values, untied_head},
        request::{Provenance, Quant},
    },
    files::file_name,
    model::{Base, HeadTying, Model, Weights},
    report::{ProgressReport, Reporter},
    text::quote,
};

/// The version of the quantised blocks' layout, as llama.cpp numbers it.
const QUANTIZATION_VERSION: usize = 2;

/// What a GGUF file of a model will hold.
pub struct Plan {
    base: Arc<Base>,
    metadata: Metadata,
    conversions: Vec<Conversion>,
    /// Whether the mix makes a tied output head differ from the embedding.
    head_tying: HeadTying,
    /// A sentence for each way in which llama.cpp's results will differ from the model's.
    pub differences: Vec<String>,
    /// Whether llama.cpp and Ollama put a BOS token before every prompt.
    pub adds_bos: bool,
    /// The largest context with which they compute what the model does, if that is below the model's own.
    pub context_limit: Option<usize>,
}

impl Plan {
    /// Fails if llama.cpp cannot run the model or its tokenizer.
    pub fn new(
        model: &Model,
        scales: &Scales,
        encoder: &Encoder,
        provenance: &Provenance,
        quant: Quant,
    ) -> Result<Self> {
        let base = match &model.base {
            Some(base) if model.is_standard() => base.clone(),
            _ => bail!("llama.cpp has no architecture for a model built from graph.yaml: use `--format merged`"),
        };

        let mut metadata = Metadata::new();
        let mut differences = Vec::new();
        let architecture = hyperparameters::describe(model, &base, &mut metadata, &mut differences)?;
        metadata.set("general.type", "model");
        metadata.set("general.name", file_name(base.name.as_ref()).as_str());
        // By this marker a later export knows the file as one of ours, which it may overwrite.
        metadata.set(EXPORT_MARKER_KEY, EXPORT_MARKER);
        metadata.set("general.file_type", quantization::file_type(quant));
        metadata.set("general.quantization_version", QUANTIZATION_VERSION);
        metadata.set(PROVENANCE, serde_json::json!(provenance).to_string().as_str());
        let adds_bos = tokenizer::describe(encoder, &architecture, &mut metadata, &mut differences)?.adds_bos;

        let unties_head = untied_head(model, scales).is_some();
        let conversions = tensors::plan(model, &architecture, unties_head, quant)?;
        let head_tying = if unties_head { HeadTying::Untied } else { HeadTying::Unchanged };
        Ok(Self {
            base,
            metadata,
            conversions,
            head_tying,
            differences,
            adds_bos,
            context_limit: architecture.context_limit,
        })
    }

    /// The model that the file at `path` holds, which reads each weight from there when it is used.
    pub fn reload(&self, path: &Path) -> Result<Model> {
        let reader = Reader::open(path)?;
        let mut by_name = HashMap::new();
        for conversion in &self.conversions {
            if let Source::Parameter { name, .. } = &conversion.source {
                by_name.insert(name.clone(), conversion.clone());
            }
        }

        Model::with_other_weights(&self.base, self.head_tying, move |parameter| {
            let Some(conversion) = by_name.get(parameter.name()) else {
                bail!("the file lacks {}", quote(parameter.name()));
            };
            Ok(conversion.read(&reader)?.reshape(parameter.shape())?)
        })
    }
}

/// A GGUF model whose tensors are being written.
pub struct GgufModelWriter {
    pub plan: Plan,
    weights: Weights,
    file: Writer,
    /// The number of the plan's conversions that have been written.
    written: usize,
}

impl GgufModelWriter {
    /// Creates the file, and writes its header.
    pub fn create(plan: Plan, path: &Path, reporter: &dyn Reporter) -> Result<Self> {
        let weights = Weights::open(&plan.base, reporter)?;

        let parts = plan.conversions.iter().flat_map(|conversion| &conversion.parts);
        let entries: Vec<_> = parts.map(|part| &part.entry).collect();
        let file = Writer::create(path, Version::V3, &plan.metadata, &entries)?;
        Ok(Self { plan, weights, file, written: 0 })
    }

    pub fn is_complete(&self) -> bool {
        self.written == self.plan.conversions.len()
    }

    pub fn progress(&self) -> ProgressReport {
        ProgressReport::count("writing the model", self.written, self.plan.conversions.len())
    }

    /// Writes the tensors of one more parameter. `model` and `scales` are those that the plan was made for.
    pub fn write_next(&mut self, model: &Model, scales: &Scales) -> Result<()> {
        let conversion = &self.plan.conversions[self.written];
        let values = match &conversion.source {
            Source::Parameter { parameter, name } => merged_values(model, scales, &self.weights, parameter, name)?,
            Source::Constant(values) => Tensor::new(&values[..], &Device::Cpu)?,
        };
        conversion.write(&values, &mut self.file)?;
        self.written += 1;

        if self.is_complete() {
            self.file.finish()?;
        }
        Ok(())
    }
}
