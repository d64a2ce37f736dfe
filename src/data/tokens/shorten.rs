//! Fits a row into a limit by shortening both its prompts and its replies, which is `long_rows: shorten`.
//!
//! The rule is LLaMA-Factory's, so that its recipes train on the same tokens here. Prompts and replies lose their ends.

use super::sequence::Sequence;

/// The numbers of tokens in a prompt and in the reply that follows it.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Turn {
    prompt: usize,
    reply: usize,
}

impl Turn {
    /// The turn with which `tokens` begin.
    fn first_of(tokens: &[u32]) -> Self {
        let sequence = Sequence(tokens);
        let prompt = (0..tokens.len()).take_while(|&position| !sequence.is_in_reply(position)).count();
        let reply = (prompt..tokens.len()).take_while(|&position| sequence.is_in_reply(position)).count();
        Self { prompt, reply }
    }

    fn len(self) -> usize {
        self.prompt + self.reply
    }

    /// How much of each part to keep. A part that takes less than half of the room stays whole, and otherwise both
    /// shrink in proportion.
    fn within(self, room: usize) -> Self {
        let room_for_reply = if 2 * self.reply < room {
            room
        } else if 2 * self.prompt < room {
            room - self.prompt
        } else {
            let share = self.reply as f64 / self.len() as f64;
            (room as f64 * share) as usize
        };

        let reply = self.reply.min(room_for_reply);
        Self { prompt: self.prompt.min(room - reply), reply }
    }

    /// The `kept` part of this turn, with which `tokens` begin.
    fn keep(self, kept: Self, tokens: &[u32]) -> Vec<u32> {
        let prompt = &tokens[..self.prompt.min(kept.prompt)];
        let reply = &tokens[self.prompt..][..self.reply.min(kept.reply)];
        [prompt, reply].concat()
    }
}

/// At most `limit` of a conversation's tokens. Each turn gets the room that the earlier ones have left.
pub(super) fn shorten_turns(tokens: &[u32], limit: usize) -> Vec<u32> {
    let mut kept = Vec::new();
    let mut rest = tokens;
    while !rest.is_empty() && kept.len() < limit {
        let turn = Turn::first_of(rest);
        kept.extend(turn.keep(turn.within(limit - kept.len()), rest));
        rest = &rest[turn.len()..];
    }
    kept
}

/// Shortens the two sides of a preference pair to `limit` tokens. The longer reply decides, so that both sides keep the
/// same prompt.
pub(super) fn shorten_sides(sides: [&mut Vec<u32>; 2], limit: usize) {
    let mut longest = Turn { prompt: 0, reply: 0 };
    for side in &sides {
        let prompt = Turn::first_of(side).prompt;
        longest.prompt = longest.prompt.max(prompt);
        longest.reply = longest.reply.max(side.len() - prompt);
    }

    let kept = longest.within(limit);
    for side in sides {
        let prompt = Turn::first_of(side).prompt;
        *side = Turn { prompt, reply: side.len() - prompt }.keep(kept, side);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_room_is_shared_as_llama_factory_shares_it() {
        for ([prompt, reply, room], [kept_prompt, kept_reply]) in [
            ([3, 4, 10], [3, 4]),
            ([20, 4, 10], [6, 4]),
            ([4, 20, 10], [4, 6]),
            ([20, 5, 10], [8, 2]),
            ([30, 20, 11], [7, 4]),
            ([3, 4, 1], [1, 0]),
        ] {
            assert_eq!(Turn { prompt, reply }.within(room), Turn { prompt: kept_prompt, reply: kept_reply });
        }
    }
}
