//! Describes a model in the metadata keys of its llama.cpp architecture.
//!
//! llama.cpp fixes in its code some things that config.json can set, such as the activation and the sliding window's layers. A
//! model that has them otherwise is refused, because it would load and then compute something else.

use serde::Deserialize;

use super::{
    architecture::Architecture,
    file::{Field, Metadata},
};
use crate::{
    adapter::{BaseModule, file::gguf_names::architecture},
    error::{Result, bail, input_error},
    model::{Base, Model},
    nn::{Activation, Attention, KvSharing, Rope, RopeScaling},
    ops::Heads,
};

/// The keys of config.json whose values cannot be read from the graph.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Keys {
    norm_topk_prob: bool,
    swiglu_alpha: f32,
    swiglu_limit: f32,
    embedding_multiplier: f32,
    residual_multiplier: f32,
    logits_scaling: f32,
    time_step_limit: Option<(f32, serde_json::Value)>,
    mamba_d_conv: usize,
    linear_conv_kernel_dim: usize,
    #[serde(rename = "conv_L_cache")]
    short_conv_size: usize,
    hidden_size_per_layer_input: Option<usize>,
    vocab_size_per_layer_input: Option<usize>,
}

/// Writes the keys of one model.
struct KeyWriter<'a> {
    model: &'a Model,
    architecture: Architecture,
    keys: Keys,
    /// Each layer's attention, or `None` for a recurrent layer.
    attention: Vec<Option<&'a Attention>>,
    width: usize,
    metadata: &'a mut Metadata,
    differences: &'a mut Vec<String>,
}

/// Adds the model's keys to `metadata`, and to `differences` a sentence for each small way in which llama.cpp differs.
pub fn describe(
    model: &Model,
    base: &Base,
    metadata: &mut Metadata,
    differences: &mut Vec<String>,
) -> Result<Architecture> {
    let name = architecture(&model.base_modules)?;
    let Some(config) = &base.config else { bail!("llama.cpp has no architecture for a model built from graph.yaml") };
    let (layers, vocabulary, width) = (config.num_hidden_layers, config.vocab_size, config.hidden_size);
    let modules: Vec<_> = model.graph().modules_of::<Attention>().collect();
    let in_layer = |layer| modules.iter().map(|module| &**module).find(|module| layer_of(module.path()) == Some(layer));
    metadata.set("general.architecture", name);
    let mut writer = KeyWriter {
        model,
        architecture: Architecture { name, layers, vocabulary, query_factor: 1.0, constants: Vec::new() },
        keys: config.keys()?,
        attention: (0..layers).map(in_layer).collect(),
        width,
        metadata,
        differences,
    };
    let activation = if writer.is(&["gemma3", "gemma4", "gpt2"]) { Activation::GeluTanh } else { Activation::Silu };
    writer.require(config.activation()? == activation, "another activation")?;
    writer.set("block_count", layers);
    writer.set("vocab_size", vocabulary);
    writer.set("embedding_length", width);
    writer.set("context_length", model.context().unwrap_or(4096));
    let epsilon = if name == "gpt2" { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" };
    writer.set(epsilon, config.rms_norm_eps);
    if writer.is(&["gemma3", "gemma4"]) {
        // 0 means no cap. Without the key, Gemma 4 would get one of 30.
        writer.set("final_logit_softcapping", config.final_logit_softcapping.unwrap_or(0.0));
    }
    writer.heads()?;
    writer.windows()?;
    writer.ropes(config.keys()?)?;
    writer.feed_forward(config.num_experts_per_tok)?;
    writer.recurrent_layers()?;
    writer.family_specific()?;
    Ok(writer.architecture)
}

fn layer_of(path: &str) -> Option<usize> {
    path.split('.').find_map(|part| part.parse().ok())
}

/// The n for which every n-th layer is the exception, if the layers follow that pattern.
fn period(is_exception: &[bool]) -> Option<usize> {
    let period = is_exception.iter().position(|&is| is).unwrap_or(is_exception.len()) + 1;
    (1..).zip(is_exception).all(|(number, &is)| is == (number % period == 0)).then_some(period)
}

/// The part of config.json that says how Qwen's M-RoPE divides a head among time, height and width.
#[derive(Deserialize)]
struct SectionKeys {
    rope_parameters: Option<Sections>,
    rope_scaling: Option<Sections>,
}

#[derive(Deserialize)]
struct Sections {
    mrope_section: Option<[i32; 3]>,
}

impl<'a> KeyWriter<'a> {
    fn is(&self, names: &[&str]) -> bool {
        self.architecture.is(names)
    }

    fn set(&mut self, key: &str, value: impl Field) {
        self.metadata.set(&format!("{}.{key}", self.architecture.name), value);
    }

    /// Sets a key to one number if all layers agree, and otherwise to a list.
    fn set_by_layer(&mut self, key: &str, values: Vec<usize>) {
        match values.iter().all(|value| *value == values[0]) && !self.is(&["lfm2", "granitehybrid"]) {
            true => self.set(key, values[0]),
            false => self.set(key, values.into_iter().map(|value| value as i32).collect::<Vec<_>>()),
        }
    }

    /// Refuses the model unless `holds`. `what` names the feature that llama.cpp lacks.
    fn require(&self, holds: bool, what: &str) -> Result<()> {
        if !holds {
            bail!("llama.cpp's `{}` cannot run a model with {what}: use `--format merged`", self.architecture.name);
        }
        Ok(())
    }

    /// The first attention that has a sliding window, or the first that has none.
    fn first(&self, slides: bool) -> Option<&'a Attention> {
        self.attention.iter().flatten().copied().find(|layer| layer.heads().window.is_some() == slides)
    }

    /// The attention layer that gives the values of the keys without `_swa`.
    fn main(&self) -> Result<&'a Attention> {
        let found = self.first(false).or(self.first(true));
        found.ok_or_else(|| input_error!("llama.cpp cannot run a model that has no attention layer"))
    }

    fn heads(&mut self) -> Result<()> {
        let Heads { query, key_value, size, scale, .. } = self.main()?.heads();
        self.set("attention.head_count", query);
        let by_layer = self.attention.iter().map(|layer| layer.map_or(0, |layer| layer.heads().key_value));
        match self.is(&["lfm2", "granitehybrid", "gemma4"]) {
            true => self.set_by_layer("attention.head_count_kv", by_layer.collect()),
            false => self.set("attention.head_count_kv", key_value),
        }
        self.set("attention.key_length", size);
        self.set("attention.value_length", size);
        let fills_width = query * size == self.width;
        self.require(fills_width || !self.is(&["qwen2", "phi3", "olmo2", "lfm2"]), "this `head_dim`")?;
        if self.architecture.is_granite() {
            self.set("attention.scale", scale);
        } else if self.is(&["gemma3"]) {
            // llama.cpp assumes that a model of 62 layers is the 27B one, which has another attention scale.
            let assumed = if self.architecture.layers == 62 { self.width / query } else { size };
            self.architecture.query_factor = f64::from(scale / (assumed as f32).sqrt().recip());
        }
        Ok(())
    }

    fn windows(&mut self) -> Result<()> {
        let window = self.first(true).and_then(|layer| layer.heads().window);
        let is_global = |layer: &Option<&Attention>| layer.is_none_or(|layer| layer.heads().window.is_none());
        let is_global: Vec<_> = self.attention.iter().map(is_global).collect();
        if !self.is(&["gemma3", "gemma4", "olmo2", "gpt-oss"]) {
            self.differences.extend(window.map(|window| {
                format!("llama.cpp has no sliding window for this family, so it differs beyond {window} tokens.")
            }));
            if self.is(&["phi3"]) {
                self.set("attention.sliding_window", window.unwrap_or(0));
            }
        } else if self.is(&["gemma4"]) {
            self.set("attention.sliding_window", window.unwrap_or(1));
            self.set("attention.sliding_window_pattern", is_global.iter().map(|is| !is).collect::<Vec<_>>());
        } else if window.is_some() || self.is(&["gpt-oss"]) {
            let period = period(&is_global);
            self.require(period.is_some(), "sliding layers in no regular pattern")?;
            self.set("attention.sliding_window", window.unwrap_or(1));
            self.set("attention.sliding_window_pattern", period.unwrap_or(1));
        }
        Ok(())
    }

    fn ropes(&mut self, sections: SectionKeys) -> Result<()> {
        let has_rope: Vec<_> = self.attention.iter().flatten().map(|layer| layer.rope().is_some()).collect();
        if self.is(&["smollm3"]) {
            let follows = (1..).zip(&has_rope).all(|(number, &has)| has == (number % 4 != 0));
            self.require(follows, "other layers than every fourth in `no_rope_layers`")?;
        } else if self.architecture.is_granite() {
            // For Granite, llama.cpp reads this key as whether the model has RoPE.
            self.set("rope.scaling.finetuned", has_rope.contains(&true));
        }
        let Some(rope) = self.main()?.rope() else { return Ok(()) };
        self.set("rope.freq_base", rope.theta);
        self.set("rope.dimension_count", rope.rotary_dim());
        self.require(
            rope.rotary_dim() == self.main()?.heads().size || self.is(&["phi3", "qwen35", "qwen35moe"]),
            "partial rotary positions",
        )?;
        if self.is(&["qwen3vl", "qwen35", "qwen35moe"]) {
            let given = sections.rope_parameters.or(sections.rope_scaling).and_then(|rope| rope.mrope_section);
            let pairs = rope.rotary_dim() as i32 / 2;
            // llama.cpp does not rotate a pair whose section is already full.
            let fits = |[time, height, width]: &[i32; 3]| {
                time + height + width == pairs
                    && (0..pairs).all(|pair| pair / 3 < *[time, height, width][pair as usize % 3])
            };
            let even = [(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3];
            self.set("rope.dimension_sections", [&given.filter(fits).unwrap_or(even)[..], &[0]].concat());
        }
        if let Some(local) =
            self.first(true).and_then(Attention::rope).filter(|_| self.is(&["gemma3", "gemma4", "olmo2"]))
        {
            self.require(matches!(local.scaling, RopeScaling::None), "RoPE scaling in its sliding layers")?;
            self.require(
                local.theta == rope.theta || !self.is(&["olmo2"]),
                "another `rope_theta` in its sliding layers",
            )?;
            self.set("rope.freq_base_swa", local.theta);
        }
        self.rope_scaling(rope)
    }

    fn rope_scaling(&mut self, rope: &Rope) -> Result<()> {
        let mut amplitude = rope.amplitude();
        let takes_divisors = self.is(&["llama", "mistral3", "gemma4"]) || self.architecture.is_granite();
        match &rope.scaling {
            _ if self.is(&["gemma4"]) => {
                self.require(amplitude == 1.0, "this RoPE scaling")?;
                self.architecture.constants.push(("rope_freqs", rope.divisors()));
            }
            RopeScaling::None => {}
            RopeScaling::Linear(factor) => {
                self.set("rope.scaling.type", "linear");
                self.set("rope.scaling.factor", *factor);
            }
            RopeScaling::ByFrequency => {
                self.require(takes_divisors, "this RoPE scaling")?;
                self.architecture.constants.push(("rope_freqs", rope.divisors()));
            }
            RopeScaling::Yarn(yarn) => {
                self.require(
                    yarn.cycles == (1.0, 32.0) || self.is(&["mistral3"]),
                    "its own `beta_fast` or `beta_slow`",
                )?;
                if !yarn.truncates {
                    self.differences.push(
                        "llama.cpp rounds the ends of YaRN's ramp, which changes the rotary frequencies a little."
                            .into(),
                    );
                }
                self.set("rope.scaling.type", "yarn");
                self.set("rope.scaling.factor", yarn.factor);
                self.set("rope.scaling.original_context_length", yarn.original as usize);
                self.set("rope.scaling.yarn_beta_slow", yarn.cycles.0);
                self.set("rope.scaling.yarn_beta_fast", yarn.cycles.1);
                // llama.cpp multiplies by YaRN's usual amplitude itself.
                amplitude /= 1.0 + 0.1 * yarn.factor.ln();
            }
            RopeScaling::Long { short, long, original } => {
                self.require(self.is(&["phi3", "llama"]), "LongRoPE")?;
                self.set("rope.scaling.original_context_length", *original);
                if self.is(&["llama"]) {
                    self.set("rope.scaling.type", "longrope");
                }
                self.architecture
                    .constants
                    .extend([("rope_factors_long", long.clone()), ("rope_factors_short", short.clone())]);
                self.differences.push(format!(
                    "llama.cpp picks LongRoPE's factors by its context size, not by the text's length. \
                     For texts of up to {original} tokens, give it `--ctx-size {original}`."
                ));
            }
        }
        if amplitude != 1.0 {
            self.set("rope.scaling.attn_factor", amplitude);
        }
        if let Some((beta, period)) = self.main()?.options().query_growth {
            let is_original = matches!(&rope.scaling, RopeScaling::Yarn(yarn) if yarn.original as usize == period);
            self.require(is_original, "`llama_4_scaling_beta` and no YaRN")?;
            self.set("attention.temperature_scale", beta);
        }
        Ok(())
    }

    fn feed_forward(&mut self, per_token: Option<usize>) -> Result<()> {
        let modules = &self.model.base_modules;
        let is_last = |module: &&BaseModule| {
            ["down_proj", "mlp.c_proj", "w2", "output_linear"].iter().any(|name| module.matches_name(name))
        };
        let dense: Vec<_> = modules.linears().filter(is_last).map(|module| module.widths().0).collect();
        let routed: Vec<_> = modules.experts().filter(is_last).collect();
        let Some(experts) = routed.first() else {
            self.require(!self.is(&["qwen3moe"]), "no experts")?;
            self.set_by_layer("feed_forward_length", dense);
            return Ok(());
        };
        self.require(routed.len() == self.architecture.layers, "some layers that have no experts")?;
        self.require(self.keys.norm_topk_prob || !self.is(&["qwen3moe"]), "`norm_topk_prob: false`")?;
        let inner = experts.widths().0;
        self.set("expert_count", experts.experts().unwrap_or(0));
        self.set("expert_used_count", per_token.unwrap_or(1));
        self.set("expert_feed_forward_length", inner);
        if self.is(&["gemma4"]) {
            self.set_by_layer("feed_forward_length", dense);
        } else {
            self.set("feed_forward_length", inner);
            dense.first().into_iter().for_each(|&shared| self.set("expert_shared_feed_forward_length", shared));
        }
        Ok(())
    }

    fn recurrent_layers(&mut self) -> Result<()> {
        if self.is(&["lfm2"]) {
            self.set("shortconv.l_cache", self.keys.short_conv_size);
        }
        let Some(heads) = self.model.base_modules.scan_heads else {
            return self.require(!self.is(&["qwen35", "qwen35moe"]), "no gated delta net");
        };
        let inner = heads.value * heads.value_size;
        if heads.is_delta_rule {
            let period = period(&self.attention.iter().map(Option::is_some).collect::<Vec<_>>());
            self.require(period.is_some(), "attention layers in no regular pattern")?;
            self.require(heads.key_size == heads.value_size, "linear attention whose keys and values differ in size")?;
            self.set("full_attention_interval", period.unwrap_or(1));
        } else {
            let is_limited = |(least, most): &(f32, serde_json::Value)| *least > 0.0 || most.is_number();
            self.require(!self.keys.time_step_limit.as_ref().is_some_and(is_limited), "a `time_step_limit`")?;
            self.require(inner == 2 * self.width, "a `mamba_expand` other than 2")?;
        }
        let conv_size = if heads.is_delta_rule { self.keys.linear_conv_kernel_dim } else { self.keys.mamba_d_conv };
        self.set("ssm.conv_kernel", conv_size);
        self.set("ssm.state_size", heads.key_size);
        self.set("ssm.group_count", heads.key);
        self.set("ssm.time_step_rank", heads.value);
        self.set("ssm.inner_size", inner);
        Ok(())
    }

    /// Writes the keys that only Granite, gpt-oss or Gemma 4 has.
    fn family_specific(&mut self) -> Result<()> {
        if self.architecture.is_granite() {
            self.set("embedding_scale", self.keys.embedding_multiplier);
            self.set("residual_scale", self.keys.residual_multiplier);
            self.set("logit_scale", self.keys.logits_scaling);
        } else if self.is(&["gpt-oss"]) {
            let is_usual = (self.keys.swiglu_alpha, self.keys.swiglu_limit) == (1.702, 7.0);
            self.require(is_usual, "its own `swiglu_alpha` or `swiglu_limit`")?;
        } else if self.is(&["gemma4"]) {
            self.gemma4()?;
        }
        Ok(())
    }

    fn gemma4(&mut self) -> Result<()> {
        let layers: Vec<_> = self.attention.iter().flatten().copied().collect();
        let slides = |layer: &Attention| layer.heads().window.is_some();
        let local = self.first(true).unwrap_or(self.main()?).heads().size;
        let sizes = [self.main()?.heads().size, local];
        let has_usual_size = |layer: &&Attention| layer.heads().size == sizes[usize::from(slides(layer))];
        self.require(layers.iter().all(has_usual_size), "several head sizes in one type of layer")?;
        for key in ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"] {
            self.set(key, local);
        }
        // llama.cpp shares the last unshared layer's KV with global layers, and that of the one before with sliding ones.
        let own = layers.iter().filter(|layer| !layer.takes_keys()).count();
        let has_usual_source = |layer: &&Attention| match &layer.options().sharing {
            KvSharing::Takes(source) => layer_of(source) == own.checked_sub(1 + usize::from(slides(layer))),
            _ => true,
        };
        self.require(layers.iter().all(has_usual_source), "this `num_kv_shared_layers`")?;
        self.set("attention.shared_kv_layers", layers.len() - own);
        let per_layer = self.keys.hidden_size_per_layer_input.unwrap_or(0);
        let has_same_tokens = self.keys.vocab_size_per_layer_input == Some(self.architecture.vocabulary);
        self.require(per_layer == 0 || has_same_tokens, "its own `vocab_size_per_layer_input`")?;
        self.set("embedding_length_per_layer_input", per_layer);
        Ok(())
    }
}
