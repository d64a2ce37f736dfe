//! Tests of how the views show a reply's reasoning and calls, and of how the Chat view keeps them.

use serde_json::{Value, json};

use super::fixtures::{chatting, frame, press, receive, screen};
use crate::{
    data::{ReplyParts, Thought},
    engine::protocol::{ChatReplies, Command, Event, Reply},
    tui::{message::Effect, state::State},
};

fn reasoned_reply() -> Reply {
    let calls = json!([{"name": "note", "arguments": {"text": "jam"}}]);
    let parts = json!({"reasoning": "They want a list.", "content": "Noted.", "tool_calls": calls});
    Reply { parts: serde_json::from_value(parts).unwrap(), done: true, is_cut: false }
}

/// A workbench in which the chat, the preview and the sample all have this reply. The keys go to the Chat view.
fn showing(reply: &Reply, inline_thought: Option<Thought>) -> State {
    let mut state = chatting("");
    press(&mut state, "\x1b");
    let replies = ChatReplies { id: state.chat.request_id, mix: reply.clone(), inline_thought, ..Default::default() };
    receive(&mut state, Event::Chat(replies.into()));

    state.worker.preview.as_mut().unwrap().mix = reply.clone();
    state.worker.sample.as_mut().unwrap().output = reply.clone();
    state
}

fn appended_row(state: &mut State, keys: &str) -> Value {
    let Some(Effect::AppendRow(_, row)) = press(state, keys).pop() else { panic!("nothing was appended") };
    row
}

#[test]
fn one_key_unfolds_the_reasoning_in_every_view() {
    let mut state = showing(&reasoned_reply(), None);
    for is_unfolded in [false, true, false] {
        for view in ["1", "2", "8"] {
            press(&mut state, view);
            let shown = screen(&state, (200, 36));
            assert!(shown.contains("thought 4 words (z)") && shown.contains("Noted."), "{shown}");
            assert!(shown.contains(r#"→ note(text: "jam")"#), "{shown}");
            assert_eq!(shown.contains("They want a list."), is_unfolded, "{shown}");

            for side in 0..14 {
                frame(&state, (side, 24));
            }
        }
        press(&mut state, "z");
    }
}

#[test]
fn a_model_is_seen_to_think_and_to_end_without_an_answer() {
    let parts = ReplyParts { reasoning: "First this.\nThen 東京".into(), ..ReplyParts::default() };
    let thinking = Reply { parts, done: false, is_cut: false };
    let cut = Reply { done: true, is_cut: true, ..thinking.clone() };
    assert!(screen(&showing(&thinking, None), (80, 24)).contains("thinking… 4 words (z) Then 東京"));

    for (reply, expected) in [(thinking, "thinking… 4 words"), (cut, "no answer")] {
        let mut state = showing(&reply, None);
        for view in ["1", "2", "8"] {
            press(&mut state, view);
            let shown = screen(&state, (140, 36));
            assert!(shown.contains(expected), "{shown}");
            assert_eq!(shown.contains("no answer"), reply.done, "{shown}");
        }
    }
}

#[test]
fn the_mixers_reference_is_folded_to_its_answer_and_unfolded_to_its_tokens() {
    let mut state = showing(&Reply::default(), None);
    let preview = state.worker.preview.as_mut().unwrap();
    preview.reference = ["<think>", "Hm.", "</think>", "<call>"].map(|token| (token.into(), 0.9)).into();
    preview.reasoning_tokens = 3;
    preview.reference_parts = reasoned_reply().parts;

    press(&mut state, "2");
    let shown = screen(&state, (200, 36));
    assert!(shown.contains(r#"reference ▸ thought 4 words (z) Noted. → note(text: "jam")"#), "{shown}");
    press(&mut state, "z");
    assert!(screen(&state, (200, 36)).contains("(z) <think>Hm.</think><call>"));
}

/// The message that is saved for [`reasoned_reply`].
fn reasoned_message() -> Value {
    let call =
        json!({"id": "call00000", "type": "function", "function": {"name": "note", "arguments": {"text": "jam"}}});
    json!({"role": "assistant", "content": "Noted.", "reasoning_content": "They want a list.", "tool_calls": [call]})
}

#[test]
fn a_correction_has_only_what_the_user_wrote_and_the_models_whole_reply_is_rejected() {
    let mut state = showing(&reasoned_reply(), None);
    let corrected = json!({"role": "assistant", "content": "Noted. Bye. Now."});

    let pair = appended_row(&mut state, "c Bye.\nc Now.\nA");
    assert_eq!(pair["chosen"][0], corrected);
    assert_eq!(pair["rejected"][0], reasoned_message());
    assert_eq!(appended_row(&mut state, "a")["messages"][1], corrected);

    let effects = press(&mut state, "iand tea\n");
    let [Effect::Send(Command::Chat(Some(request)))] = &effects[..] else { panic!("no request was sent") };
    assert_eq!(json!(request.messages[1]), corrected);
}

#[test]
fn a_correction_that_is_undone_gives_the_models_whole_reply_back() {
    let mut state = showing(&reasoned_reply(), None);
    press(&mut state, "c Bye.\n");
    state.chat.turns[0].correct("Noted.".into(), &state.chat.format);
    assert_eq!(appended_row(&mut state, "a")["messages"][1], reasoned_message());
}

#[test]
fn the_users_own_reasoning_takes_the_place_of_one_that_was_cut() {
    let parts = ReplyParts { reasoning: "First th".into(), ..ReplyParts::default() };
    let mut state = showing(&Reply { parts, done: true, is_cut: true }, Some(Thought::usual()));
    let row = appended_row(&mut state, "c<think>Easy.</think>Yes.\na");
    assert_eq!(row["messages"][1], json!({"role": "assistant", "content": "<think>Easy.</think>Yes."}));

    let mut state = showing(&reasoned_reply(), None);
    state.chat.format.has_thought_of_family = true;
    state.chat.turns[0].correct("<think>Easy.</think>Yes.".into(), &state.chat.format);
    let row = appended_row(&mut state, "a");
    assert_eq!(row["messages"][1], json!({"role": "assistant", "content": "Yes.", "reasoning_content": "Easy."}));
}

#[test]
fn reasoning_that_the_template_would_drop_is_saved_in_the_text() {
    let mut state = showing(&reasoned_reply(), Some(Thought { open: "<think>".into(), close: "</think>\n".into() }));
    let as_written = "<think>They want a list.</think>\nNoted.";
    assert_eq!(appended_row(&mut state, "a")["messages"][1]["content"], as_written);

    let pair = appended_row(&mut state, "c Bye.\nA");
    assert_eq!(pair["chosen"][0]["content"], "Noted. Bye.");
    assert_eq!(pair["rejected"][0]["content"], as_written);
    assert!(pair["rejected"][0].get("reasoning_content").is_none());
}
