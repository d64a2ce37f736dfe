//! The steps of an export: check the destination, choose the dtype, write to a temporary path, verify, and publish.

use std::path::Path;

use candle_core::DType;

use super::{
    commands,
    destination::{Destination, write_manifest},
    gguf::Plan,
    lora,
    merge::retained_fraction,
    merged::write_model,
    modelfile::Modelfile,
    report::Exported,
    request::{Format, Provenance, Quant, Request},
    verify::{max_logit_difference, reload_adapter, reload_model},
};
use crate::{
    adapter::file::{CHAT_TEMPLATE, gguf},
    config::TemplateChoice,
    data::Encoder,
    error::{Result, bail},
    files::{Staged, write_atomic},
    infer::{AdaptedModel, PromptFormat},
    report::{ProgressReport, Reporter},
};

/// The fraction of the mix's weight change that must survive rounding. Below it, a merged model is written in f32, or
/// gets a warning if the user chose its dtype.
const MIN_RETAINED: f64 = 0.95;

/// An export that has been written to its temporary place.
struct Written {
    /// The export, loaded again.
    reloaded: AdaptedModel,
    /// Shell commands that serve it.
    serve: Vec<String>,
    warnings: Vec<String>,
    modelfile: Option<Modelfile>,
}

/// What every format's writer is given.
struct Job<'a> {
    adapted: &'a AdaptedModel,
    encoder: &'a Encoder,
    provenance: &'a Provenance,
    /// Where to write.
    staged: &'a Path,
    /// Where the export will be.
    out: &'a Path,
    /// `None` for the format's default.
    dtype: Option<DType>,
}

/// Exports the adapted model's mix at its current scales. The output appears complete and verified, or not at all.
pub fn export(
    adapted: &AdaptedModel,
    encoder: &Encoder,
    request: &Request,
    reporter: &dyn Reporter,
) -> Result<Exported> {
    let (Request { format, out, .. }, quant) = (request, request.quant());
    if request.quant.is_some() && quant.is_none() {
        bail!("`--quant` is for `--format gguf`; the other formats take `--dtype`");
    }
    let destination = Destination::check(adapted, request)?;
    if *format != Format::Merged && adapted.model.graph_source.is_some() {
        bail!("a model with an edited graph exports only as a whole model: use `--format merged`");
    }
    let provenance = provenance(adapted, encoder);
    let (dtype, lost) = choose_dtype(adapted, request, reporter)?;
    let staged = if format.is_file() { Staged::new } else { Staged::folder }(&destination.path)?;
    let job = Job { adapted, encoder, provenance: &provenance, staged: &staged.path(), out, dtype };
    let Written { reloaded, mut serve, warnings, modelfile } = match (format, quant) {
        (_, Some(quant)) => job.gguf(quant, &destination.path, reporter),
        (Format::Peft, _) => job.peft(),
        (Format::GgufAdapter, _) => job.gguf_adapter(),
        _ => job.merged(lost.is_some(), reporter),
    }?;
    reporter.progress(ProgressReport { what: "checking the export".into(), done: 0, total: 0, in_bytes: false })?;
    let max_logit_difference = max_logit_difference(adapted, encoder, &reloaded)?;
    let is_quantized = quant.is_some_and(|quant| quant.precision().is_none());
    let large_difference = (max_logit_difference > 1.0 && dtype != Some(DType::F32) && !is_quantized)
        .then(|| "Rounding to 16 bits has moved the logits more than is usual. `--dtype f32` keeps them.".into());
    let warning = lost.or(large_difference).into_iter().chain(warnings).reduce(|all, next| format!("{all}\n{next}"));
    if !format.is_file() {
        write_manifest(adapted, *format, &provenance, &staged.path())?;
    }
    destination.publish(staged)?;
    let modelfile = modelfile.map(|modelfile| modelfile.write_beside(&destination.path)).transpose()?;
    serve.extend(modelfile.iter().map(|modelfile| commands::ollama(&adapted.model, modelfile)));
    Ok(Exported {
        path: out.clone(),
        format: *format,
        quant,
        modelfile,
        max_logit_difference,
        serve,
        warning,
        provenance,
    })
}

impl Written {
    fn new(reloaded: AdaptedModel, serve: Vec<String>) -> Self {
        Self { reloaded, serve, warnings: Vec::new(), modelfile: None }
    }
}

impl Job<'_> {
    fn peft(&self) -> Result<Written> {
        let model = &self.adapted.model;
        let rank = lora::write_peft(model, &self.adapted.scales, self.dtype.unwrap_or(DType::F32), self.staged)?;
        if let Some(template) = self.encoder.template_source() {
            write_atomic(&self.staged.join(CHAT_TEMPLATE), template)?;
        }
        Ok(Written::new(
            reload_adapter(self.adapted, self.staged)?,
            commands::peft(model, self.encoder, self.out, rank),
        ))
    }

    fn gguf_adapter(&self) -> Result<Written> {
        if self.adapted.model.tokenizer.is_changed() {
            bail!("a GGUF adapter cannot carry a tokenizer of its own: use `--format gguf`");
        }
        let factors = lora::concatenated_factors(&self.adapted.scales, &[], self.dtype)?;
        let mut notes = vec![(gguf::PROVENANCE, serde_json::json!(self.provenance).to_string())];
        notes.extend(self.encoder.template_source().map(|template| ("tokenizer.chat_template", template.into())));
        gguf::write(self.staged, &self.adapted.model.base_modules, &factors, self.dtype.unwrap_or(DType::F32), &notes)?;
        Ok(Written::new(reload_adapter(self.adapted, self.staged)?, commands::gguf_adapter(self.encoder, self.out)))
    }

    /// `is_lossy` says that rounding to 16 bits loses much of the mix.
    fn merged(&self, is_lossy: bool, reporter: &dyn Reporter) -> Result<Written> {
        write_model(&self.adapted.model, &self.adapted.scales, self.encoder, self.dtype, self.staged, reporter)?;
        let serve = commands::merged(&self.adapted.model, self.out, is_lossy && self.dtype == Some(DType::F32));
        Ok(Written::new(reload_model(self.staged)?, serve))
    }

    /// `file` is where the file will be, after any link has been followed.
    fn gguf(&self, quant: Quant, file: &Path, reporter: &dyn Reporter) -> Result<Written> {
        let plan = Plan::new(&self.adapted.model, &self.adapted.scales, self.encoder, self.provenance, quant)?;
        plan.write(self.staged, reporter)?;
        let (reloaded, modelfile) =
            (AdaptedModel::new(plan.reload(self.staged)?), Modelfile::new(self.encoder, file, plan.adds_bos));
        let mut warnings = plan.differences;
        if modelfile.lacks_template {
            warnings.push(
                "Its chat template cannot be put into Ollama's syntax, so add a TEMPLATE to the Modelfile.".into(),
            );
        }
        Ok(Written { reloaded, serve: commands::gguf(self.encoder, self.out), warnings, modelfile: Some(modelfile) })
    }
}

fn provenance(adapted: &AdaptedModel, encoder: &Encoder) -> Provenance {
    let template = match (&encoder.own_template, encoder.template_source()) {
        (Some(_), _) => TemplateChoice::File(CHAT_TEMPLATE.into()),
        (None, Some(_)) => TemplateChoice::Auto,
        (None, None) => TemplateChoice::None,
    };
    let (template_args, system_prompt) = (encoder.template_args.clone(), encoder.system_prompt.clone());
    let prompt = PromptFormat { chat_template: template.into(), template_args, system_prompt };
    Provenance { revision: adapted.model.revision(), prompt }
}

/// Returns the dtype to write, or `None` for the format's default, and a warning if rounding loses much of the mix.
fn choose_dtype(
    adapted: &AdaptedModel,
    request: &Request,
    reporter: &dyn Reporter,
) -> Result<(Option<DType>, Option<String>)> {
    let requested = request.quant().map_or(request.dtype, Quant::precision).map(DType::from);
    // Block quantisation rounds to a grid that the base's weights are not on. That adds noise, but does not erase the mix.
    let is_merged = request.format == Format::Merged || request.format == Format::Gguf && requested.is_some();
    let retained =
        is_merged.then(|| retained_fraction(&adapted.model, &adapted.scales, requested, reporter)).transpose()?;
    let Some(lost_percent) =
        retained.filter(|&retained| retained < MIN_RETAINED).map(|retained| (100.0 * (1.0 - retained)).round())
    else {
        return Ok((requested, None));
    };
    let warning = match requested {
        Some(dtype) => {
            format!(
                "Rounding to {} has lost {lost_percent}% of the mix's change to the weights. `--dtype f32` keeps all of it.",
                dtype.as_str()
            )
        }
        None => format!(
            "It is in f32, since rounding to the base's 16 bits would lose {lost_percent}% of the mix's small change to the \
             weights. Serve it in f32 too."
        ),
    };
    Ok((requested.or(Some(DType::F32)), Some(warning)))
}
