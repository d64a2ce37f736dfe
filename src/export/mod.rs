//! Writes what the sliders say, as an adapter or as a whole model, and checks it by loading it again.

mod merged;
mod plain;

use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
pub use merged::write_model;
use serde::{Deserialize, Serialize};

use crate::{
    adapter::file::gguf,
    config::{Channel, Mix},
    data::{Content, Encoder},
    error::{Error, FileResult, Result, bail},
    files::{Progress, Staged, Transfer, entries, file_name, read_json, write_json},
    infer::{Deck, Decoder},
    model::Model,
    ops::all_finite,
    text::{display_path, shell_word},
};

const MANIFEST: &str = "loradeck-export.json";
/// A merged model that would keep less of the mix than this is not what the sliders say.
const LEAST_KEPT: f64 = 0.95;
const TEXT: &str = "The night train to Lisbon leaves at nine, so please send the report before then.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// One plain LoRA in PEFT's layout
    Peft,
    /// A whole Hugging Face model folder
    Merged,
    /// One LoRA file for llama.cpp
    GgufAdapter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        [Self::F32, Self::F16, Self::BF16][precision as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub format: Format,
    /// An absolute path.
    pub out: PathBuf,
    /// By default f32 for an adapter, and for a model the type that its weights have, unless that would lose the mix.
    pub dtype: Option<Precision>,
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exported {
    pub path: PathBuf,
    pub format: Format,
    /// The largest difference between a logit of the export, loaded again, and of the live mix, on a built-in text.
    pub max_logit_difference: f32,
    /// Commands that serve it.
    pub serve: Vec<String>,
    /// What rounding does to a merged mix, if that matters.
    pub warning: Option<String>,
}

impl std::fmt::Display for Exported {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let path = display_path(&self.path);
        let difference = self.max_logit_difference;
        write!(
            f,
            "exported {path}\nLoaded again, its logits differ from the live mix's by at most {difference:.1e}.\n"
        )?;
        if let Some(warning) = &self.warning {
            writeln!(f, "{warning}")?;
        } else if difference > 1e-2 {
            f.write_str("Rounding to 16 bits commonly gives up to 1; in f32 it should be below 0.01.\n")?;
        }
        f.write_str("To serve it:")?;
        self.serve.iter().try_for_each(|command| write!(f, "\n  {command}"))
    }
}

/// In an exported folder: what it was made from. It is also how `--force` knows an earlier export.
#[derive(Serialize, Deserialize)]
struct Manifest {
    format: Format,
    /// Each adapter's name and where it came from.
    adapters: Vec<(String, String)>,
    scales: Vec<String>,
    files: Vec<String>,
}

/// The export appears whole and checked, or not at all.
pub fn export(deck: &Deck, encoder: &Encoder, request: &Request, progress: Progress) -> Result<Exported> {
    let Request { format, out, .. } = request;
    let model = &deck.model;
    ensure_replaceable(deck, request)?;
    let (dtype, warning) = precision(deck, request, progress)?;
    if *format != Format::Merged && model.graph_source.is_some() {
        bail!("a model with an edited graph exports only as a whole model: use `--format merged`");
    }
    let pairs = (*format != Format::Merged).then(|| plain::pairs(&deck.scales, dtype)).transpose()?.unwrap_or_default();
    // The parents are made last, so that a failure leaves none behind.
    let nearest = out.ancestors().find(|path| path.parent().is_some_and(Path::exists)).unwrap_or(out);
    let staged = Staged::new(nearest)?;
    let made = staged.path().join(out.strip_prefix(nearest).unwrap_or(out)).components().collect::<PathBuf>();
    let folder = if *format == Format::GgufAdapter { made.parent().unwrap_or(&made) } else { &made };
    std::fs::create_dir_all(folder).writing(out)?;

    let base = shell_word(&display_path(model.name().unwrap_or_default().as_ref()));
    let path = shell_word(&display_path(out));
    let serve = match format {
        Format::Peft => {
            let rank = plain::write_peft(model, pairs, dtype.unwrap_or(DType::F32), &made)?;
            // These are the ranks that vLLM offers.
            let room = [32, 64, 128, 256, 320, 512].into_iter().find(|&room| room >= rank).unwrap_or(rank);
            let flag = if rank > 16 { format!(" --max-lora-rank {room}") } else { String::new() };
            let named = shell_word(&format!("mix={}", display_path(out)));
            vec![if model.is_standard() {
                format!("vllm serve {base} --enable-lora --lora-modules {named}{flag}")
            } else {
                format!("loradeck generate --model {base} --adapter {named} --prompt TEXT")
            }]
        }
        Format::GgufAdapter => {
            gguf::write(&made, &model.host, &pairs, dtype.unwrap_or(DType::F32))?;
            vec![format!("llama-server --model BASE.gguf --lora {path}")]
        }
        Format::Merged => {
            write_model(model, &deck.scales, encoder, dtype, &made, progress)?;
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
    progress(Transfer { what: "checking the export".into(), done: 0, total: 0, in_bytes: false })?;
    let max_logit_difference = difference(deck, encoder, *format, &made)?;
    if *format != Format::GgufAdapter {
        let files = entries(&made)?.iter().map(|file| file_name(file)).collect();
        let adapters = deck.mix.adapters.iter().map(|(name, channel)| (name.clone(), channel.origin())).collect();
        write_json(&made.join(MANIFEST), &Manifest { format: *format, adapters, scales: deck.mix.settings(), files })?;
    }
    staged.publish()?;
    Ok(Exported { path: out.clone(), format: *format, max_logit_difference, serve, warning })
}

/// The type to write, if not the format's default, and what the user should know of it.
fn precision(deck: &Deck, request: &Request, progress: Progress) -> Result<(Option<DType>, Option<String>)> {
    let asked = request.dtype.map(DType::from);
    let is_merged = request.format == Format::Merged;
    let kept = is_merged.then(|| merged::share_kept(&deck.model, &deck.scales, asked, progress)).transpose()?;
    let Some(lost) = kept.filter(|&kept| kept < LEAST_KEPT).map(|kept| (100.0 * (1.0 - kept)).round()) else {
        return Ok((asked, None));
    };
    let warning = match asked {
        Some(dtype) => {
            format!("Rounding to {} has lost {lost}% of the mix. `--dtype f32` keeps all of it.", dtype.as_str())
        }
        None => format!(
            "It is in f32, since the base's own 16 bits would lose {lost}% of so slight a mix. So would a server that rounds it."
        ),
    };
    Ok((asked.or(Some(DType::F32)), Some(warning)))
}

fn ensure_replaceable(deck: &Deck, Request { format, out, force, .. }: &Request) -> Result<()> {
    if *format == Format::GgufAdapter && out.extension().is_none_or(|ending| ending != "gguf") {
        bail!("a GGUF adapter is one file, whose name ends in .gguf, and {} does not", display_path(out));
    }
    let Ok(real) = out.canonicalize() else { return Ok(()) };
    let inputs = deck.mix.adapters.values().map(|channel| channel.path.as_str()).chain(deck.model.name());
    if let Some(input) =
        inputs.filter_map(|input| Path::new(input).canonicalize().ok()).find(|input| input.starts_with(&real))
    {
        bail!("{} is an input of this export, and is never replaced", display_path(&input));
    }
    let is_folder = *format != Format::GgufAdapter;
    let is_empty = is_folder && entries(out).is_ok_and(|entries| entries.is_empty());
    if is_folder && out.join(MANIFEST).exists() {
        let Manifest { files, .. } = read_json(&out.join(MANIFEST))?;
        let is_added = |name: &String| name != MANIFEST && !files.contains(name);
        if let Some(added) = entries(out)?.iter().map(|entry| file_name(entry)).find(is_added) {
            bail!("{} is no part of the earlier export, so its folder is not replaced", display_path(&out.join(added)));
        }
    }
    match (if is_folder { out.join(MANIFEST).exists() } else { gguf::is_ours(out) }, force) {
        _ if is_empty => Ok(()),
        (true, true) => Ok(()),
        (true, false) => bail!("{} exists; `--force` replaces it", display_path(out)),
        (false, _) => bail!("{} exists and is not an earlier export, so it is never replaced", display_path(out)),
    }
}

fn difference(deck: &Deck, encoder: &Encoder, format: Format, made: &Path) -> Result<f32> {
    let path = made.to_string_lossy();
    let quiet = &mut |_| Ok(());
    let again = if format == Format::Merged {
        let model = Model::named(&path)?;
        model.bind_on_demand(0, quiet)?;
        Deck::new(model)
    } else {
        let mut again = Deck::new(deck.model.clone());
        again.apply(&Mix { model: None, adapters: [("mix".to_owned(), Channel::new(path))].into() }, quiet)?;
        again
    };
    let encoded = encoder.encode(&Content::Text(TEXT.into()))?;
    let ids: Vec<_> = encoded.sequences().flat_map(|sequence| sequence.ids()).take(24).collect();
    let logits = |deck: &Deck| -> Result<Tensor> {
        Ok(Decoder::new(deck.runner())
            .logits(&ids, 0, &mut || Ok(()))?
            .to_device(&Device::Cpu)?
            .to_dtype(DType::F32)?)
    };
    let gaps = (logits(deck)? - logits(&again)?)?.abs()?;
    if !all_finite(&gaps)? {
        return Err(Error::failure(
            "the export gives logits that are not finite, so it was not kept: try smaller scales or `--dtype f32`",
        ));
    }
    Ok(gaps.max_all()?.to_scalar()?)
}
