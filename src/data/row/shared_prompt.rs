//! Takes the prompt of a preference pair off the beginning of its sides, where they have it in them.

use super::{
    cells::Record,
    part::{Part, is_same_turn},
    transcript::{is_transcript, start_of_last_reply},
};
use crate::{
    error::{Result, bail},
    text::shared_start,
};

/// Takes the prompt off two sides of which one or both are whole conversations. A prompt that is `given` beside them
/// adds only the turns that they do not repeat.
pub fn take_prompt_of_conversations(
    given: Option<Part>,
    chosen: &mut Vec<Record>,
    rejected: &mut Vec<Record>,
) -> Result<Vec<Record>> {
    // A side that starts with a reply has no prompt in it, so the prompt comes from the other.
    let prompt = if starts_with_reply(rejected) {
        take_through_last_user_turn(chosen)?
    } else if starts_with_reply(chosen) {
        take_through_last_user_turn(rejected)?
    } else {
        let length = shared_turns(chosen, rejected)?;
        rejected.drain(..length);
        chosen.drain(..length).collect()
    };

    let Some(Part::Messages(mut earlier)) = given else { return Ok(prompt) };
    let repeated_from = earlier.iter().position(|turn| prompt.first().is_some_and(|first| is_same_turn(turn, first)));
    if let Some(repeated_from) = repeated_from {
        earlier.truncate(repeated_from);
    } else if earlier.last().is_some_and(|last| last["role"] == "user") {
        // It asks for a reply already, so the sides have it in some other wording.
        earlier.clear();
    }
    earlier.extend(prompt);
    Ok(earlier)
}

fn starts_with_reply(side: &[Record]) -> bool {
    side.first().is_some_and(|first| first["role"] == "assistant")
}

/// How many messages two conversations share before a reply of each.
fn shared_turns(chosen: &[Record], rejected: &[Record]) -> Result<usize> {
    let shared = chosen.iter().zip(rejected).take_while(|(a, b)| a == b).count();
    let shortest = chosen.len().min(rejected.len());
    // Each side must keep at least one message, which is its reply.
    let length = shared.min(shortest.saturating_sub(1));

    if length == 0 || chosen[length]["role"] != "assistant" || rejected[length]["role"] != "assistant" {
        bail!("its two conversations must be the same up to a reply of the assistant");
    }
    Ok(length)
}

/// Takes a conversation's turns up to and including the user's last, and returns them. That leaves its last reply, with
/// any tool calls and results that lead to it.
fn take_through_last_user_turn(whole: &mut Vec<Record>) -> Result<Vec<Record>> {
    match whole.iter().rposition(|turn| turn["role"] == "user") {
        Some(last) if last + 1 < whole.len() => Ok(whole.drain(..=last).collect()),
        _ => bail!("one of its sides is a conversation that does not end with a reply to the user"),
    }
}

/// Whether both sides are transcripts that have the prompt in them.
pub fn are_transcripts_with(prompt: &Part, chosen: &Part, rejected: &Part) -> bool {
    let (Part::Text(prompt), Part::Text(chosen), Part::Text(rejected)) = (prompt, chosen, rejected) else {
        return false;
    };
    [chosen, rejected].iter().all(|side| is_transcript(side) && side.contains(prompt.trim()))
}

/// Takes the beginning that two texts share off them. It ends with the last label of a reply, as in `Assistant:`, so
/// that each reply stays whole. With no such label, it ends with the last whole word.
pub fn take_shared_text(chosen: &mut Part, rejected: &mut Part) -> Result<Part> {
    let (Part::Text(chosen), Part::Text(rejected)) = (chosen, rejected) else {
        bail!("it has no prompt, and its sides do not begin with one");
    };

    let shared = shared_start(chosen, rejected);
    let Some(length) = start_of_last_reply(shared).or_else(|| shared.rfind(char::is_whitespace)) else {
        bail!("it has no prompt, and its two texts do not begin alike");
    };
    if is_transcript(chosen) && !is_transcript(shared) {
        bail!("its two transcripts must be the same up to a reply of the assistant");
    }

    rejected.drain(..length);
    Ok(Part::Text(chosen.drain(..length).collect()))
}
