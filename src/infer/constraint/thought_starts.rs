//! Decides whether a constrained reply begins with reasoning.
//!
//! If the start of a thought were simply allowed, a model that never reasons could be driven to one when all else that it
//! would write is ruled out. So a thought begins only if it is what the model would write with no constraint.

use crate::{
    data::ReplyFormat,
    error::{Error, Result},
    model::Tokenizer,
    ops::Picked,
};

/// For each way to open a thought, the first tokens, which are enough to show that one is meant.
#[derive(Clone)]
pub struct ThoughtStarts(Vec<Vec<u32>>);

impl ThoughtStarts {
    pub(super) fn of(format: &ReplyFormat, tokenizer: &Tokenizer) -> Result<Self> {
        let encode = |text: &str| -> Result<Vec<u32>> {
            Ok(tokenizer.inner.encode(text, false).map_err(Error::failure)?.get_ids().into())
        };
        // Some tokenizers put a space before a text, so a marker is encoded after a line break, as it follows a prompt.
        let line_break = encode("\n")?;

        let mut starts = Vec::new();
        for thought in &format.thoughts {
            let with_line_break = encode(&format!("\n{}", thought.open.trim()))?;
            let Some(marker) = with_line_break.strip_prefix(line_break.as_slice()) else { continue };
            let Some(first) = marker.first() else { continue };

            // A token that was added for the purpose says it all. A `<` may begin anything, so then the marker's other
            // tokens are needed, but for the last, which may be joined with the text after it.
            let is_added = tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(first);
            let length = if is_added || marker.len() == 1 { 1 } else { (marker.len() - 1).max(2) };
            starts.push(marker[..length].to_vec());
        }
        Ok(Self(starts))
    }

    /// The tokens to put after the prompt in its last pass, so that the pass shows whether the model would write them.
    pub fn draft(&self) -> &[u32] {
        let longest = self.0.iter().max_by_key(|start| start.len());
        longest.map_or(&[], |start| &start[..start.len() - 1])
    }

    /// The reply's first tokens, given the `picks` after the prompt and after each token of the [draft](Self::draft).
    /// They are the start of a thought if that is the likeliest token each time, and otherwise only the first pick.
    pub fn choose(&self, mut picks: Vec<Option<Picked>>) -> Vec<Option<Picked>> {
        let mut likeliest = Vec::new();
        for picked in picks.iter().map_while(Option::as_ref) {
            let Some(&(token, log_prob)) = picked.alternatives.first() else { break };
            likeliest.push(Picked { token, log_prob: Some(log_prob), ..picked.clone() });
        }
        let tokens: Vec<_> = likeliest.iter().map(|picked| picked.token).collect();

        // A pick says something of a start only if it follows that start's earlier tokens.
        let is_written =
            |start: &&Vec<u32>| tokens.starts_with(start) && self.draft().starts_with(&start[..start.len() - 1]);
        if let Some(start) = self.0.iter().find(is_written) {
            return likeliest.into_iter().take(start.len()).map(Some).collect();
        }
        picks.truncate(1);
        picks
    }
}
