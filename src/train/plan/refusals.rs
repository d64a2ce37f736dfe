//! Refuses a new run that would finish without an error, and yet not train what its user means.
//!
//! A run that has begun is never refused for these. A plan that fails them can still be shown, by `check` and the
//! workbench.

use super::run_plan::RunPlan;
use crate::{
    config::{Conversations, ObjectiveName, TemplateChoice},
    data::DataWarning,
    error::{Error, Result, input_error},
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
        self.ensure_teachers_can_read_rows()?;
        self.ensure_no_mistake_in_columns()?;
        self.ensure_replies_can_stop()?;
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

    /// Refuses rows that are beyond the context of a teacher that is another model. They are cut only to the student's.
    fn ensure_teachers_can_read_rows(&self) -> Result<()> {
        let Some(context) = self.teachers.other_models().filter_map(|model| model.context()).min() else {
            return Ok(());
        };

        for data in std::iter::once(&self.corpus.train).chain(&self.corpus.val) {
            let longest = data.stats.longest + data.most_added_by_teacher();
            if longest > context {
                let error = input_error!("a row has up to {longest} tokens, and the teacher's context is {context}");
                return Err(error.note("Set a lower `max_seq_length`, and `long_rows`.").at_key("teacher"));
            }
        }
        Ok(())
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

    /// Refuses a chat template under which no reply is trained with a stop token, since the model would never end one.
    /// Rows that have lost that token by being cut are a matter for `long_rows`.
    fn ensure_replies_can_stop(&self) -> Result<()> {
        let config = &self.experiment.train;
        let stats = &self.corpus.train.stats;
        if stats.whole_without_stop == 0 {
            return Ok(());
        }

        let ending = self.corpus.encoder.ending_without_stop();
        if ending.is_some() && config.chat_template == TemplateChoice::ChatMl {
            let error =
                input_error!("the tokenizer lacks ChatML's tokens, so the model would never learn to end a reply");
            return Err(error
                .note("Add them with `special_tokens: [<|im_start|>, <|im_end|>]`.")
                .at_key("chat_template"));
        }
        // GRPO trains the model's own replies, which may end with its EOS whatever the template writes.
        if config.objective == ObjectiveName::Grpo {
            return Ok(());
        }
        if let Some(ending) = ending {
            return Err(template_without_stop(ending.trim()));
        }

        // The template has a stop token, which is left out where other text stands between it and the content.
        if config.conversations == Conversations::Contents && stats.unstopped == stats.sequences {
            let error = input_error!(
                "no reply's content is followed at once by {}, so the model would never learn to end a reply",
                quote(&self.stop_token())
            );
            return Err(error.note("With `conversations: turns`, the whole turn is trained.").at_key("conversations"));
        }
        Ok(())
    }
}

/// The error for a chat template that writes this `ending` after a reply, and no stop token.
fn template_without_stop(ending: &str) -> Error {
    const WRITE_EOS: &str = "write `{{ eos_token }}` after each reply, in a Jinja file that `chat_template` names";

    let error = if ending.is_empty() {
        input_error!("the chat template writes no token after a reply, so the model would never learn to end one")
            .note(format_args!("To have one, {WRITE_EOS}."))
    } else {
        input_error!(
            "the chat template ends a reply with {}, which is no stop token, so the model would never learn to end one",
            quote(ending)
        )
        .note(format_args!("List the template's end of turn in `special_tokens`, or {WRITE_EOS}."))
    };
    error.at_key("chat_template")
}
