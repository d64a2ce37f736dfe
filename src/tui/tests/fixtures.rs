//! The states that the tests begin with, and functions that send them input and read their screen.

use std::path::PathBuf;

use crossterm::event::{Event as Input, KeyCode};
use ratatui::{buffer::Buffer, layout::Rect};

use crate::{
    config::{Experiment, Mix, MixEntry},
    engine::{
        Incoming,
        protocol::{ChatReplies, Curve, Event, Phase, Preview, ProbeScores, Reply, RunView, Sample, StepDiagnostics},
        views::{AdapterView, DataView, ModelView},
    },
    runs::{Record, metrics::MetricsRow},
    testing::{case, experiment},
    train::RunPlan,
    tui::{
        curves::Curves,
        message::{Effect, Message, RunUpdate},
        runtime::effects::resolve_live_edit,
        state::State,
        theme::{ColourDepth, Theme},
        update::update,
        view::draw,
        worker_state::ConnectionState,
    },
};

const RUN: &str = "/home/me/tidy/runs/20260101-090000-tidy";

pub fn frame(state: &State, (width, height): (u16, u16)) -> Buffer {
    let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
    draw(state, &mut buffer);
    buffer
}

/// The frame as text, with the cell that a wide character covers left out.
pub fn screen(state: &State, size: (u16, u16)) -> String {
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
pub fn send(state: &mut State, message: Message) -> Vec<Effect> {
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
pub fn press(state: &mut State, keys: &str) -> Vec<Effect> {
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
pub fn receive(state: &mut State, events: impl IntoIterator<Item = Event>) {
    for event in events {
        send(state, Message::Worker(Incoming::Event(event)));
    }
}

/// A workbench whose worker has not sent any event yet.
pub fn opened() -> State {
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
pub fn planned() -> (State, RunPlan) {
    let mut state = opened();
    let plan = crate::testing::plan(&experiment("llama", &[]));
    let mut data = DataView::of(&plan);
    let accepted = state.experiment.clone();
    data.splits[0].file = "data/train.jsonl".into();
    let model = ModelView::of(&plan.model, "cpu f32".into());
    let adapter = AdapterView::of("tidy", "", &plan.adapter);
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
    (state, plan)
}

pub fn curves(steps: usize) -> Curves {
    let mut curves = Curves::default();
    for step in 1..=steps {
        let loss = 0.2 + 20.0 / (9 + step) as f64;
        let learning_rate = Some(5e-4 * (step as f64 / 5.0).min((95.0 - step as f64) / 90.0));
        let eval_loss = (step % 15 == 0).then_some(loss + 0.2);
        curves.push(MetricsRow {
            step,
            loss: Some(loss),
            grad_norm: Some(1.0 + (step % 7) as f64 / 10.0),
            learning_rate,
            eval_loss,
            ..MetricsRow::default()
        });
    }
    curves
}

/// A workbench in the middle of a run, with a second adapter, a preview and an earlier run.
pub fn training() -> State {
    let (mut state, plan) = planned();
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
                AdapterView::of("tidy", RUN, &plan.adapter),
                AdapterView::of("formal", "owner/formal", &plan.adapter),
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

/// A workbench in the Chat view, whose one message has this reply.
pub fn chatting(reply: &str) -> State {
    let mut state = training();
    press(&mut state, "8ium hi\n");
    let mix = Reply { text: reply.into(), done: true };
    let replies = ChatReplies { id: state.chat.request_id, mix, ..ChatReplies::default() };
    receive(&mut state, [Event::Chat(replies)]);
    state
}
