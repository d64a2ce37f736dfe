//! Checks that a plan's model, adapter and data fit together. It refuses what cannot be trained, and warns of what may
//! not do what the user meant.

use super::run_plan::RunPlan;
use crate::{
    config::{Metric, spelled},
    data::{Dataset, Reference, Stats},
    error::{Result, input_error},
    infer::{Probe, PromptFormat},
    report::Reporter,
    text::{display_path, plural, quote},
};

impl RunPlan {
    /// The number of tokens in the longest row that is trained or evaluated.
    fn longest_row(&self) -> usize {
        let longest_evaluated = self.corpus.evaluated().map(|data| data.stats.longest).max().unwrap_or(0);
        self.corpus.train.stats.longest.max(longest_evaluated)
    }

    /// Whether the config asks for tokens, and the base model's vocabulary lacks any of them.
    pub(super) fn adds_tokens(&self) -> bool {
        self.experiment.train.adds_tokens() && !self.model.base_modules.new_tokens.is_empty()
    }

    /// Refuses a model, an adapter and data that cannot be trained together.
    pub(super) fn check_parts(&self) -> Result<()> {
        let Self { model, adapter, .. } = self;
        model.ensure_runs()?;

        // New parameters are those of the modules that a graph.yaml adds, which are trained in full.
        if adapter.parts.is_empty() && model.new_parameters().is_empty() {
            return Err(input_error!("there is nothing to train: `lora.target_modules` picks no module")
                .at_key("lora.target_modules"));
        }
        // The tables are the embedding and the output head.
        if self.adds_tokens() && !adapter.changes_tables() {
            return Err(input_error!("`init_adapter` trains no embeddings, so it cannot learn new tokens")
                .at_key("init_adapter"));
        }
        self.check_objective()?;
        self.check_metric()?;

        let longest = self.longest_row();
        // A row's last token is only a target, so it needs no position.
        if let Some(positions) = model.positions()
            && longest > positions + 1
        {
            let error = input_error!(
                "this model has position embeddings for {positions} tokens, and a row has {longest} tokens: lower `max_seq_length`"
            );
            return Err(error.at_key("max_seq_length"));
        }
        Ok(())
    }

    /// Tells the user what may not do what they meant, although it can be trained.
    pub fn report_concerns(&self, reporter: &dyn Reporter) {
        let Self { experiment, model, corpus, adapter, .. } = self;
        let config = &experiment.train;

        if let Some(notice) = self.bf16_products.notice {
            reporter.note(notice);
        }
        model.report_caveats(reporter);
        if let Some(length) = corpus.origin.fitted_length
            && length < corpus.encoder.max_seq_length
        {
            reporter.warn(&format!("training rows are limited to {length} tokens, so that the run fits in memory"));
        }
        for warning in &corpus.warnings {
            reporter.warn(&warning.to_string());
        }

        let longest = self.longest_row();
        // A row's last token is only a target, so it takes no room in the context.
        if let Some(context) = model.base.as_ref().and_then(|base| base.context)
            && longest > context + 1
        {
            reporter.warn(&format!(
                "a row has {longest} tokens, and the model's context is {context}; a lower `max_seq_length` cuts it"
            ));
        }

        if let Some(source) = &config.init_adapter {
            // The form of the messages is the one that the run will record, which may be taken from that adapter.
            let format = PromptFormat { form: self.prompt_format().form, ..PromptFormat::of_config(config) };
            format.warn_if_other_for("init_adapter", source, &model.tokenizer, reporter);
        }
        for (index, probe) in config.probes.iter().enumerate() {
            if let Err(error) = Probe::check_fields(probe, &corpus.encoder) {
                reporter.warn(&format!("`probes.{index}` is left out: {}", error.headline()));
            }
        }

        let has_metric = corpus.val.is_some() || matches!(config.metric_for_best_model, Metric::SetLoss(_));
        let can_stop_early = has_metric && config.eval_steps.is_some();
        if config.early_stopping_patience.is_some() && !can_stop_early {
            reporter.warn("`early_stopping_patience` has no effect without validation rows and `eval_steps`");
        }

        let metric = &config.metric_for_best_model;
        if matches!(metric, Metric::Chrf | Metric::Wer) && self.no_validation_reply(Reference::has_text) {
            reporter.warn(&format!(
                "`{metric}` picks no checkpoint, since the validation replies only call tools: use `call_accuracy`"
            ));
        }

        if let Some(warning) = adapter.ignored_tensors_warning("init_adapter") {
            reporter.warn(&warning);
        }
        self.warn_of_unstopped_rows(reporter);
        self.report_unlearned_tokens(reporter);
    }

    /// The format in which the run's adapter is to be prompted.
    pub fn prompt_format(&self) -> PromptFormat {
        let config = &self.experiment.train;
        let mut format = PromptFormat::trained_by(config);

        // The Chat view appends rows with the replying adapter's template already filled in. A run on those has no
        // `prompt_template` of its own, and keeps that of its initial adapter.
        if format.form.prompt_template.is_none()
            && let Some(source) = &config.init_adapter
            && let Ok(Some(earlier)) = PromptFormat::of_adapter(source)
            && self.corpus.train.samples.iter().any(|sample| earlier.form.is_filled(&sample.input))
        {
            format.form = earlier.form;
        }
        format
    }

    /// The text of the first token that ends a reply.
    pub fn stop_token(&self) -> String {
        match self.corpus.encoder.stops.first() {
            Some(&id) => self.model.tokenizer.decode_with_special_tokens(&[id]),
            None => "a stop token".into(),
        }
    }

    fn warn_of_unstopped_rows(&self, reporter: &dyn Reporter) {
        let Stats { unstopped, sequences, .. } = self.corpus.train.stats;
        if unstopped > 0 {
            reporter.warn(&format!(
                "{unstopped} of {} do not end with {}, and teach nothing about stopping",
                plural(sequences, "train sequence"),
                self.stop_token()
            ));
        }
    }

    /// Whether there are validation rows, and none of their references passes a test.
    fn no_validation_reply(&self, passes: fn(&Reference) -> bool) -> bool {
        let Some(val) = &self.corpus.val else { return false };
        (0..val.len()).all(|index| !val.references(index, &self.corpus.encoder).iter().any(passes))
    }

    /// Refuses a metric of tool calls that would have none to judge.
    fn check_metric(&self) -> Result<()> {
        let metric = &self.experiment.train.metric_for_best_model;
        if metric.judges_calls() && self.no_validation_reply(Reference::has_calls) {
            let error =
                input_error!("`metric_for_best_model: {metric}` needs tool calls, and no validation row has one");
            return Err(error.at_key("metric_for_best_model"));
        }

        if metric.needs_replies()
            && let Some(val) = &self.corpus.val
            && (0..val.len()).all(|index| val.is_unanswered(index))
        {
            let error = input_error!("`metric_for_best_model: {metric}` needs replies, and no validation row has one");
            return Err(error.at_key("metric_for_best_model"));
        }
        Ok(())
    }

    /// Refuses data or a model that the objective cannot train.
    fn check_objective(&self) -> Result<()> {
        let config = &self.experiment.train;
        if config.needs_reference() && !self.model.new_parameters().is_empty() {
            let objective = spelled(config.objective);
            let error = input_error!(
                "`objective: {objective}` needs a frozen reference model, which a graph.yaml with new modules does not have"
            );
            return Err(error.note("orpo, simpo, and grpo with `beta: 0` need none.").at_key("objective"));
        }

        if !self.model.new_parameters().is_empty() && (config.keeps_base() || self.teachers.shares_base()) {
            let key = if config.keeps_base() { "keep" } else { "objective" };
            let error =
                input_error!("`{key}` needs the frozen base, which a graph.yaml with new modules does not have");
            return Err(error.note("`objective: distill` can train those with a `teacher.model`.").at_key(key));
        }

        self.check_rows(&self.corpus.train)?;
        if let Some(val) = &self.corpus.val {
            self.check_rows(val)?;
        }
        Ok(())
    }

    /// Refuses a split with a row that lacks what the objective or one of its rewards needs.
    fn check_rows(&self, data: &Dataset) -> Result<()> {
        let config = &self.experiment.train;
        let file = display_path(&data.path);

        if config.objective.takes_pairs()
            && let Some(line) = data.first_unpaired_line
        {
            let objective = spelled(config.objective);
            let error = input_error!(
                "`objective: {objective}` needs pairs, and line {line} of {file} has no `chosen` and `rejected`"
            );
            return Err(error.at_key("objective"));
        }

        for reward in &config.rewards {
            let Some(line) = data.line_without_reference(reward) else { continue };
            let name = reward.name();
            let error =
                input_error!("the reward {} needs a reference, and line {line} of {file} has none", quote(&name));
            let note = "It is read from `answer`, `solution` or `completion`, or as `columns` says. A tool call \
                        is a reference only for `exact_match`.";
            return Err(error.note(note).at_key("rewards"));
        }
        Ok(())
    }
}
