//! Tests of the workbench without a worker. They build a state, send it keys and events, and check the screen and the
//! effects.

use std::path::PathBuf;

use crossterm::event::{Event as Input, KeyCode, KeyModifiers, MouseButton, MouseEvent, MouseEventKind};
use ratatui::{buffer::Buffer, layout::Rect};

use super::{
    Theme,
    action::{BINDINGS, View, lookup},
    click::ClickTarget,
    curves::Curves,
    message::{Effect, Message, RunUpdate},
    runtime::effects::resolve_live_edit,
    state::{ConnectionState, State},
    theme::{BUILT_IN_THEMES, ColourDepth, Role},
    update::update,
    view::draw,
};
use crate::{
    config::{Experiment, Mix, MixEntry, Selector, Setting},
    engine::{
        Incoming,
        protocol::{
            ChatReplies, Command, Curve, Event, Phase, Preview, ProbeScores, Reply, RunView, Sample, StepDiagnostics,
        },
        views::{AdapterView, DataView, ModelView},
    },
    runs::{Record, metrics::Row},
    testing::{assert_generated, case, experiment},
    train::Job,
};

const RUN: &str = "/home/me/tidy/runs/20260101-090000-tidy";

fn frame(state: &State, (width, height): (u16, u16)) -> Buffer {
    let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
    draw(state, &mut buffer);
    buffer
}

/// The frame as text, with the cell that a wide character covers left out.
fn screen(state: &State, size: (u16, u16)) -> String {
    let line = |cells: &[ratatui::buffer::Cell]| {
        let mut covered = 0;
        let shown = cells
            .iter()
            .filter(|cell| std::mem::replace(&mut covered, unicode_width::UnicodeWidthStr::width(cell.symbol())) < 2);
        format!("{}\n", shown.map(|cell| cell.symbol()).collect::<String>().trim_end())
    };
    frame(state, size).content.chunks(size.0.into()).map(line).collect()
}

/// Runs `update` and returns its effects. A live edit is resolved here, as the runtime would resolve it.
fn send(state: &mut State, message: Message) -> Vec<Effect> {
    let click_targets = draw(state, &mut Buffer::empty(Rect::new(0, 0, 80, 24)));
    let mut effects = Vec::new();
    for effect in update(state, message, &click_targets) {
        match effect {
            Effect::ResolveLiveEdit(edit) => {
                let answer = resolve_live_edit(state, edit);
                effects.extend(send(state, answer));
            }
            effect => effects.push(effect),
        }
    }
    effects
}

/// Presses each character as a key. `\n` is Enter, and `\x1b` is Escape.
fn press(state: &mut State, keys: &str) -> Vec<Effect> {
    let code = |key| {
        if key == '\n' {
            KeyCode::Enter
        } else if key == '\x1b' {
            KeyCode::Esc
        } else {
            KeyCode::Char(key)
        }
    };
    keys.chars().flat_map(|key| send(state, Message::Input(Input::Key(code(key).into())))).collect()
}

/// Delivers events as if the worker had sent them.
fn receive(state: &mut State, events: impl IntoIterator<Item = Event>) {
    for event in events {
        send(state, Message::Worker(Incoming::Event(event)));
    }
}

/// A workbench whose worker has not sent any event yet.
fn opened() -> State {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("train.yaml"),
        "base_model: owner/tiny\ndata_dir: data\nlearning_rate: 5e-4\nmax_steps: 90",
    )
    .unwrap();
    let moved = serde_json::to_string(&Experiment::load(folder.path()).unwrap())
        .unwrap()
        .replace(folder.path().to_str().unwrap(), "/home/me/tidy");
    State {
        connection: ConnectionState::Connected { is_own: true },
        ..State::new(
            serde_json::from_str(&moved).unwrap(),
            Mix::default(),
            Theme::load_for("default", ColourDepth::True).unwrap(),
            1,
        )
    }
}

/// A workbench whose worker has read the model and the data, with no run yet.
fn planned() -> (State, Job) {
    let mut state = opened();
    let job = Job::plan(&experiment("llama", &[]), None, &mut |_| Ok(())).unwrap();
    let mut data = DataView::of(&job);
    let accepted = state.experiment.clone();
    data.splits[0].file = "data/train.jsonl".into();
    let model = ModelView::of(&job.model, "cpu f32".into());
    let adapter = AdapterView::of("tidy", "", &job.planned);
    receive(
        &mut state,
        [
            Event::Model(model.into()),
            Event::Planned(adapter),
            Event::Data(data.into()),
            Event::Accepted(accepted.into()),
            Event::Ready(true),
        ],
    );
    (state, job)
}

fn curves(steps: usize) -> Curves {
    let mut curves = Curves::default();
    for step in 1..=steps {
        let loss = 0.2 + 20.0 / (9 + step) as f64;
        let learning_rate = Some(5e-4 * (step as f64 / 5.0).min((95.0 - step as f64) / 90.0));
        let eval_loss = (step % 15 == 0).then_some(loss + 0.2);
        curves.push(Row {
            step,
            loss: Some(loss),
            grad_norm: Some(1.0 + (step % 7) as f64 / 10.0),
            learning_rate,
            eval_loss,
            ..Row::default()
        });
    }
    curves
}

/// A workbench in the middle of a run, with a second adapter, a preview and an earlier run.
fn training() -> State {
    let (mut state, job) = planned();
    state.mixer_state.mix.adapters = [
        ("tidy".into(), MixEntry { scale: 0.8, ..MixEntry::new(RUN) }),
        ("formal".into(), MixEntry { muted: true, ..MixEntry::new("owner/formal") }),
    ]
    .into();
    state.mixer_state.mix.adapters[0].scales.insert("*.v_proj".into(), 0.5);
    let (speed, left) = (Some(395.0), Some(70.0));
    let run = RunView {
        loss: Some(0.59),
        tokens_per_second: speed,
        seconds_left: left,
        memory: Some(810_000_000),
        checkpoints: vec![15, 30],
        ..RunView::new(RUN.into(), Phase::Training, 42, 90)
    };
    let input = "um so the the meeting is uh on tuesday".to_owned();
    let clean = "So the meeting is on Tuesday.";
    let shares: Vec<_> = (1..=14).map(|target| target as f32 / 500.0).collect();
    let running = state.experiment.clone();
    let report = crate::Report {
        adapter: "tidy".into(),
        modified_total: 14,
        modified_by_kind: [(crate::Kind::SetScaleFactor, 14)].into(),
        ..Default::default()
    };
    receive(
        &mut state,
        [
            Event::Adapters(vec![
                AdapterView::of("tidy", RUN, &job.planned),
                AdapterView::of("formal", "owner/formal", &job.planned),
            ]),
            Event::Reports(vec![report]),
            Event::Run(run.into()),
            Event::RunConfig(running.into(), 45),
            Event::Sample(Sample { step: 40, input: input.clone(), output: clean.into(), reference: clean.into() }),
            Event::DeltaNorms(vec![("tidy".into(), shares.clone())]),
            Event::StepDiagnostics(StepDiagnostics {
                grad_norms: shares,
                times: vec![(crate::random::Key::default().with(1), std::time::Duration::from_secs(1))],
                values: Vec::new(),
                expert_loads: Vec::new(),
            }),
        ],
    );
    press(&mut state, "2");
    let reply = |text: &str| Reply { text: text.into(), done: true };
    let state_hash = state.mixer_state.state_hash();
    let along = state.mixer_state.curve_hash().unwrap();
    let reference = clean.split_inclusive(' ').map(|word| (word.into(), 0.9)).collect();
    let scores = Some(ProbeScores { loss: 0.24, base_loss: 2.08, divergence: 1.31 });
    let preview = Preview {
        state_hash,
        probes: 4,
        input,
        base: reply("I'm sorry, I can't attend meetings."),
        mix: reply(clean),
        reference,
        has_reference: true,
        scores,
        failure: None,
    };
    receive(
        &mut state,
        [
            Event::Preview(preview),
            Event::Curve(Curve {
                state_hash: along,
                points: vec![(-1.0, 9.0), (0.0, 2.08), (0.5, 0.6), (1.0, 0.2), (2.0, 0.9)],
            }),
        ],
    );

    let record = |status: &str, rate: f64| -> Record {
        let mut record = serde_json::to_value(
            crate::files::read_json::<Record>(case("../../format-1/runs/first/run.json").as_ref()).unwrap(),
        )
        .unwrap();
        record["status"] = status.into();
        record["settings"]["learning_rate"] = rate.into();
        record["total_steps"] = 90.into();
        serde_json::from_value(record).unwrap()
    };
    let earlier = PathBuf::from(RUN.replace("0900", "0800"));
    press(&mut state, "6");
    send(
        &mut state,
        Message::Runs(RunUpdate::List(vec![
            (RUN.into(), record("running", 5e-4)),
            (earlier.clone(), record("finished", 1e-3)),
        ])),
    );
    press(&mut state, " j");
    for (run, steps) in [(RUN.into(), 42), (earlier, 90)] {
        send(&mut state, Message::Runs(RunUpdate::Curves(run, curves(steps).into())));
    }
    state
}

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
    assert_generated("docs/workbench.md", "keys", &list);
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

/// A workbench in the Chat view, whose one message has this reply.
fn chatting(reply: &str) -> State {
    let mut state = training();
    press(&mut state, "8ium hi\n");
    let mix = Reply { text: reply.into(), done: true };
    let replies = ChatReplies { id: state.chat.request_id, mix, ..ChatReplies::default() };
    receive(&mut state, [Event::Chat(replies)]);
    state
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
    assert!(screen(&state, (80, 24)).contains("correction that is in no file"));
}
