//! Tests of the workbench without a worker. They build a state, send it keys and events, and check the screen and the
//! effects.

mod fixtures;
mod released_keys;

use crossterm::event::{Event as Input, KeyModifiers, MouseButton, MouseEvent, MouseEventKind};
use fixtures::*;
use ratatui::{buffer::Buffer, layout::Rect};

use super::{
    Theme,
    action::View,
    bindings::{BINDINGS, lookup},
    click::ClickTarget,
    message::{Effect, Message},
    state::State,
    theme::{BUILT_IN_THEMES, ColourDepth, Role},
    view::draw,
};
use crate::{
    config::{Selector, Setting},
    engine::protocol::{ChatReplies, Command, Event, Reply},
    testing::assert_generated,
};

#[test]
fn saving_asks_before_it_drops_an_adapter_that_the_user_did_not_remove() {
    let saves = |effects: Vec<Effect>| effects.iter().any(|effect| matches!(effect, Effect::SaveMix(_)));
    let mut state = training();
    state.history.saved = Some(state.mixer_state.mix.clone());
    press(&mut state, "2");
    state.history.undo.push(state.mixer_state.mix.clone());
    state.mixer_state.mix.adapters.shift_remove("formal");
    assert!(saves(press(&mut state, "w")));
    state.history.undo.clear();
    assert!(!saves(press(&mut state, "w")) && screen(&state, (80, 24)).contains("The saved mix has formal"));
    assert!(saves(press(&mut state, "y")));
}

#[test]
fn muting_an_adapter_outdates_its_curve_and_moving_it_does_not() {
    let mut state = training();
    press(&mut state, "2");
    let state_hash = state.mixer_state.curve_hash();
    press(&mut state, "H");
    assert_eq!(state.mixer_state.curve_hash(), state_hash);
    press(&mut state, "m");
    assert_ne!(state.mixer_state.curve_hash(), state_hash);
}

#[test]
fn each_view_looks_as_it_should_small_and_large() {
    for (name, mut state, sizes) in
        [("training", training(), &[(80, 24), (140, 36)][..]), ("empty", planned().0, &[(80, 24)])]
    {
        for &size in sizes {
            let mut all = String::new();
            for view in View::ALL {
                state.view = view;
                all += &screen(&state, size);
            }
            insta::assert_snapshot!(format!("{name}_{}x{}", size.0, size.1), all);
        }
    }
}

#[test]
fn the_train_view_shows_how_evenly_experts_are_used() {
    let mut state = training();
    state.view = View::Train;
    assert!(!screen(&state, (80, 24)).contains("experts"));
    state.worker.diagnostics.expert_loads = vec![vec![5, 5, 5, 5], vec![10, 10, 0, 0]];
    let shown = screen(&state, (80, 24));
    assert!(shown.contains("75% even") && shown.contains("busiest 2.0× the mean  ·  2 of 8 unused"), "{shown}");
    state.worker.diagnostics.expert_loads = vec![vec![1, 2]; 200];
    (0..40).for_each(|size| drop(frame(&state, (3 * size, size))));
}

#[test]
fn every_size_from_nothing_draws_every_view_and_dialog() {
    let mut states = [opened(), training()];
    for keys in ["1", "2", "3", "4", "5", "6", "7", "8", "9", "9c", "Q", "?", ":", "q", "2=東", "3/"] {
        for state in &mut states {
            press(state, &format!("\x1b{keys}"));
            let sides = || (0..14).chain([21, 40, 79, 117]);
            for size in sides().flat_map(|width| sides().map(move |height| (width, height))).chain([(1000, 60)]) {
                assert_eq!(frame(state, size).area.as_size(), size.into());
            }
        }
    }
}

#[test]
fn slider_keys_move_the_handle_at_once_and_tell_the_worker() {
    let mut state = training();
    let slider = Selector::adapter("tidy");
    for (keys, expected) in [
        ("2l", 0.85),
        ("hh", 0.75),
        ("L", 1.0),
        ("HH,", 0.49),
        (".", 0.5),
        ("0", 0.0),
        ("r", 1.0),
        ("=-7.5\n", -7.5),
        ("u", 1.0),
        ("U", -7.5),
    ] {
        let effects = press(&mut state, keys);
        assert_eq!(
            (state.mixer_state.mix.value(&slider), effects.last()),
            (expected, Some(&Effect::Send(Command::MixerState(state.mixer_state.clone().into())))),
            "{keys}"
        );
    }
    press(&mut state, "=nan\n");
    assert!(screen(&state, (80, 24)).contains("must be a finite number"));
    press(&mut state, "\x1bf0f");
    assert_eq!(state.mixer_state.mix.settings(), ["tidy=-7.5", "tidy:*.v_proj=0.5", "formal=0"]);
    press(&mut state, "Gs");
    assert_eq!(state.mixer_state.mix.settings(), ["tidy=0", "tidy:*.v_proj=0.5", "formal=1"]);
    press(&mut state, "sgj\nj\njH");
    assert_eq!(state.mixer_state.mix.adapters[0].scales["model.layers.0.self_attn.q_proj"], 0.75);
}

#[test]
fn a_result_for_an_older_position_is_not_shown_as_current() {
    let mut state = training();
    press(&mut state, "2");
    assert!(screen(&state, (80, 24)).contains("this example: 0.24"));
    press(&mut state, "l");
    assert!(screen(&state, (80, 24)).contains("computing…") && !screen(&state, (80, 24)).contains("0.24"));
}

#[test]
fn the_mouse_drags_a_slider() {
    let mut state = training();
    press(&mut state, "2");
    let click_targets = draw(&state, &mut Buffer::empty(Rect::new(0, 0, 80, 24)));
    let track = click_targets
        .iter()
        .find(|(_, target)| *target == ClickTarget::SliderTrack(Selector::adapter("tidy")))
        .unwrap()
        .0;
    for (kind, column, expected) in
        [(MouseEventKind::Down(MouseButton::Left), track.x, -1.0), (MouseEventKind::Drag(MouseButton::Left), 79, 2.0)]
    {
        send(
            &mut state,
            Message::Input(Input::Mouse(MouseEvent { kind, column, row: track.y, modifiers: KeyModifiers::NONE })),
        );
        assert_eq!(state.mixer_state.mix.adapters[0].scale, expected);
    }
}

#[test]
fn an_edit_that_would_remove_checkpoints_asks_first() {
    let mut state = training();
    let edited = state.experiment.with("save_total_limit", "1").unwrap();
    let effects = send(&mut state, Message::ConfigLoaded(Ok(edited).into()));
    assert!(matches!(&effects[..], [Effect::Send(Command::Configure { live, .. })] if live.is_empty()));
    assert_eq!(press(&mut state, "y"), [Effect::Send(Command::Edit(vec![Setting::new("save_total_limit", 1)]))]);
}

#[test]
fn a_long_run_keeps_few_points_and_their_shape() {
    let points = curves(200_000).loss.points();
    assert!(
        (512..=1025).contains(&points.len())
            && points.windows(2).all(|pair| pair[0].0 < pair[1].0 && pair[0].1 > pair[1].1)
    );
}

#[test]
fn themes_load_inherit_and_reduce() {
    for (name, _) in BUILT_IN_THEMES {
        let colours =
            |depth| [Role::Text, Role::Accent, Role::Error].map(|role| Theme::load_for(name, depth).unwrap()[role].fg);
        assert_eq!(colours(ColourDepth::None), [None; 3]);
        assert!(
            colours(ColourDepth::Sixteen)
                .into_iter()
                .flatten()
                .all(|colour| !matches!(colour, ratatui::style::Color::Rgb(..) | ratatui::style::Color::Indexed(16..)))
        );
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let load = |text: &str| {
        std::fs::write(&file, text).map(|()| Theme::load_for(file.path().to_str().unwrap(), ColourDepth::True)).unwrap()
    };
    let own = load("inherits: dark\nstyles: {key: {fg: 208}}").unwrap();
    let dark = Theme::load_for("dark", ColourDepth::True).unwrap();
    assert_eq!((own[Role::Key].fg, own[Role::Good]), (Some(ratatui::style::Color::Indexed(208)), dark[Role::Good]));
    assert!(
        load("styles:\n  key: {fg: rde}")
            .unwrap_err()
            .to_string()
            .contains(":2: `styles.key.fg`: `rde` is not a colour")
    );

    let mut state = State { theme: Theme::load_for("mono", ColourDepth::True).unwrap(), ..training() };
    for keys in ["1", "2", "3", "4", "6", "7", "?"] {
        press(&mut state, keys);
        assert!(screen(&state, (140, 60)).is_ascii(), "{}", screen(&state, (140, 60)));
    }
}

#[test]
fn every_key_can_be_reached_and_the_manual_lists_it() {
    let mut list = "| where | keys | does |\n| --- | --- | --- |\n".to_owned();
    for binding in BINDINGS {
        let keys = binding.label().split_whitespace().map(|key| format!("`{key}`")).collect::<Vec<_>>().join(" ");
        list += &format!(
            "| {} | {} | {} |\n",
            binding.scope.name(),
            if keys.is_empty() { "in the palette" } else { &keys },
            binding.help
        );
        let is_reached = |&(key, action): &(&str, _)| {
            key.is_empty() || View::ALL.into_iter().any(|view| lookup(key, view) == Some(action))
        };
        assert!(binding.keys.iter().all(is_reached), "{}", binding.help);
    }
    assert_generated("docs/keys.md", "keys", &list);
}

/// Runs itself again in a pseudo-terminal, where it takes the screen and panics.
#[test]
fn a_panic_gives_the_terminal_back_before_it_speaks() {
    use std::io::Read;
    const INSIDE: &str = "LORADECK_TEST_INSIDE_PTY";
    if std::env::var_os(INSIDE).is_some() {
        let _screen = super::runtime::terminal::Screen::open(|_| {}).unwrap();
        panic!("on purpose");
    }
    let mut command = portable_pty::CommandBuilder::new(std::env::current_exe().unwrap());
    command.args(["a_panic_gives_the_terminal_back", "--nocapture"]);
    command.env(INSIDE, "1");
    let pair = portable_pty::native_pty_system().openpty(Default::default()).unwrap();
    let mut child = pair.slave.spawn_command(command).unwrap();
    let mut written = Vec::new();
    drop(pair.slave);
    // The read ends in an error when the other side closes.
    let _ = pair.master.try_clone_reader().unwrap().read_to_end(&mut written);
    let written = String::from_utf8_lossy(&written);
    let [taken, given, said] = ["\x1b[?1049h", "\x1b[?1049l", "on purpose"].map(|mark| written.find(mark).unwrap());
    assert!(taken < given && given < said && written[said..].contains("\r\n") && !child.wait().unwrap().success());
}

#[test]
fn a_pasted_message_keeps_its_lines_and_the_conversation_grows_by_turns() {
    let mut state = chatting("Hi.");
    send(&mut state, Message::Input(Input::Paste("one\r\nq two".into())));
    let effects = press(&mut state, "\n");
    let [Effect::Send(Command::Chat(Some(request)))] = &effects[..] else { panic!("no request was sent") };
    assert_eq!(request.texts, ["um hi", "Hi.", "one\nq two"]);
    // A reply to an earlier request is not shown.
    let late = ChatReplies { id: 1, mix: Reply { text: "late".into(), done: true }, ..ChatReplies::default() };
    receive(&mut state, [Event::Chat(late)]);
    assert!(!screen(&state, (80, 24)).contains("late"));
}

#[test]
fn a_corrected_reply_is_appended_as_a_conversation_or_as_a_pair() {
    let mut state = chatting("Hi");
    assert!(press(&mut state, "\x1bA").is_empty());
    press(&mut state, "c there.\n");
    let turn = |role, text| serde_json::json!({"role": role, "content": text});
    let (asked, chosen) = (turn("user", "um hi"), turn("assistant", "Hi there."));
    let pair = serde_json::json!({"prompt": [asked], "chosen": [chosen], "rejected": [turn("assistant", "Hi")]});
    for (key, file, row) in
        [("a", "chat.jsonl", serde_json::json!({"messages": [asked, chosen]})), ("A", "chat-pairs.jsonl", pair)]
    {
        assert!(
            matches!(&press(&mut state, key)[..], [Effect::AppendRow(to, appended)] if (*to, appended) == (file, &row))
        );
    }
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
fn a_search_narrows_the_list_and_says_when_nothing_matches() {
    let mut state = training();
    for view in ["3", "4", "7"] {
        press(&mut state, &format!("{view}/no such thing\n"));
        assert!(screen(&state, (80, 24)).contains("Nothing matches the search."), "view {view}");
        press(&mut state, "\x1b");
        assert!(!screen(&state, (80, 24)).contains("Nothing matches"), "view {view}");
    }
    let effects = press(&mut state, "/PEAK learning\ne");
    assert!(screen(&state, (80, 24)).contains("▌learning_rate") && !screen(&state, (80, 24)).contains("base_model"));
    assert!(matches!(effects.last(), Some(Effect::OpenEditor { selected: (_, Some(3)), .. })), "{effects:?}");
}

#[test]
fn the_help_shows_each_description_whole_in_80_columns() {
    let mut state = training();
    press(&mut state, "?");
    let shown = screen(&state, (80, 120));
    for binding in BINDINGS.iter().filter(|binding| !binding.label().is_empty()) {
        assert!(shown.contains(binding.help), "{}", binding.help);
    }
}
