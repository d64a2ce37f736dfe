//! The defaults that depend on the objective, and the rules for its keys. The defaults are TRL's.

use super::{
    keys::TrainConfig,
    metric::Metric,
    names::spelled,
    objective::{LossType, ObjectiveName, Reward, RewardKind, RewardSettings},
    rules::Rules,
    train::ReferenceModel,
};
use crate::text::list;

/// The most replies that one step may sample.
const MAX_REPLIES: usize = 1 << 16;
const MAX_COMPLETION_LENGTH: usize = 1 << 20;
const SECONDS_IN_A_DAY: f64 = 86_400.0;

impl TrainConfig {
    pub fn beta(&self) -> f64 {
        self.beta.unwrap_or(self.objective.default_beta())
    }

    pub fn loss_type(&self) -> LossType {
        let default = if self.objective == ObjectiveName::Grpo { LossType::Dapo } else { LossType::Sigmoid };
        self.loss_type.unwrap_or(default)
    }

    pub fn disables_dropout(&self) -> bool {
        self.disable_dropout.unwrap_or(self.objective.takes_pairs())
    }

    /// Whether the loss compares the model with a frozen reference model.
    pub fn needs_reference(&self) -> bool {
        match self.objective {
            ObjectiveName::Dpo => true,
            ObjectiveName::Grpo => self.beta() > 0.0,
            _ => false,
        }
    }

    /// The adapter that the reference model has on top of the base, if any.
    pub fn reference_adapter(&self) -> Option<&str> {
        match self.reference_model {
            ReferenceModel::Initial => self.init_adapter.as_deref(),
            ReferenceModel::Base => None,
        }
    }

    /// The weight of the reward with this index. [`Self::normalize_objective`] has given every reward one.
    pub fn reward_weight(&self, index: usize) -> f64 {
        self.reward_weights.get(index).copied().unwrap_or(1.0)
    }

    /// Moves the weights from the items of `rewards` to `reward_weights`, and gives GRPO its default metric.
    ///
    /// `reward_weights` can change during a run and `rewards` cannot, so the move makes an edit of any weight a live one.
    pub(in crate::config) fn normalize_objective(&mut self) {
        let mut item_weights = Vec::new();
        for Reward(settings) in &mut self.rewards {
            let weight = settings.weight.take();
            item_weights.push(weight.unwrap_or(1.0));
        }
        if self.reward_weights.is_empty() {
            self.reward_weights = item_weights;
        }

        // GRPO has no validation loss.
        if self.objective == ObjectiveName::Grpo && self.metric_for_best_model == Metric::Loss {
            self.metric_for_best_model = Metric::Reward;
        }
    }

    pub(super) fn validate_objective(&self, rules: &mut Rules) {
        validate_reward_list("eval_rewards", &self.eval_rewards, rules);

        // Every rule below depends on the objective, and would be judged against its default.
        if !rules.parsed_cleanly("objective") {
            return;
        }

        self.validate_loss_type(rules);
        self.validate_beta(rules);
        self.validate_metric(rules);
        self.validate_teaching(rules);

        let names_pair_columns = self.columns.as_ref().is_some_and(|columns| columns.chosen.is_some());
        if names_pair_columns && !self.objective.takes_pairs() {
            rules.refuse("columns", "names pairs, which need `objective: dpo`, orpo or simpo");
        }

        rules.require(
            self.max_completion_length.get() <= MAX_COMPLETION_LENGTH,
            "max_completion_length",
            format_args!("is at most {MAX_COMPLETION_LENGTH}"),
        );

        if self.objective != ObjectiveName::Grpo {
            rules.require(self.rewards.is_empty(), "rewards", "needs `objective: grpo`");
            return;
        }
        if self.rewards.is_empty() {
            rules.refuse("rewards", "is required with `objective: grpo`, such as `rewards: [exact_match]`");
        }
        self.validate_sampling(rules);
        self.validate_clipping(rules);
        self.validate_rewards(rules);
    }

    fn validate_loss_type(&self, rules: &mut Rules) {
        let Some(loss_type) = self.loss_type else { return };
        let suitable: &[LossType] = match self.objective {
            ObjectiveName::Dpo => &[LossType::Sigmoid, LossType::Ipo],
            ObjectiveName::Grpo => &[LossType::Grpo, LossType::DrGrpo, LossType::Dapo],
            _ => &[],
        };

        if !suitable.contains(&loss_type) {
            let objective = spelled(self.objective);
            let choices = list(suitable.iter().map(spelled));
            rules.refuse("loss_type", format_args!("does not suit `objective: {objective}`, which has {choices}"));
        }
    }

    fn validate_beta(&self, rules: &mut Rules) {
        if self.beta.is_some() && self.objective == ObjectiveName::Sft {
            rules.refuse("beta", "needs an `objective` other than sft");
        }

        if self.objective.has_teacher() {
            let rule = "must be from 0, the forward KL divergence, to 1, the reverse";
            return rules.require((0.0..=1.0).contains(&self.beta()), "beta", rule);
        }

        // In these two, beta weighs a term that is added to the loss. In dpo and simpo it scales the margin that is
        // trained.
        let may_be_zero = matches!(self.objective, ObjectiveName::Grpo | ObjectiveName::Orpo);
        if may_be_zero {
            rules.require(self.beta() >= 0.0, "beta", "must be 0 or more");
        } else {
            rules.require(self.beta() > 0.0, "beta", "must be above 0");
        }
    }

    fn validate_metric(&self, rules: &mut Rules) {
        let is_measured = match self.metric_for_best_model {
            Metric::Reward => self.objective == ObjectiveName::Grpo,
            Metric::RewardAccuracy | Metric::RewardMargin => self.objective.takes_pairs(),
            _ => true,
        };

        if !is_measured {
            let objective = spelled(self.objective);
            rules.refuse("metric_for_best_model", format_args!("is not measured with `objective: {objective}`"));
        }
    }

    /// Checks how many replies GRPO samples, and how.
    fn validate_sampling(&self, rules: &mut Rules) {
        let replies = self.rows_in_a_step();
        let group_size = self.num_generations;
        rules.require(
            group_size >= 2,
            "num_generations",
            "must be 2 or more, since a reply is compared with the others",
        );
        rules.require(
            replies.is_multiple_of(group_size),
            "num_generations",
            format_args!("must divide the {replies} replies of a step, which are `train_batch_size` times `gradient_accumulation_steps`"),
        );
        rules.require(
            replies <= MAX_REPLIES,
            "train_batch_size",
            format_args!("gives more than {MAX_REPLIES} replies in a step"),
        );

        rules.require(
            self.temperature > 0.0,
            "temperature",
            "must be above 0, or a group's replies would all be the same",
        );
        rules.require(self.top_p > 0.0 && self.top_p <= 1.0, "top_p", "must be above 0 and at most 1");
    }

    fn validate_clipping(&self, rules: &mut Rules) {
        rules.require((0.0..1.0).contains(&self.epsilon), "epsilon", "must be at least 0 and below 1");
        if let Some(high) = self.epsilon_high {
            rules.require(high >= 0.0, "epsilon_high", "must be 0 or more");
        }
    }

    fn validate_rewards(&self, rules: &mut Rules) {
        if !self.reward_weights.is_empty() && rules.parsed_cleanly("rewards") {
            let has_each = self.reward_weights.len() == self.rewards.len();
            rules.require(has_each, "reward_weights", "needs one weight for each of `rewards`");
        }

        validate_reward_list("rewards", &self.rewards, rules);
    }
}

fn validate_reward_list(list_key: &str, rewards: &[Reward], rules: &mut Rules) {
    for (index, reward) in rewards.iter().enumerate() {
        let key = format!("{list_key}.{index}");
        let is_new = rewards[..index].iter().all(|earlier| earlier.name() != reward.name());
        rules.require(is_new, &key, "has the name of an earlier reward: give it a `name`");

        let Reward(settings) = reward;
        settings.validate_kind(&key, rules);
        settings.validate_values(&key, rules);
    }
}

/// A setting that only one kind of reward takes.
struct KindSetting {
    name: &'static str,
    kind: RewardKind,
    is_required: bool,
    is_given: bool,
}

impl RewardSettings {
    /// Checks that the reward at `key` has the settings that its kind needs, and none of another kind.
    fn validate_kind(&self, key: &str, rules: &mut Rules) {
        use RewardKind::{Command, Length, Regex};

        let settings = [
            KindSetting { name: "pattern", kind: Regex, is_required: true, is_given: self.pattern.is_some() },
            KindSetting { name: "target", kind: Length, is_required: false, is_given: self.target.is_some() },
            KindSetting { name: "command", kind: Command, is_required: true, is_given: self.command.is_some() },
            KindSetting { name: "directory", kind: Command, is_required: false, is_given: self.directory.is_some() },
            KindSetting { name: "timeout", kind: Command, is_required: false, is_given: self.timeout.is_some() },
        ];
        for KindSetting { name, kind, is_required, is_given } in settings {
            if self.kind != kind && is_given {
                rules.refuse(key, format_args!("has `{name}`, which is only for {}", spelled(kind)));
            }
            if self.kind == kind && is_required && !is_given {
                rules.refuse(key, format_args!("needs a `{name}`"));
            }
        }
    }

    fn validate_values(&self, key: &str, rules: &mut Rules) {
        if let Some(pattern) = &self.pattern
            && let Err(error) = fancy_regex::Regex::new(pattern)
        {
            rules.refuse(key, format_args!("has a `pattern` that is not a valid regular expression: {error}"));
        }

        if let Some(command) = &self.command {
            let has_program = shlex::split(command).is_some_and(|words| !words.is_empty());
            rules.require(has_program, key, "has an empty `command`, or one with an open quote");
        }

        if let Some(seconds) = self.timeout {
            let is_in_range = seconds > 0.0 && seconds <= SECONDS_IN_A_DAY;
            rules.require(is_in_range, key, "needs a `timeout` above 0 and of at most a day");
        }
    }
}
