//! The keys of a model's recurrent layers: short convolutions, gated delta nets and Mamba2.

use super::KeyWriter;
use crate::{error::Result, ops::ScanHeads};

impl KeyWriter<'_> {
    pub(super) fn set_recurrent_layers(&mut self) -> Result<()> {
        if self.is(&["lfm2"]) {
            self.set("shortconv.l_cache", self.keys.short_conv_size);
        }
        // A model with no scan needs no more keys, unless its architecture always has one.
        let Some(heads) = self.model.base_modules.scan_heads else {
            return self.require(!self.is(&["qwen35", "qwen35moe"]), "no gated delta net");
        };

        // `heads.key` and `heads.value` are numbers of heads. llama.cpp keeps them under the names of Mamba's settings.
        let inner_size = heads.value * heads.value_size;
        if heads.is_delta_rule {
            self.set_delta_net(heads)?;
        } else {
            self.set_mamba(inner_size)?;
        }
        self.set("ssm.state_size", heads.key_size);
        self.set("ssm.group_count", heads.key);
        self.set("ssm.time_step_rank", heads.value);
        self.set("ssm.inner_size", inner_size);
        Ok(())
    }

    fn set_delta_net(&mut self, heads: ScanHeads) -> Result<()> {
        let has_attention: Vec<_> = self.attention.iter().map(Option::is_some).collect();
        let period = self.require_period(&has_attention, "attention layers in no regular pattern")?;
        self.require(heads.key_size == heads.value_size, "linear attention whose keys and values differ in size")?;

        self.set("full_attention_interval", period);
        self.set("ssm.conv_kernel", self.keys.linear_conv_kernel_dim);
        Ok(())
    }

    fn set_mamba(&mut self, inner_size: usize) -> Result<()> {
        if let Some((least, most)) = &self.keys.time_step_limit {
            // An infinite limit is written as an object, so any number is a finite one.
            let is_limited = *least > 0.0 || most.is_number();
            self.require(!is_limited, "a `time_step_limit`")?;
        }
        self.require(inner_size == 2 * self.width, "a `mamba_expand` other than 2")?;

        self.set("ssm.conv_kernel", self.keys.mamba_d_conv);
        Ok(())
    }
}
