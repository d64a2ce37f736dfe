//! Two properties of a key, for comparing runs: when it has an effect, and which figures it makes unlike.

/// Something that must be the same in two runs before some of their figures can be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aspect {
    /// Which metric judges a run.
    Metric,
    Objective,
    /// The scale of a loss on pairs.
    LossScale,
    /// Which rows are scored.
    Rows,
    /// Which tokens their replies have.
    Tokens,
    /// The prompts' tokens, which some losses count too.
    Prompts,
    /// The model from which DPO measures its gain.
    Reference,
    /// What a divergence is measured from, and on which replies.
    Teacher,
    /// What a reply's reward is.
    Reward,
    /// The scale of the `length` reward.
    LengthReward,
    /// What changes a training loss without making the model any better or worse, such as which rows the last batches have.
    TrainingLoss,
}

/// What a key needs in order to change what a run learns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Needs {
    #[default]
    Nothing,
    /// It changes only speed, memory or what is logged and kept.
    Impossible,
    Grpo,
    /// A model writes replies during training.
    WrittenReplies,
    /// The model in training samples them.
    Sampling,
    /// GRPO takes several steps on the same replies.
    ReusedReplies,
    Simpo,
    /// There is a reference model, and an `init_adapter` that it could have.
    InitialReference,
    /// There is no `init_adapter`, whose own config would replace the key.
    NewAdapter,
    Dropout,
    Warmup,
    WarmupByRatio,
    Decay,
    Epochs,
    Evaluations,
    EarlyStopping,
    Gpu,
}

impl Needs {
    /// Why a key has no effect where this is not met. It is a clause about the key.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Nothing => "its values all mean the same",
            Self::Impossible => "it does not change what a run learns",
            Self::Grpo => "it is only for `objective: grpo`",
            Self::WrittenReplies => "it is only for `objective: grpo`, distill or slider",
            Self::Sampling => "it is only for `objective: grpo`, or `on_policy`",
            Self::ReusedReplies => "it is only for `objective: grpo` with `num_iterations` above 1",
            Self::Simpo => "it is only for `objective: simpo`",
            Self::InitialReference => "it needs `init_adapter`, and an objective with a reference model",
            Self::NewAdapter => "`init_adapter` has a config of its own",
            Self::Dropout => "dropout is off unless `disable_dropout` is false",
            Self::Warmup => "a `constant` schedule has no warm-up",
            Self::WarmupByRatio => "it needs a schedule with a warm-up, and no `warmup_steps`",
            Self::Decay => "it is only for a `linear`, `cosine` or `polynomial` schedule",
            Self::Epochs => "`max_steps` overrides it",
            Self::Evaluations => "it needs validation rows and `eval_steps`",
            Self::EarlyStopping => "it changes training only with `early_stopping_patience`",
            Self::Gpu => "it is only for a GPU",
        }
    }
}
