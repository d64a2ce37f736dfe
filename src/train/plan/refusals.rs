//! Refuses a new run that would finish without an error, and yet not train what its user means.
//!
//! A run that has begun is never refused for these. A plan that fails them can still be shown, by `check` and the
//! workbench.

use super::run_plan::RunPlan;
use crate::{
    config::TemplateChoice,
    data::DataWarning,
    error::{Result, input_error},
    text::{plural, quote},
};

/// The most rows that may lose their replies unless `long_rows` is set: one in a hundred, and in a small set one in twenty
/// up to ten.
pub(super) fn tolerated_lost_replies(rows: usize) -> usize {
    (rows / 100).max((rows / 20).min(10))
}

impl RunPlan {
    pub fn ensure_trains_as_meant(&self) -> Result<()> {
        self.ensure_replies_are_kept()?;
        self.ensure_no_mistake_in_columns()?;
        self.ensure_chatml_can_stop()?;
        self.ensure_no_token_is_a_byte()?;
        self.ensure_tokens_are_trained()
    }

    fn ensure_replies_are_kept(&self) -> Result<()> {
        let config = &self.experiment.train;
        let stats = &self.corpus.train.stats;
        if config.long_rows.is_some() || stats.lost_replies <= tolerated_lost_replies(stats.rows) {
            return Ok(());
        }

        let limit = if config.max_seq_length.is_some() { "`max_seq_length`" } else { "the model's context" };
        let error = input_error!(
            "{} of {} would lose some or all of their reply, for being longer than {limit}, {} tokens",
            stats.lost_replies,
            plural(stats.rows, "train row"),
            self.corpus.encoder.max_seq_length
        );
        let advice = "Raise `max_seq_length`, or set `long_rows` to `cut`, `drop` or `shorten` to train all the same.";
        Err(error.note(advice).at_key("max_seq_length"))
    }

    /// Refuses a misspelt column in `prompt_template`, and a column of replies that is empty in every row.
    fn ensure_no_mistake_in_columns(&self) -> Result<()> {
        let stats = &self.corpus.train.stats;
        for warning in stats.data_warnings("train") {
            // A missing column counts as misspelt if the rows have one of a similar name, which is `meant`.
            if matches!(warning, DataWarning::MissingTemplateColumn { meant: Some(_), .. }) {
                return Err(input_error!("{warning}").at_key("columns"));
            }
        }

        if stats.has_only_empty_replies() {
            let error = input_error!("every train row has an empty reply, which would teach the model to say nothing");
            return Err(error.note("`columns` names the column of the replies.").at_key("data_dir"));
        }
        Ok(())
    }

    /// Refuses a new token such as `§`, which is how a byte-level tokenizer spells one of its bytes. The two would share
    /// an id, so the token could never be written in a reply.
    fn ensure_no_token_is_a_byte(&self) -> Result<()> {
        let config = &self.experiment.train;
        let tokenizer = &self.model.tokenizer;
        for (key, tokens) in [("added_tokens", &config.added_tokens), ("special_tokens", &config.special_tokens)] {
            for token in tokens {
                let is_one_character = token.chars().count() == 1 && !token.is_ascii();
                if is_one_character
                    && let Some(id) = tokenizer.inner.token_to_id(token)
                    && tokenizer.decode_with_special_tokens(&[id]) != *token
                {
                    let error =
                        input_error!("{} cannot be a token, since this tokenizer spells a byte so", quote(token));
                    return Err(error.note("Use a longer text in its place.").at_key(key));
                }
            }
        }
        Ok(())
    }

    /// Refuses ChatML for a tokenizer that would spell its markers out, since no reply would then end.
    fn ensure_chatml_can_stop(&self) -> Result<()> {
        let stats = &self.corpus.train.stats;
        let is_chatml = self.experiment.train.chat_template == TemplateChoice::ChatMl;
        let has_end_token = self.model.tokenizer.inner.token_to_id("<|im_end|>").is_some();
        if is_chatml && !has_end_token && stats.unstopped == stats.sequences {
            let error =
                input_error!("the tokenizer lacks ChatML's tokens, so the model would never learn to end a reply");
            return Err(error
                .note("Add them with `special_tokens: [<|im_start|>, <|im_end|>]`.")
                .at_key("chat_template"));
        }
        Ok(())
    }
}
