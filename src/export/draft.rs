//! [`Draft`], an export that has not been published: how each format is written to the temporary path and loaded again,
//! and what the user is told of it.

use std::path::PathBuf;

use candle_core::DType;

use super::{
    commands,
    destination::Destination,
    gguf::{self, GgufModelWriter, Plan},
    lora,
    manifest::write_manifest,
    merged::MergedModelWriter,
    modelfile::{self, Import, Modelfile},
    report::Exported,
    request::{Format, Provenance, Quant, Request},
    verify::{reload_adapter, reload_model},
    vllm,
};
use crate::{
    adapter::file::{CHAT_TEMPLATE, gguf_names::architecture},
    config::TemplateChoice,
    data::Encoder,
    error::{Result, bail},
    files::{Staged, write_atomic},
    infer::{AdaptedModel, PromptFormat},
    report::Reporter,
    text::display_path,
};

/// The fraction of the mix's weight change that must survive rounding. Below it, a merged model is written in f32, or
/// gets a warning if the user chose its dtype.
const MIN_RETAINED: f64 = 0.95;

/// The largest change of a logit that rounding to 16 bits commonly makes.
const USUAL_LOGIT_DIFFERENCE: f32 = 1.0;

/// What an export is made of, and where it is written until it has been verified.
pub struct Draft {
    pub adapted: AdaptedModel,
    pub request: Request,
    provenance: Provenance,
    destination: Destination,
    /// The temporary path of the file or folder.
    path: PathBuf,
    /// `None` for the format's default.
    dtype: Option<DType>,
    /// Says that rounding to 16 bits loses much of the mix, or would have.
    rounding_warning: Option<String>,
}

/// What is known of an export once it has been written to its temporary path.
#[derive(Clone)]
pub struct Written {
    /// The export, loaded again.
    pub reloaded: AdaptedModel,
    /// Shell commands that serve it.
    serve: Vec<String>,
    warnings: Vec<String>,
    /// The Modelfile to write beside a GGUF model.
    modelfile: Option<Modelfile>,
}

impl Written {
    fn new(reloaded: AdaptedModel, command: String) -> Self {
        Self { reloaded, serve: vec![command], warnings: Vec::new(), modelfile: None }
    }
}

impl Draft {
    pub fn new(
        adapted: AdaptedModel,
        encoder: &Encoder,
        request: Request,
        destination: Destination,
        path: PathBuf,
    ) -> Self {
        let provenance = provenance(&adapted, encoder);
        let dtype = request.float_dtype();
        Self { adapted, request, provenance, destination, path, dtype, rounding_warning: None }
    }

    /// Whether the mix is added to the base's weights, and the sums are rounded to a floating-point type.
    pub fn may_round_the_mix_away(&self) -> bool {
        match self.request.format {
            Format::Peft | Format::GgufAdapter => false,
            Format::Merged => true,
            // Block quantisation rounds to a grid that the base's weights are not on. That adds noise, but does not
            // erase the mix.
            Format::Gguf => !self.request.is_quantized(),
        }
    }

    /// If rounding leaves only a small `retained` fraction of the mix, chooses f32, or warns if the user chose the dtype.
    pub fn choose_dtype(&mut self, retained: f64) {
        let loses_much = retained < MIN_RETAINED;
        if !loses_much {
            return;
        }

        let lost_percent = (100.0 * (1.0 - retained)).round();
        if let Some(requested) = self.request.float_dtype() {
            self.rounding_warning = Some(format!(
                "Rounding to {} has lost {lost_percent}% of the mix's change to the weights. \
                 `--dtype f32` keeps all of it.",
                requested.as_str()
            ));
        } else {
            self.dtype = Some(DType::F32);
            self.rounding_warning = Some(format!(
                "It is in f32, since rounding to the base's 16 bits would lose {lost_percent}% of the mix's small \
                 change to the weights. Serve it in f32 too."
            ));
        }
    }

    pub fn write_peft(&self, encoder: &Encoder) -> Result<Written> {
        let AdaptedModel { model, scales, .. } = &self.adapted;
        let contents = lora::write_peft(model, scales, self.dtype.unwrap_or(DType::F32), &self.path)?;
        if let Some(template) = encoder.template_source() {
            write_atomic(&self.path.join(CHAT_TEMPLATE), template)?;
        }

        let reloaded = reload_adapter(&self.adapted, &self.path)?;
        let out = &self.request.out;
        let Some(obstacle) = vllm::obstacle(model, &contents) else {
            return Ok(Written::new(reloaded, commands::vllm_with_adapter(model, encoder, out, &contents)));
        };

        let warning = format!("vLLM cannot serve this adapter, since {obstacle}: use `--format merged` for that.");
        let mut written = Written::new(reloaded, commands::loradeck_with_adapter(model, out));
        written.warnings.push(warning);
        Ok(written)
    }

    pub fn write_gguf_adapter(&self, encoder: &Encoder) -> Result<Written> {
        let AdaptedModel { model, scales, .. } = &self.adapted;
        if model.tokenizer.is_changed() {
            bail!("a GGUF adapter cannot carry a tokenizer of its own: use `--format gguf`");
        }
        // An adapter has no Modelfile, which is Ollama's description of a model. But it may replace a model that has
        // one, and this fails if the user has edited that.
        modelfile::check_earlier(&self.destination.path, None)?;

        let dtype = self.dtype.unwrap_or(DType::F32);
        let no_whole_modules = [];
        let factors = lora::concatenated_factors(scales, &no_whole_modules, dtype)?;
        gguf::write_adapter(&self.path, &model.base_modules, &factors, dtype, encoder, &self.provenance)?;

        let reloaded = reload_adapter(&self.adapted, &self.path)?;
        let serve = commands::gguf_adapter(encoder, &self.request.out);
        Ok(Written::new(reloaded, serve))
    }

    pub fn begin_merged(&self, reporter: &dyn Reporter) -> Result<MergedModelWriter> {
        MergedModelWriter::create(&self.adapted.model, &self.adapted.scales, self.dtype, &self.path, reporter)
    }

    pub fn finish_merged(&self, encoder: &Encoder, writer: &MergedModelWriter) -> Result<Written> {
        let model = &self.adapted.model;
        writer.write_other_files(model, encoder)?;

        // A warning together with f32 means that 16 bits would lose the mix, so a server must not round it either.
        let needs_f32 = self.rounding_warning.is_some() && self.dtype == Some(DType::F32);
        let serve = commands::merged(model, encoder, &self.request.out, needs_f32);
        Ok(Written::new(reload_model(&self.path)?, serve))
    }

    pub fn begin_gguf(&self, encoder: &Encoder, quant: Quant, reporter: &dyn Reporter) -> Result<GgufModelWriter> {
        let plan = Plan::new(&self.adapted.model, &self.adapted.scales, encoder, &self.provenance, quant)?;
        modelfile::check_earlier(&self.destination.path, Some(&self.modelfile(encoder, &plan)?))?;
        GgufModelWriter::create(plan, &self.path, reporter)
    }

    fn modelfile(&self, encoder: &Encoder, plan: &Plan) -> Result<Modelfile> {
        let import = Import {
            architecture: architecture(&self.adapted.model.base_modules)?,
            adds_bos: plan.adds_bos,
            context_limit: plan.context_limit,
        };
        Ok(Modelfile::for_file(encoder, &self.destination.path, import))
    }

    pub fn finish_gguf(&self, encoder: &Encoder, writer: &GgufModelWriter) -> Result<Written> {
        let plan = &writer.plan;
        let reloaded = AdaptedModel::new(plan.reload(&self.path)?);
        let serve = vec![commands::gguf(encoder, &self.request.out, plan.context_limit)];

        let modelfile = self.modelfile(encoder, plan)?;
        let mut warnings = plan.differences.clone();
        warnings.extend(modelfile.problem.map(String::from));
        Ok(Written { reloaded, serve, warnings, modelfile: Some(modelfile) })
    }

    /// Moves the verified export from `staged` to its destination, and returns its report.
    pub fn publish(&self, staged: Staged, written: &Written, max_logit_difference: f32) -> Result<Exported> {
        let format = self.request.format;
        let modelfile = written.modelfile.as_ref();
        if format.is_file() {
            // This was checked before the writing began, but the Modelfile may have been edited since.
            modelfile::check_earlier(&self.destination.path, modelfile)?;
        } else {
            write_manifest(&self.adapted, format, &self.provenance, &self.path)?;
        }
        let mut backups = Vec::new();
        backups.extend(self.destination.publish(staged)?);

        let mut modelfile_path = None;
        if format.is_file() {
            let replacement = modelfile::replace_earlier(&self.destination.path, modelfile, self.request.force)?;
            modelfile_path = replacement.path;
            backups.extend(replacement.backups);
        }

        let mut serve = written.serve.clone();
        if let Some(path) = &modelfile_path
            && modelfile.is_some_and(|modelfile| modelfile.problem.is_none())
        {
            serve.push(commands::ollama(&self.adapted.model, path));
        }

        Ok(Exported {
            path: self.request.out.clone(),
            format,
            quant: self.request.quant(),
            modelfile: modelfile_path,
            max_logit_difference,
            serve,
            warning: self.warning(written, max_logit_difference, &backups),
            provenance: self.provenance.clone(),
        })
    }

    /// All the warnings, each on a line. `backups` are the new names of earlier files that have been kept.
    fn warning(&self, written: &Written, max_logit_difference: f32, backups: &[PathBuf]) -> Option<String> {
        let may_have_16_bits = self.dtype != Some(DType::F32) && !self.request.is_quantized();

        let mut lines = Vec::new();
        if let Some(warning) = &self.rounding_warning {
            lines.push(warning.clone());
        } else if may_have_16_bits && max_logit_difference > USUAL_LOGIT_DIFFERENCE {
            lines.push("Rounding to 16 bits has moved the logits more than is usual. `--dtype f32` keeps them.".into());
        }
        lines.extend(written.warnings.iter().cloned());
        for backup in backups {
            lines.push(format!("A file of an earlier export has been kept, as {}.", display_path(backup)));
        }

        if lines.is_empty() { None } else { Some(lines.join("\n")) }
    }
}

fn provenance(adapted: &AdaptedModel, encoder: &Encoder) -> Provenance {
    let template = if encoder.own_template.is_some() {
        TemplateChoice::File(CHAT_TEMPLATE.into())
    } else if encoder.template_source().is_some() {
        TemplateChoice::Auto
    } else {
        TemplateChoice::None
    };
    let prompt = PromptFormat {
        chat_template: template.into(),
        template_args: encoder.template_args.clone(),
        system_prompt: encoder.system_prompt.clone(),
        system_prompts: Vec::new(),
        form: encoder.form.clone(),
    };
    Provenance { revision: adapted.model.revision(), prompt }
}
