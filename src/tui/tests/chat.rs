//! Tests of the Chat view: sending messages, correcting replies, and appending a conversation to a data file.

use crossterm::event::Event as Input;
use serde_json::json;

use super::fixtures::{chatting, finished_reply, press, receive, screen, send};
use crate::{
    data::message,
    engine::protocol::{ChatFormat, ChatReplies, Command, Event},
    tui::message::{Effect, Message},
};

#[test]
fn a_pasted_message_keeps_its_lines_and_the_conversation_grows_by_turns() {
    let mut state = chatting("Hi.");
    send(&mut state, Message::Input(Input::Paste("one\r\nq two".into())));
    let effects = press(&mut state, "\n");
    let [Effect::Send(Command::Chat(Some(request)))] = &effects[..] else { panic!("no request was sent") };
    assert_eq!(
        request.messages,
        [message("user", "um hi"), message("assistant", "Hi."), message("user", "one\nq two")]
    );

    // A reply to an earlier request is not shown.
    let late = ChatReplies { id: 1, mix: finished_reply("late"), ..ChatReplies::default() };
    receive(&mut state, Event::Chat(late.into()));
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

#[test]
fn no_key_drops_an_unsaved_correction_without_asking() {
    for key in ["f", "d", "n"] {
        let mut state = chatting("Hi");
        press(&mut state, "\x1bc there.\n");
        press(&mut state, key);
        assert!(screen(&state, (80, 24)).contains("correction that has not been saved"), "{key}");
        press(&mut state, "\x1b");
        assert_eq!(state.chat.turns[0].reply.content, "Hi there.");

        press(&mut state, &format!("{key}y"));
        assert!(state.chat.unsaved_pairs().is_empty(), "{key}");
    }

    let mut state = chatting("Hi");
    press(&mut state, "\x1bc there.\x1b");
    assert!(screen(&state, (80, 24)).contains("Cancel the correction?"));
    assert_eq!(state.chat.unsaved_pairs().len(), 1);
    press(&mut state, "y");
    assert!(state.chat.unsaved_pairs().is_empty());
}

#[test]
fn each_correction_of_a_conversation_is_a_pair_and_is_unsaved_until_it_is_appended() {
    let mut state = chatting("Hi");
    press(&mut state, "\x1bc there.\nibye\n");
    let replies = ChatReplies { id: state.chat.request_id, mix: finished_reply("So"), ..ChatReplies::default() };
    receive(&mut state, Event::Chat(replies.clone().into()));

    // A reply is not rewritten under the editor, whose text counts before it is accepted.
    press(&mut state, "\x1bc long.");
    receive(&mut state, Event::Chat(ChatReplies { mix: finished_reply("Other"), ..replies }.into()));
    let pairs = state.chat.unsaved_pairs();
    let sides: Vec<_> =
        pairs.iter().map(|pair| [&pair["chosen"][0]["content"], &pair["rejected"][0]["content"]]).collect();
    assert_eq!(json!(sides), json!([["Hi there.", "Hi"], ["So long.", "So"]]));

    press(&mut state, "\n");
    let expected: Vec<_> = pairs.iter().map(|pair| Effect::AppendRow("chat-pairs.jsonl", pair.clone())).collect();
    assert_eq!(press(&mut state, "A"), expected);
    send(&mut state, Message::RowAppended("chat-pairs.jsonl", Ok(pairs[1].clone())));
    assert_eq!(state.chat.unsaved_pairs(), pairs[..1]);
}

#[test]
fn a_conversation_with_no_chat_template_is_appended_as_a_prompt_and_a_completion() {
    let mut state = chatting("Hi");
    let form = serde_json::from_value(json!({"prompt_template": "Q: {q} A:"})).unwrap();
    receive(&mut state, Event::ChatFormat(ChatFormat { is_plain_text: true, form, ..ChatFormat::default() }.into()));
    let replies = state.chat.replies.clone();
    receive(&mut state, Event::Chat(replies.into()));

    let row = json!({"prompt": "Q: um hi A:", "completion": "Hi"});
    assert_eq!(press(&mut state, "\x1ba"), [Effect::AppendRow("chat.jsonl", row)]);
}
