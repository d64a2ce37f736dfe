//! The defaults that depend on the objective, and the rules for its keys. The defaults are TRL's.

use super::{
    keys::TrainConfig,
    metric::Metric,
    names::spelled,
    objective::{LossType, ObjectiveName, Reward, RewardKind},
    rules::Rules,
};

/// The most replies that one step may sample.
const MAX_REPLIES: usize = 1 << 16;

impl TrainConfig {
    pub fn beta(&self) -> f64 {
        self.beta.unwrap_or(if self.objective == ObjectiveName::Grpo { 0.0 } else { 0.1 })
    }

    pub fn loss_type(&self) -> LossType {
        self.loss_type.unwrap_or(if self.objective == ObjectiveName::Grpo { LossType::Dapo } else { LossType::Sigmoid })
    }

    pub fn disables_dropout(&self) -> bool {
        self.disable_dropout.unwrap_or(self.objective.takes_pairs())
    }

    /// Whether the loss compares the model with the one that the run began with.
    pub fn needs_reference(&self) -> bool {
        self.objective == ObjectiveName::Dpo || self.objective == ObjectiveName::Grpo && self.beta() > 0.0
    }

    /// The weight of the reward with this index.
    pub fn reward_weight(&self, index: usize) -> f64 {
        self.reward_weights.get(index).copied().unwrap_or(1.0)
    }

    /// Moves the weights from the items of `rewards` to `reward_weights`, so that an edit of one is an edit of that live
    /// key, and not of `rewards`, which needs a new run. GRPO has no validation loss, so its default metric is the reward.
    pub(in crate::config) fn normalize_objective(&mut self) {
        let own: Vec<_> = self.rewards.iter_mut().map(|reward| reward.0.weight.take().unwrap_or(1.0)).collect();
        if self.reward_weights.is_empty() {
            self.reward_weights = own;
        }
        if self.objective == ObjectiveName::Grpo && self.metric_for_best_model == Metric::Loss {
            self.metric_for_best_model = Metric::Reward;
        }
    }

    pub(super) fn validate_objective(&self, rules: &mut Rules) {
        let (objective, is_grpo) = (spelled(self.objective), self.objective == ObjectiveName::Grpo);
        if !rules.was_read("objective") {
            return;
        }
        let loss_types: &[_] = match self.objective {
            ObjectiveName::Dpo => &[LossType::Sigmoid, LossType::Ipo],
            ObjectiveName::Grpo => &[LossType::Grpo, LossType::DrGrpo, LossType::Dapo],
            _ => &[],
        };
        let choices = crate::text::list(loss_types.iter().map(spelled));
        rules.require(
            self.loss_type.is_none_or(|own| loss_types.contains(&own)),
            "loss_type",
            format_args!("does not suit `objective: {objective}`, which has {choices}"),
        );
        rules.require(
            self.beta.is_none() || self.objective != ObjectiveName::Sft,
            "beta",
            "needs an `objective` other than sft",
        );
        let may_be_zero = matches!(self.objective, ObjectiveName::Grpo | ObjectiveName::Orpo);
        let least = if may_be_zero { "must be 0 or more" } else { "must be above 0" };
        rules.require(self.beta() > 0.0 || may_be_zero && self.beta() == 0.0, "beta", least);
        let is_measured = match self.metric_for_best_model {
            Metric::Reward => is_grpo,
            Metric::RewardAccuracy | Metric::RewardMargin => self.objective.takes_pairs(),
            _ => true,
        };
        rules.require(
            is_measured,
            "metric_for_best_model",
            format_args!("is not measured with `objective: {objective}`"),
        );
        let names_sides = self.columns.as_ref().is_some_and(|columns| columns.chosen.is_some());
        rules.require(
            !names_sides || self.objective.takes_pairs(),
            "columns",
            "names pairs, which need `objective: dpo`, orpo or simpo",
        );
        if !is_grpo {
            return rules.require(self.rewards.is_empty(), "rewards", "needs `objective: grpo`");
        }
        let needed = "is required with `objective: grpo`, such as `rewards: [exact_match]`";
        rules.require(!self.rewards.is_empty(), "rewards", needed);
        let (replies, group) = (self.rows_in_a_step(), self.num_generations);
        rules.require(group >= 2, "num_generations", "must be 2 or more, since a reply is compared with the others");
        rules.require(
            replies.is_multiple_of(group),
            "num_generations",
            format_args!("must divide the {replies} replies of a step, which are `train_batch_size` times `gradient_accumulation_steps`"),
        );
        rules.require(
            replies <= MAX_REPLIES,
            "train_batch_size",
            format_args!("gives more than {MAX_REPLIES} replies in a step"),
        );
        rules.require(self.max_completion_length.get() <= 1 << 20, "max_completion_length", "is at most 1048576");
        rules.require(
            self.temperature > 0.0,
            "temperature",
            "must be above 0, or a group's replies would all be the same",
        );
        rules.require(self.top_p > 0.0 && self.top_p <= 1.0, "top_p", "must be above 0 and at most 1");
        rules.require((0.0..1.0).contains(&self.epsilon), "epsilon", "must be at least 0 and below 1");
        rules.require(self.epsilon_high.is_none_or(|high| high >= 0.0), "epsilon_high", "must be 0 or more");
        let has_each = [0, self.rewards.len()].contains(&self.reward_weights.len()) || !rules.was_read("rewards");
        rules.require(has_each, "reward_weights", "needs one weight for each of `rewards`");
        for (index, reward) in self.rewards.iter().enumerate() {
            let key = format!("rewards.{index}");
            let is_new = self.rewards[..index].iter().all(|earlier| earlier.name() != reward.name());
            rules.require(is_new, &key, "has the name of an earlier reward: give it a `name`");
            reward.validate(&key, rules);
        }
    }
}

impl Reward {
    fn validate(&self, key: &str, rules: &mut Rules) {
        let own = &self.0;
        for (setting, kind, is_given, is_required) in [
            ("pattern", RewardKind::Regex, own.pattern.is_some(), true),
            ("target", RewardKind::Length, own.target.is_some(), false),
            ("command", RewardKind::Command, own.command.is_some(), true),
            ("directory", RewardKind::Command, own.directory.is_some(), false),
            ("timeout", RewardKind::Command, own.timeout.is_some(), false),
        ] {
            rules.require(
                own.kind == kind || !is_given,
                key,
                format_args!("has `{setting}`, which is only for {}", spelled(kind)),
            );
            rules.require(own.kind != kind || is_given || !is_required, key, format_args!("needs a `{setting}`"));
        }
        if let Some(Err(error)) = own.pattern.as_deref().map(fancy_regex::Regex::new) {
            rules.require(false, key, format_args!("has a `pattern` that is not a valid regular expression: {error}"));
        }
        let has_program = |command: &str| shlex::split(command).is_some_and(|words| !words.is_empty());
        rules.require(
            own.command.as_deref().is_none_or(has_program),
            key,
            "has an empty `command`, or one with an open quote",
        );
        rules.require(
            own.timeout.is_none_or(|seconds| seconds > 0.0 && seconds <= 86_400.0),
            key,
            "needs a `timeout` above 0 and of at most a day",
        );
    }
}
