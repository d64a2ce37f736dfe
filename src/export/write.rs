//! The steps of an export: check the destination, choose the dtype, write to a temporary path, verify, and publish.

use candle_core::DType;

use super::{
    destination::{Destination, write_manifest},
    lora,
    merged::{self, write_model},
    request::{Exported, Format, Provenance, Request},
    verify::max_logit_difference,
};
use crate::{
    adapter::file::{CHAT_TEMPLATE, PromptFormat, gguf},
    config::TemplateChoice,
    data::Encoder,
    error::{Result, bail},
    files::{Progress, ProgressReport, Staged, write_atomic},
    infer::Deck,
    text::{display_path, shell_word},
};

/// The fraction of the mix's weight change that must survive rounding. Below it, a merged model is written in f32, or
/// gets a warning if the user chose its dtype.
const MIN_RETAINED: f64 = 0.95;

/// Exports the deck's mix at its current scales. The output appears complete and verified, or not at all.
pub fn export(deck: &Deck, encoder: &Encoder, request: &Request, progress: Progress) -> Result<Exported> {
    let Request { format, out, .. } = request;
    let model = &deck.model;
    let destination = Destination::check(deck, request)?;
    let provenance = provenance(deck, encoder);
    let (dtype, warning) = choose_dtype(deck, request, progress)?;
    if *format != Format::Merged && model.graph_source.is_some() {
        bail!("a model with an edited graph exports only as a whole model: use `--format merged`");
    }
    let factors = (*format != Format::Merged)
        .then(|| lora::concatenated_factors(&deck.scales, dtype))
        .transpose()?
        .unwrap_or_default();
    let staged = if *format == Format::GgufAdapter { Staged::new } else { Staged::folder }(&destination.path)?;
    let staged_out = staged.path();

    let base = shell_word(&display_path(model.name().unwrap_or_default().as_ref()));
    let path = shell_word(&display_path(out));
    let serve = match format {
        Format::Peft => {
            let rank = lora::write_peft(model, factors, dtype.unwrap_or(DType::F32), &staged_out)?;
            // vLLM accepts only these values for `--max-lora-rank` above its default of 16.
            let max_rank = [32, 64, 128, 256, 320, 512].into_iter().find(|&max_rank| max_rank >= rank).unwrap_or(rank);
            let mut flag = if rank > 16 { format!(" --max-lora-rank {max_rank}") } else { String::new() };
            flag.extend(provenance.revision.iter().map(|commit| format!(" --revision {commit}")));
            if let Some(template) = encoder.template_source() {
                write_atomic(&staged_out.join(CHAT_TEMPLATE), template)?;
            }
            if encoder.own_template.is_some() {
                flag += &format!(" --chat-template {}", shell_word(&display_path(&out.join(CHAT_TEMPLATE))));
            }
            let named = shell_word(&format!("mix={}", display_path(out)));
            vec![if model.is_standard() {
                format!("vllm serve {base} --enable-lora --lora-modules {named}{flag}")
            } else {
                format!("loradeck generate --model {base} --adapter {named} --prompt TEXT")
            }]
        }
        Format::GgufAdapter => {
            let mut notes = vec![(gguf::PROVENANCE, serde_json::json!(provenance).to_string())];
            notes.extend(encoder.template_source().map(|template| ("tokenizer.chat_template", template.into())));
            gguf::write(&staged_out, &model.base_modules, &factors, dtype.unwrap_or(DType::F32), &notes)?;
            let template = encoder
                .own_template_file
                .iter()
                .map(|file| format!(" --jinja --chat-template-file {}", shell_word(&display_path(file))));
            vec![format!("llama-server --model BASE.gguf --lora {path}{}", template.collect::<String>())]
        }
        Format::Merged => {
            write_model(model, &deck.scales, encoder, dtype, &staged_out, progress)?;
            let flag = if warning.is_some() && dtype == Some(DType::F32) { " --dtype float32" } else { "" };
            match model.is_standard() {
                true => vec![
                    format!("vllm serve {path}{flag}"),
                    format!("ollama create mix -f {}", shell_word(&display_path(&out.join("Modelfile")))),
                ],
                false => vec![format!("loradeck generate --model {path} --prompt TEXT")],
            }
        }
    };
    progress(ProgressReport { what: "checking the export".into(), done: 0, total: 0, in_bytes: false })?;
    let max_logit_difference = max_logit_difference(deck, encoder, *format, &staged_out)?;
    let far_off = (max_logit_difference > 1.0 && dtype != Some(DType::F32))
        .then(|| "Rounding to 16 bits has moved the logits more than is usual. `--dtype f32` keeps them.".into());
    let warning = warning.or(far_off);
    if *format != Format::GgufAdapter {
        write_manifest(deck, *format, &provenance, &staged_out)?;
    }
    destination.publish(staged)?;
    Ok(Exported { path: out.clone(), format: *format, max_logit_difference, serve, warning, provenance })
}

fn provenance(deck: &Deck, encoder: &Encoder) -> Provenance {
    let template = match (&encoder.own_template, encoder.template_source()) {
        (Some(_), _) => TemplateChoice::File(CHAT_TEMPLATE.into()),
        (None, Some(_)) => TemplateChoice::Auto,
        (None, None) => TemplateChoice::None,
    };
    let (template_args, system_prompt) = (encoder.template_args.clone(), encoder.system_prompt.clone());
    let prompt = PromptFormat { chat_template: template.into(), template_args, system_prompt };
    Provenance { revision: deck.model.revision(), prompt }
}

/// Returns the dtype to write, or `None` for the format's default, and a warning if rounding loses much of the mix.
fn choose_dtype(deck: &Deck, request: &Request, progress: Progress) -> Result<(Option<DType>, Option<String>)> {
    let requested = request.dtype.map(DType::from);
    let is_merged = request.format == Format::Merged;
    let retained =
        is_merged.then(|| merged::retained_fraction(&deck.model, &deck.scales, requested, progress)).transpose()?;
    let Some(lost_percent) =
        retained.filter(|&retained| retained < MIN_RETAINED).map(|retained| (100.0 * (1.0 - retained)).round())
    else {
        return Ok((requested, None));
    };
    let warning = match requested {
        Some(dtype) => {
            format!(
                "Rounding to {} has lost {lost_percent}% of the mix. `--dtype f32` keeps all of it.",
                dtype.as_str()
            )
        }
        None => format!(
            "It is in f32, since the base's own 16 bits would lose {lost_percent}% of so slight a mix. \
             So would a server that rounds it."
        ),
    };
    Ok((requested.or(Some(DType::F32)), Some(warning)))
}
