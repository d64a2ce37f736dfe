//! The rules that the values in train.yaml, data.yaml and inject.yaml must obey beyond having the right type. Those
//! that depend on the objective are in `objective_rules.rs`.

use super::{
    columns::Replies,
    data::{OpName, OpSettings, Splits},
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
        self.validate_ranges(rules);
        self.validate_resources(rules);
        self.validate_columns(rules);

        if let Some(ratio) = self.loraplus_lr_ratio {
            rules.require(ratio > 0.0, "loraplus_lr_ratio", "must be above 0");
        }
        if self.objective != ObjectiveName::Sft {
            rules.require(!self.train_on_inputs, "train_on_inputs", "is only for `objective: sft`");
            let is_split = self.long_rows == Some(LongRows::Split);
            rules.require(!is_split, "long_rows", "can be `split` only for `objective: sft`");
        }

        self.validate_tokens(rules);
        self.validate_objective(rules);
        self.validate_eval_sets(rules);
    }

    fn validate_ranges(&self, rules: &mut Rules) {
        let not_negative = [
            ("learning_rate", self.learning_rate),
            ("min_learning_rate", self.min_learning_rate),
            ("weight_decay", self.weight_decay),
            ("max_grad_norm", self.max_grad_norm),
            ("early_stopping_threshold", self.early_stopping_threshold),
        ];
        for (key, value) in not_negative {
            rules.require(value >= 0.0, key, format_args!("must be 0 or more, but is {value}"));
        }

        let positive =
            [("adam_epsilon", self.adam_epsilon), ("num_epochs", self.num_epochs), ("lora.alpha", self.lora.alpha)];
        for (key, value) in positive {
            rules.require(value > 0.0, key, format_args!("must be above 0, but is {value}"));
        }

        let has_positive_alphas = self.lora.alpha_pattern.values().all(|alpha| *alpha > 0.0);
        rules.require(has_positive_alphas, "lora.alpha_pattern", "must have values above 0");

        let fractions = [
            ("adam_beta1", self.adam_beta1),
            ("adam_beta2", self.adam_beta2),
            ("lora.dropout", self.lora.dropout),
            ("val_share", self.val_share),
        ];
        for (key, value) in fractions {
            let is_fraction = (0.0..1.0).contains(&value);
            rules.require(is_fraction, key, format_args!("must be at least 0 and below 1, but is {value}"));
        }

        rules.require((0.0..=1.0).contains(&self.warmup_ratio), "warmup_ratio", "is a share of the steps, from 0 to 1");
        rules.require(
            self.max_seq_length.is_none_or(|length| length >= 2),
            "max_seq_length",
            "must be 2 or more: a row's first token is never trained",
        );
    }

    /// Checks the precision and the number of threads.
    fn validate_resources(&self, rules: &mut Rules) {
        if self.bf16 == Some(true) && self.fp16 {
            rules.refuse("fp16", "and `bf16` cannot both be true");
        }
        if self.dataloader_num_workers.unwrap_or(0) > Self::MAX_WORKERS {
            rules.refuse("dataloader_num_workers", format_args!("is at most {}", Self::MAX_WORKERS));
        }
    }

    /// Checks `columns`, and the sources in `data_dir` with their columns.
    fn validate_columns(&self, rules: &mut Rules) {
        let replies = if self.objective.writes_replies() { Replies::Optional } else { Replies::Required };
        if let Some(columns) = &self.columns {
            columns.validate("columns", replies, rules);
        }
        if let Some(data_dir) = &self.data_dir {
            data_dir.validate(&self.eval_sets, replies, rules);
        }
    }

    fn validate_tokens(&self, rules: &mut Rules) {
        let is_blank = |token: &String| token.trim().is_empty();

        if self.added_tokens.iter().any(is_blank) {
            rules.refuse("added_tokens", "has a blank token");
        }
        if self.special_tokens.iter().any(is_blank) {
            rules.refuse("special_tokens", "has a blank token");
        }
        if self.eos_token.as_ref().is_some_and(is_blank) {
            rules.refuse("eos_token", "is blank");
        }
    }

    /// Checks each evaluation set, and that a set whose loss picks the best checkpoint exists.
    fn validate_eval_sets(&self, rules: &mut Rules) {
        for (name, set) in &self.eval_sets {
            set.validate("eval_sets", name, rules);
        }

        let Metric::SetLoss(set) = &self.metric_for_best_model else { return };
        if self.eval_sets.contains_key(set) {
            return;
        }
        // The set may be in a part of `eval_sets` that has an error of its own.
        if !rules.parsed_cleanly("eval_sets") {
            return;
        }

        // Each of several sources in `data_dir` has its own validation loss, as an evaluation set does.
        let names_a_source = self.data_dir.as_ref().is_some_and(|data_dir| data_dir.source_set_names().contains(set));
        rules.require(
            names_a_source,
            "metric_for_best_model",
            format_args!("is the loss on {}, and `eval_sets` has {}", quote(set), list(self.eval_sets.keys())),
        );
    }
}

impl DataConfig {
    pub(in crate::config) fn validate(&self, rules: &mut Rules) {
        let Splits { train, val, test } = self.splits;
        let are_shares = train > 0.0 && val >= 0.0 && test >= 0.0;
        rules.require(are_shares, "splits", "needs `train` above 0, and no share below 0");

        let sum = train + val + test;
        // The sum is shown as an f32, which hides the rounding in 0.1 + 0.2.
        rules.require((sum - 1.0).abs() < 1e-6, "splits", format_args!("must sum to 1, but sum to {}", sum as f32));
    }
}

impl InjectConfig {
    /// The most ops that may be drawn for one row. An op is a kind of noise that is put into a text, such as a filler.
    const MAX_OPS: usize = 100;

    pub(in crate::config) fn validate(&self, rules: &mut Rules) {
        let Sampling { ops_per_example_min: least, ops_per_example_max: most } = self.sampling;
        if least > most && rules.parsed_cleanly("sampling.ops_per_example_max") {
            rules.refuse("sampling.ops_per_example_min", format_args!("is {least}, above the maximum of {most}"));
        }
        if most > Self::MAX_OPS {
            rules.refuse("sampling.ops_per_example_max", format_args!("is at most {}", Self::MAX_OPS));
        }

        for (&name, op) in &self.ops {
            validate_op(name, &op.settings(), rules);
        }
    }
}

fn validate_op(op: OpName, settings: &OpSettings, rules: &mut Rules) {
    let key = format!("ops.{}", op.name());
    rules.require(settings.weight() >= 0.0, &key, "needs a weight of 0 or more");

    if let Some(words) = &settings.words {
        let words_key = format!("{key}.words");
        let takes_words = matches!(op, OpName::Filler | OpName::FalseStart | OpName::SelfCorrection);
        rules.require(takes_words, &words_key, "is only for filler, false_start and self_correction");
        rules.require(!words.is_empty(), &words_key, "needs at least one word");
    }

    if settings.max_words.is_some() {
        let takes_max_words = matches!(op, OpName::Repetition | OpName::FalseStart);
        rules.require(takes_max_words, &format!("{key}.max_words"), "is only for repetition and false_start");
    }
}
