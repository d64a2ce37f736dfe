//! The rules that config values must obey beyond having the right type.

use std::fmt;

use super::{
    data::{OpName, Splits},
    keys::{DataConfig, InjectConfig, Sampling, TrainConfig},
};
use crate::error::{Result, input_error};

/// An error at `key`, unless `holds`.
pub(super) fn require(holds: bool, key: &str, rule: impl fmt::Display) -> Result<()> {
    if holds { Ok(()) } else { Err(input_error!("`{key}` {rule}").at_key(key)) }
}

impl TrainConfig {
    /// The most threads that may tokenise.
    const MOST_WORKERS: usize = 1024;

    pub(super) fn validate(&self) -> Result<()> {
        for (key, value) in [
            ("learning_rate", self.learning_rate),
            ("weight_decay", self.weight_decay),
            ("max_grad_norm", self.max_grad_norm),
        ] {
            require(value >= 0.0, key, format_args!("must be 0 or more, but is {value}"))?;
        }
        for (key, value) in
            [("adam_epsilon", self.adam_epsilon), ("num_epochs", self.num_epochs), ("lora.alpha", self.lora.alpha)]
        {
            require(value > 0.0, key, format_args!("must be above 0, but is {value}"))?;
        }
        for (key, value) in [
            ("adam_beta1", self.adam_beta1),
            ("adam_beta2", self.adam_beta2),
            ("lora.dropout", self.lora.dropout),
            ("val_share", self.val_share),
        ] {
            require((0.0..1.0).contains(&value), key, format_args!("must be at least 0 and below 1, but is {value}"))?;
        }
        require((0.0..=1.0).contains(&self.warmup_ratio), "warmup_ratio", "is a share of the steps, from 0 to 1")?;
        require(self.max_seq_length >= 2, "max_seq_length", "must be 2 or more: a row's first token is never trained")?;
        require(!(self.bf16 == Some(true) && self.fp16), "fp16", "and `bf16` cannot both be true")?;
        let workers = self.dataloader_num_workers.unwrap_or(0);
        require(
            workers <= Self::MOST_WORKERS,
            "dataloader_num_workers",
            format_args!("is at most {}", Self::MOST_WORKERS),
        )?;
        let shape = self.columns.as_ref().map(|c| (c.prompt.is_some(), c.completion.is_some(), c.text.is_some()));
        let named = matches!(shape, None | Some((true, true, false) | (false, false, true)));
        require(named, "columns", "needs `prompt` and `completion`, or `text` alone")?;
        let differ =
            self.columns.as_ref().is_none_or(|columns| columns.text.is_some() || columns.prompt != columns.completion);
        require(differ, "columns", "names one column for both the prompt and the completion")
    }
}

impl DataConfig {
    pub(super) fn validate(&self) -> Result<()> {
        let Splits { train, val, test } = self.splits;
        require(train > 0.0 && val >= 0.0 && test >= 0.0, "splits", "needs `train` above 0, and no share below 0")?;
        let sum = train + val + test;
        require((sum - 1.0).abs() < 1e-6, "splits", format_args!("must sum to 1, but sum to {}", sum as f32))
    }
}

impl InjectConfig {
    const MOST_OPS: usize = 100;

    pub(super) fn validate(&self) -> Result<()> {
        let Sampling { ops_per_example_min: least, ops_per_example_max: most } = self.sampling;
        require(
            least <= most,
            "sampling.ops_per_example_min",
            format_args!("is {least}, above the maximum of {most}"),
        )?;
        require(most <= Self::MOST_OPS, "sampling.ops_per_example_max", format_args!("is at most {}", Self::MOST_OPS))?;
        for (op, settings) in self.ops.iter().map(|(op, given)| (*op, given.settings())) {
            let key = format!("ops.{}", op.name());
            require(settings.weight() >= 0.0, &key, "needs a weight of 0 or more")?;
            if let Some(words) = &settings.words {
                let speaks = matches!(op, OpName::Filler | OpName::FalseStart | OpName::SelfCorrection);
                require(speaks, &format!("{key}.words"), "is only for filler, false_start and self_correction")?;
                require(!words.is_empty(), &format!("{key}.words"), "needs at least one word")?;
            }
            let repeats = matches!(op, OpName::Repetition | OpName::FalseStart);
            require(
                repeats || settings.max_words.is_none(),
                &format!("{key}.max_words"),
                "is only for repetition and false_start",
            )?;
        }
        Ok(())
    }
}
