//! The states that the tests begin with, and functions that send them input and read their screen.

use std::{path::PathBuf, time::Duration};

use crossterm::event::{Event as Input, KeyCode};
use ratatui::{
    buffer::{Buffer, Cell},
    layout::Rect,
};
use unicode_width::UnicodeWidthStr;

use crate::{
    Kind, Report,
    config::{Experiment, Mix, MixEntry},
    data::ReplyParts,
    engine::{
        Incoming,
        protocol::{
            ChatReplies, Curve, Event, MixFigures, Phase, Preview, ProbeScores, Reply, RunView, Sample, ScaleFigures,
            SetFigures, StepDiagnostics,
        },
        views::{AdapterView, DataView, ModelView},
    },
    eval::{Measure, Observed, Quantity},
    files::read_json,
    random::Key,
    runs::{ListedRun, Record, metrics::MetricsRow},
    testing::{self, case, experiment},
    train::RunPlan,
    tui::{
        click::ClickTargets,
        curves::Curves,
        message::{Effect, Message, RunUpdate},
        runtime::effects::resolve_live_edit,
        state::{ConnectionState, State},
        theme::{ColourDepth, Theme},
        update::update,
        view::draw,
    },
};

const RUN: &str = "/home/me/tidy/runs/20260101-090000-tidy";
const SPOKEN: &str = "um so the the meeting is uh on tuesday";
const TIDIED: &str = "So the meeting is on Tuesday.";

pub fn frame(state: &State, (width, height): (u16, u16)) -> Buffer {
    let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
    draw(state, &mut buffer);
    buffer
}

/// The frame as text.
pub fn screen(state: &State, (width, height): (u16, u16)) -> String {
    let mut text = String::new();
    for cells in frame(state, (width, height)).content.chunks(width.into()) {
        text += line_text(cells).trim_end();
        text.push('\n');
    }
    text
}

/// One line of a frame as text, with the cell that a wide character covers left out.
fn line_text(cells: &[Cell]) -> String {
    let mut text = String::new();
    let mut is_covered = false;
    for cell in cells {
        if !is_covered {
            text += cell.symbol();
        }
        is_covered = cell.symbol().width() >= 2;
    }
    text
}

/// The clickable areas on a screen of 80 by 24.
pub fn click_targets(state: &State) -> ClickTargets {
    draw(state, &mut Buffer::empty(Rect::new(0, 0, 80, 24)))
}

/// Runs `update` and returns its effects. A live edit is resolved here, as the runtime would resolve it.
pub fn send(state: &mut State, message: Message) -> Vec<Effect> {
    let click_targets = click_targets(state);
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
    let mut effects = Vec::new();
    for key in keys.chars() {
        let code = match key {
            '\n' => KeyCode::Enter,
            '\x1b' => KeyCode::Esc,
            letter => KeyCode::Char(letter),
        };
        effects.extend(send(state, Message::Input(Input::Key(code.into()))));
    }
    effects
}

/// Delivers an event as if the worker had sent it.
pub fn receive(state: &mut State, event: Event) {
    send(state, Message::Worker(Incoming::Event(event)));
}

pub fn finished_reply(text: &str) -> Reply {
    Reply { parts: ReplyParts { content: text.into(), ..ReplyParts::default() }, done: true, is_cut: false }
}

/// An experiment whose paths are the same on every machine.
fn tidy_experiment() -> Experiment {
    let folder = tempfile::tempdir().unwrap();
    let config = "base_model: owner/tiny\ndata_dir: data\nlearning_rate: 5e-4\nmax_steps: 90";
    std::fs::write(folder.path().join("train.yaml"), config).unwrap();
    let loaded = Experiment::load(folder.path()).unwrap();

    let json = serde_json::to_string(&loaded).unwrap();
    let moved = json.replace(folder.path().to_str().unwrap(), "/home/me/tidy");
    serde_json::from_str(&moved).unwrap()
}

/// A workbench whose worker has not sent any event yet.
pub fn opened() -> State {
    let theme = Theme::load_for("default", ColourDepth::True).unwrap();
    let mut state = State::new(tidy_experiment(), Mix::default(), theme, 1);
    state.connection = ConnectionState::Connected { is_own: true };
    state
}

fn tiny_plan() -> RunPlan {
    testing::plan(&experiment("llama", &[]))
}

/// A workbench whose worker has read the model and the data, with no run yet.
pub fn planned() -> State {
    planned_with(&tiny_plan())
}

fn planned_with(plan: &RunPlan) -> State {
    let mut state = opened();
    let accepted = state.experiment.clone();
    let mut data = DataView::of(plan);
    data.splits[0].file = "data/train.jsonl".into();

    receive(&mut state, Event::Model(ModelView::of(&plan.model, "cpu f32".into()).into()));
    receive(&mut state, Event::Planned(AdapterView::of("tidy", "", &plan.adapter)));
    receive(&mut state, Event::Data(data.into()));
    receive(&mut state, Event::Accepted(accepted.into()));
    receive(&mut state, Event::Ready { is_ready: true });
    state
}

pub fn curves(steps: usize) -> Curves {
    let mut curves = Curves::default();
    for step in 1..=steps {
        let loss = 0.2 + 20.0 / (9 + step) as f64;
        let warmup = step as f64 / 5.0;
        let decay = (95.0 - step as f64) / 90.0;
        curves.push(MetricsRow {
            step,
            loss: Some(loss),
            grad_norm: Some(1.0 + (step % 7) as f64 / 10.0),
            learning_rate: Some(5e-4 * warmup.min(decay)),
            eval_loss: if step % 15 == 0 { Some(loss + 0.2) } else { None },
            ..MetricsRow::default()
        });
    }
    curves
}

/// A workbench in the middle of a run, with a second adapter, a preview and an earlier run.
pub fn training() -> State {
    let plan = tiny_plan();
    let mut state = planned_with(&plan);
    add_adapters(&mut state, &plan);
    add_run(&mut state);
    add_preview(&mut state);
    add_run_list(&mut state);
    state
}

fn add_adapters(state: &mut State, plan: &RunPlan) {
    let mut tidy = MixEntry { scale: 0.8, ..MixEntry::new(RUN) };
    tidy.scales.insert("*.v_proj".into(), 0.5);
    let formal = MixEntry { muted: true, ..MixEntry::new("owner/formal") };
    state.mixer_state.mix.adapters = [("tidy".into(), tidy), ("formal".into(), formal)].into();

    let adapters =
        vec![AdapterView::of("tidy", RUN, &plan.adapter), AdapterView::of("formal", "owner/formal", &plan.adapter)];
    receive(state, Event::Adapters(adapters));

    let report = Report {
        adapter: "tidy".into(),
        modified_total: 14,
        modified_by_kind: [(Kind::SetScaleFactor, 14)].into(),
        ..Default::default()
    };
    receive(state, Event::Reports(vec![report]));
}

fn add_run(state: &mut State) {
    let run = RunView {
        loss: Some(0.59),
        tokens_per_second: Some(395.0),
        seconds_left: Some(70.0),
        memory: Some(810_000_000),
        checkpoints: vec![15, 30],
        ..RunView::new(RUN.into(), Phase::Training, 42, 90)
    };
    let running = state.experiment.clone();
    receive(state, Event::Run(run.into()));
    receive(state, Event::RunConfig { experiment: running.into(), steps_per_epoch: 45 });

    let sample = Sample {
        step: 40,
        input: SPOKEN.into(),
        output: finished_reply(TIDIED),
        reference: finished_reply(TIDIED).parts,
    };
    receive(state, Event::Sample(sample.into()));

    let norms: Vec<_> = (1..=14).map(|target| target as f32 / 500.0).collect();
    receive(state, Event::DeltaNorms(vec![("tidy".into(), norms.clone())]));
    let diagnostics = StepDiagnostics {
        grad_norms: norms,
        times: vec![(Key::default().with(1), Duration::from_secs(1))],
        values: Vec::new(),
        expert_loads: Vec::new(),
    };
    receive(state, Event::StepDiagnostics(diagnostics));
}

/// Goes to the Mixer, and gives it a preview and a loss curve.
fn add_preview(state: &mut State) {
    press(state, "2");

    let preview = Preview {
        state_hash: state.mixer_state.state_hash(),
        probes: 4,
        input: SPOKEN.into(),
        base: finished_reply("I'm sorry, I can't attend meetings."),
        mix: finished_reply(TIDIED),
        reference: TIDIED.split_inclusive(' ').map(|word| (word.into(), 0.9)).collect(),
        has_reference: true,
        scores: Some(ProbeScores { loss: 0.24, base_loss: 2.08, divergence: 1.31 }),
        ..Preview::default()
    };
    let curve = Curve {
        state_hash: state.mixer_state.curve_hash().unwrap(),
        points: vec![(-1.0, 9.0), (0.0, 2.08), (0.5, 0.6), (1.0, 0.2), (2.0, 0.9)],
    };
    receive(state, Event::Preview(preview.into()));
    receive(state, Event::Curve(curve));
    let sets = vec![validation_figures(state), general_figures(state)];
    receive(state, Event::SetFigures(sets));
}

/// Figures with these values, of which a length above 90 is cut.
fn mix_figures(values: &[(Quantity, f64)]) -> MixFigures {
    let mut figures = MixFigures::default();
    for &(quantity, value) in values {
        figures.values.insert(Observed { quantity, value, cut_replies: usize::from(value > 90.0) });
        figures.measured.push(quantity);
    }
    figures
}

/// A set whose figures `at` each scale are known, with the present mix's at 0.8.
fn set_figures(state: &State, name: &str, at: impl Fn(f64) -> MixFigures) -> SetFigures {
    SetFigures {
        name: name.into(),
        rows: 16,
        quantities: at(0.0).measured,
        base: at(0.0),
        mix: at(0.8),
        mix_hash: state.mixer_state.mix_hash(),
        curve: [-1.0, 0.0, 0.5, 0.8, 1.0, 2.0].map(|scale| ScaleFigures { scale, values: at(scale).values }).into(),
        curve_hash: state.mixer_state.curve_hash().unwrap(),
        ..SetFigures::default()
    }
}

fn validation_figures(state: &State) -> SetFigures {
    let at = |scale: f64| {
        let distance = (1.0 - scale / 0.8).abs();
        mix_figures(&[
            (Quantity::Loss, 0.24 + 1.84 * distance * distance),
            (Quantity::Metric, (0.875 - 0.75 * distance).max(0.0)),
            (Quantity::Length, 3.0 + 15.0 * distance),
        ])
    };
    SetFigures { metric: Some(Measure::Accuracy), ..set_figures(state, "val", at) }
}

fn general_figures(state: &State) -> SetFigures {
    let at = |scale: f64| {
        let length = (92.0 - 60.0 * scale).clamp(10.0, 128.0);
        mix_figures(&[(Quantity::Length, length), (Quantity::Drift, 0.64 * scale * scale)])
    };
    SetFigures { is_general: true, ..set_figures(state, "general", at) }
}

/// Goes to the Runs view, lists the run and an earlier one, marks the first and selects the second.
fn add_run_list(state: &mut State) {
    let earlier = PathBuf::from(RUN.replace("0900", "0800"));
    let runs = vec![
        ListedRun { folder: RUN.into(), record: record("running", 5e-4) },
        ListedRun { folder: earlier.clone(), record: record("finished", 1e-3) },
    ];

    press(state, "6");
    send(state, Message::Runs(RunUpdate::List(runs)));
    press(state, " j");
    send(state, Message::Runs(RunUpdate::Curves(RUN.into(), curves(42).into())));
    send(state, Message::Runs(RunUpdate::Curves(earlier, curves(90).into())));
}

fn record(status: &str, learning_rate: f64) -> Record {
    let stored: Record = read_json(case("../../format-1/runs/first/run.json").as_ref()).unwrap();
    let mut json = serde_json::to_value(stored).unwrap();
    json["status"] = status.into();
    json["settings"]["learning_rate"] = learning_rate.into();
    json["total_steps"] = 90.into();
    serde_json::from_value(json).unwrap()
}

/// A workbench in the Chat view, whose one message has this reply.
pub fn chatting(reply: &str) -> State {
    let mut state = training();
    press(&mut state, "8ium hi\n");
    let replies = ChatReplies { id: state.chat.request_id, mix: finished_reply(reply), ..ChatReplies::default() };
    receive(&mut state, Event::Chat(replies.into()));
    state
}
