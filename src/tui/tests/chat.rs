//! Tests of the Chat view: sending messages, correcting replies, and appending a conversation to a data file.

use crossterm::event::Event as Input;
use serde_json::json;

use super::fixtures::{chatting, finished_reply, press, receive, screen, send};
use crate::{
    engine::protocol::{ChatReplies, Command, Event},
    tui::message::{Effect, Message},
};

#[test]
fn a_pasted_message_keeps_its_lines_and_the_conversation_grows_by_turns() {
    let mut state = chatting("Hi.");
    send(&mut state, Message::Input(Input::Paste("one\r\nq two".into())));
    let effects = press(&mut state, "\n");
    let [Effect::Send(Command::Chat(Some(request)))] = &effects[..] else { panic!("no request was sent") };
    assert_eq!(request.texts, ["um hi", "Hi.", "one\nq two"]);

    // A reply to an earlier request is not shown.
    let late = ChatReplies { id: 1, mix: finished_reply("late"), ..ChatReplies::default() };
    receive(&mut state, Event::Chat(late));
    assert!(!screen(&state, (80, 24)).contains("late"));
}

#[test]
fn a_corrected_reply_is_appended_as_a_conversation_or_as_a_pair() {
    let mut state = chatting("Hi");
    assert!(press(&mut state, "\x1bA").is_empty());

    press(&mut state, "c there.\n");
    let asked = json!({"role": "user", "content": "um hi"});
    let chosen = json!({"role": "assistant", "content": "Hi there."});
    let rejected = json!({"role": "assistant", "content": "Hi"});

    let conversation = json!({"messages": [asked, chosen]});
    assert_eq!(press(&mut state, "a"), [Effect::AppendRow("chat.jsonl", conversation)]);

    let pair = json!({"prompt": [asked], "chosen": [chosen], "rejected": [rejected]});
    assert_eq!(press(&mut state, "A"), [Effect::AppendRow("chat-pairs.jsonl", pair)]);

    press(&mut state, "n");
    assert!(screen(&state, (80, 24)).contains("correction that has not been saved"));
}

#[test]
fn an_appended_conversation_shows_the_command_that_trains_on_it() {
    let mut state = chatting("Hi");
    let effects = press(&mut state, "\x1bc there.\nA");
    let Some(Effect::AppendRow(file, row)) = effects.last().cloned() else { panic!("nothing was appended") };
    let command = "loradeck init next --data /home/me/tidy/chat-pairs.jsonl --start-from /home/me/tidy/runs/2026";
    assert!(!screen(&state, (140, 36)).contains(command));

    send(&mut state, Message::RowAppended(file, Ok(row)));
    assert!(screen(&state, (140, 36)).contains(command));
}
