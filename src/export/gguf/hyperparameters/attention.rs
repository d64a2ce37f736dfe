//! The keys of a model's attention layers: their heads, their sliding windows, and the KV that they share.

use super::{KeyWriter, layer_of};
use crate::{
    error::{Result, input_error},
    nn::{Attention, KvSharing},
    ops::Heads,
};

fn slides(layer: &Attention) -> bool {
    layer.heads().window.is_some()
}

impl<'a> KeyWriter<'a> {
    pub(super) fn attention_layers(&self) -> impl Iterator<Item = &'a Attention> {
        self.attention.iter().flatten().copied()
    }

    /// The first attention layer that has a sliding window.
    pub(super) fn first_sliding(&self) -> Option<&'a Attention> {
        self.attention_layers().find(|layer| slides(layer))
    }

    /// The attention layer that gives the values of the keys without `_swa`, which stands for sliding-window attention.
    /// It is the first global layer, if there is one.
    pub(super) fn main_attention(&self) -> Result<&'a Attention> {
        let first_global = self.attention_layers().find(|layer| !slides(layer));
        let found = first_global.or(self.first_sliding());
        found.ok_or_else(|| input_error!("llama.cpp cannot run a model that has no attention layer"))
    }

    pub(super) fn set_heads(&mut self) -> Result<()> {
        let Heads { query: query_heads, key_value: key_value_heads, size: head_size, scale, .. } =
            self.main_attention()?.heads();
        self.set("attention.head_count", query_heads);
        if self.is(&["lfm2", "granitehybrid", "gemma4"]) {
            // Their layers differ in this number. A recurrent layer has 0.
            let by_layer: Vec<_> =
                self.attention.iter().map(|layer| layer.map_or(0, |layer| layer.heads().key_value)).collect();
            self.set_by_layer("attention.head_count_kv", &by_layer);
        } else {
            self.set("attention.head_count_kv", key_value_heads);
        }

        self.set("attention.key_length", head_size);
        self.set("attention.value_length", head_size);
        // For these, llama.cpp takes it for granted that the query heads together are as wide as the model.
        if self.is(&["qwen2", "phi3", "olmo2", "lfm2"]) {
            self.require(query_heads * head_size == self.width, "this `head_dim`")?;
        }

        if self.architecture.is_granite() {
            self.set("attention.scale", scale);
        } else if self.is(&["gemma3"]) {
            // llama.cpp assumes that a model of 62 layers is the 27B one, which has another attention scale.
            let assumed_size = if self.architecture.layers == 62 { self.width / query_heads } else { head_size };
            let assumed_scale = (assumed_size as f32).sqrt().recip();
            self.architecture.query_factor = f64::from(scale / assumed_scale);
        }
        Ok(())
    }

    pub(super) fn set_windows(&mut self) -> Result<()> {
        let window = self.first_sliding().and_then(|layer| layer.heads().window);
        let supports_windows = self.is(&["gemma3", "gemma4", "olmo2", "gpt-oss"]);
        if !supports_windows {
            self.leave_out_window(window);
            return Ok(());
        }

        // Gemma 4 and gpt-oss get the keys even if no layer slides, and then any size will do.
        let window_size = window.unwrap_or(1);
        let is_sliding: Vec<_> = self.attention.iter().map(|layer| layer.is_some_and(slides)).collect();
        if self.is(&["gemma4"]) {
            self.set("attention.sliding_window", window_size);
            self.set("attention.sliding_window_pattern", is_sliding);
        } else if window.is_some() || self.is(&["gpt-oss"]) {
            let is_global: Vec<_> = is_sliding.iter().map(|is_sliding| !is_sliding).collect();
            let period = self.require_period(&is_global, "sliding layers in no regular pattern")?;
            self.set("attention.sliding_window", window_size);
            self.set("attention.sliding_window_pattern", period);
        }
        Ok(())
    }

    /// For a family in which llama.cpp applies no sliding window, limits the context to any that the model has.
    fn leave_out_window(&mut self, window: Option<usize>) {
        if let Some(window) = window {
            self.limit_context(window, "llama.cpp has no sliding window for this family");
        }
        // Phi-3's files have the key all the same, with 0 for no window.
        if self.is(&["phi3"]) {
            self.set("attention.sliding_window", window.unwrap_or(0));
        }
    }

    /// Gives the head size of Gemma 4's sliding layers, which is not that of its global ones.
    pub(super) fn set_sliding_head_size(&mut self) -> Result<()> {
        let global_size = self.main_attention()?.heads().size;
        let sliding_size = self.first_sliding().map_or(global_size, |layer| layer.heads().size);
        for layer in self.attention_layers() {
            let usual_size = if slides(layer) { sliding_size } else { global_size };
            self.require(layer.heads().size == usual_size, "several head sizes in one type of layer")?;
        }

        self.set("attention.key_length_swa", sliding_size);
        self.set("attention.value_length_swa", sliding_size);
        self.set("rope.dimension_count_swa", sliding_size);
        Ok(())
    }

    /// Gives the number of Gemma 4's layers that take another layer's KV.
    pub(super) fn set_shared_layers(&mut self) -> Result<()> {
        let layer_count = self.attention_layers().count();
        let unshared_count = self.attention_layers().filter(|layer| !layer.takes_keys()).count();

        // llama.cpp shares the last unshared layer's KV with global layers, and that of the one before with sliding ones.
        for layer in self.attention_layers() {
            if let KvSharing::Takes(source) = &layer.options().sharing {
                let layers_back = if slides(layer) { 2 } else { 1 };
                let usual_source = unshared_count.checked_sub(layers_back);
                self.require(layer_of(source) == usual_source, "this `num_kv_shared_layers`")?;
            }
        }
        self.set("attention.shared_kv_layers", layer_count - unshared_count);
        Ok(())
    }
}
