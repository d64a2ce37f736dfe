//! The rules that the values in train.yaml, data.yaml and inject.yaml must obey beyond having the right type. Those
//! that depend on the objective are in `objective_rules.rs`.

use super::{
    data::{OpName, Splits},
    keys::{DataConfig, InjectConfig, Sampling, TrainConfig},
    metric::Metric,
    objective::ObjectiveName,
    rules::Rules,
    train::LongRows,
};
use crate::text::{list, quote};

impl TrainConfig {
    /// The most threads that may tokenise.
    const MAX_WORKERS: usize = 1024;

    pub(in crate::config) fn validate(&self, rules: &mut Rules) {
        for (key, value) in [
            ("learning_rate", self.learning_rate),
            ("min_learning_rate", self.min_learning_rate),
            ("weight_decay", self.weight_decay),
            ("max_grad_norm", self.max_grad_norm),
            ("early_stopping_threshold", self.early_stopping_threshold),
        ] {
            rules.require(value >= 0.0, key, format_args!("must be 0 or more, but is {value}"));
        }
        for (key, value) in
            [("adam_epsilon", self.adam_epsilon), ("num_epochs", self.num_epochs), ("lora.alpha", self.lora.alpha)]
        {
            rules.require(value > 0.0, key, format_args!("must be above 0, but is {value}"));
        }
        for (key, value) in [
            ("adam_beta1", self.adam_beta1),
            ("adam_beta2", self.adam_beta2),
            ("lora.dropout", self.lora.dropout),
            ("val_share", self.val_share),
        ] {
            rules.require(
                (0.0..1.0).contains(&value),
                key,
                format_args!("must be at least 0 and below 1, but is {value}"),
            );
        }
        rules.require((0.0..=1.0).contains(&self.warmup_ratio), "warmup_ratio", "is a share of the steps, from 0 to 1");
        rules.require(
            self.max_seq_length >= 2,
            "max_seq_length",
            "must be 2 or more: a row's first token is never trained",
        );
        rules.require(!(self.bf16 == Some(true) && self.fp16), "fp16", "and `bf16` cannot both be true");
        let workers = self.dataloader_num_workers.unwrap_or(0);
        rules.require(
            workers <= Self::MAX_WORKERS,
            "dataloader_num_workers",
            format_args!("is at most {}", Self::MAX_WORKERS),
        );
        let needs_replies = self.objective != ObjectiveName::Grpo;
        self.columns.iter().for_each(|columns| columns.validate("columns", needs_replies, rules));
        self.data_dir.iter().for_each(|data| data.validate(&self.eval_sets, needs_replies, rules));
        rules.require(self.loraplus_lr_ratio.is_none_or(|ratio| ratio > 0.0), "loraplus_lr_ratio", "must be above 0");
        let is_supervised = self.objective == ObjectiveName::Sft;
        rules.require(is_supervised || !self.train_on_inputs, "train_on_inputs", "is only for `objective: sft`");
        rules.require(
            is_supervised || self.long_rows != LongRows::Split,
            "long_rows",
            "can be `split` only for `objective: sft`",
        );
        for (key, tokens) in [("added_tokens", &self.added_tokens), ("special_tokens", &self.special_tokens)] {
            rules.require(tokens.iter().all(|token| !token.trim().is_empty()), key, "has a blank token");
        }
        rules.require(self.eos_token.iter().all(|token| !token.trim().is_empty()), "eos_token", "is blank");
        self.validate_objective(rules);
        self.eval_sets.iter().for_each(|(name, set)| set.validate("eval_sets", name, rules));
        if let Metric::SetLoss(set) = &self.metric_for_best_model {
            rules.require(
                self.eval_sets.contains_key(set)
                    || self.data_dir.iter().any(|data| data.set_names().contains(set))
                    || !rules.was_read("eval_sets"),
                "metric_for_best_model",
                format_args!("is the loss on {}, and `eval_sets` has {}", quote(set), list(self.eval_sets.keys())),
            );
        }
    }
}

impl DataConfig {
    pub(in crate::config) fn validate(&self, rules: &mut Rules) {
        let Splits { train, val, test } = self.splits;
        rules.require(
            train > 0.0 && val >= 0.0 && test >= 0.0,
            "splits",
            "needs `train` above 0, and no share below 0",
        );
        let sum = train + val + test;
        rules.require((sum - 1.0).abs() < 1e-6, "splits", format_args!("must sum to 1, but sum to {}", sum as f32));
    }
}

impl InjectConfig {
    /// The most ops that may be drawn for one row.
    const MAX_OPS: usize = 100;

    pub(in crate::config) fn validate(&self, rules: &mut Rules) {
        let Sampling { ops_per_example_min: least, ops_per_example_max: most } = self.sampling;
        rules.require(
            least <= most || !rules.was_read("sampling.ops_per_example_max"),
            "sampling.ops_per_example_min",
            format_args!("is {least}, above the maximum of {most}"),
        );
        rules.require(
            most <= Self::MAX_OPS,
            "sampling.ops_per_example_max",
            format_args!("is at most {}", Self::MAX_OPS),
        );
        for (op, settings) in self.ops.iter().map(|(op, given)| (*op, given.settings())) {
            let key = format!("ops.{}", op.name());
            rules.require(settings.weight() >= 0.0, &key, "needs a weight of 0 or more");
            if let Some(words) = &settings.words {
                let takes_words = matches!(op, OpName::Filler | OpName::FalseStart | OpName::SelfCorrection);
                rules.require(
                    takes_words,
                    &format!("{key}.words"),
                    "is only for filler, false_start and self_correction",
                );
                rules.require(!words.is_empty(), &format!("{key}.words"), "needs at least one word");
            }
            let takes_max_words = matches!(op, OpName::Repetition | OpName::FalseStart);
            rules.require(
                takes_max_words || settings.max_words.is_none(),
                &format!("{key}.max_words"),
                "is only for repetition and false_start",
            );
        }
    }
}
