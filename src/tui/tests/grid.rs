//! Tests of the Mixer's grid, and of making a slider from words.

use super::fixtures::{finished_reply, frame, planned, press, receive, screen, send, training};
use crate::{
    config::{Experiment, MixEntry, Selector, SliderSentences},
    engine::protocol::{Command, Event, Grid, GridCell, GridRow, Launch, Phase, RunView},
    tui::{
        message::{Effect, Message},
        state::State,
    },
};

const MORE: &str = "Answer in one short sentence.";
const LESS: &str = "Answer at length, with every detail.";

fn sentences() -> SliderSentences {
    SliderSentences { more: MORE.into(), less: Some(LESS.into()) }
}

/// Sends the grid that the state asks for, with replies that get shorter as the scale rises.
fn fill_grid(state: &mut State, scales: &[f64]) {
    let examples = [
        ("Why is the sky blue?", "Air scatters blue light more than red, so blue reaches you from every side. "),
        ("Suggest a name for a bakery.", "How about The Early Crumb? It is short, and it sounds warm. "),
        ("How do I boil an egg?", "Lower it into boiling water, wait eight minutes, and then cool it. "),
    ];

    let mut rows = Vec::new();
    for (prompt, sentence) in examples {
        let mut cells = Vec::new();
        for scale in scales {
            let text = sentence.repeat((3.0 - 2.0 * scale) as usize);
            cells.push(GridCell { reply: finished_reply(&text), tokens: text.len() / 4 });
        }
        rows.push(GridRow { prompt: prompt.into(), cells });
    }
    rows[0].cells[0].reply.is_cut = true;

    let state_hash = state.mixer_state.grid_hash().unwrap();
    let grid = Grid { state_hash, page: 0, pages: 14, scales: scales.into(), rows, failure: None };
    receive(state, Event::Grid(grid.into()));
}

/// The Mixer, with no run, and with a slider from words as its first adapter.
fn with_slider() -> State {
    let mut state = training();
    state.worker.run = None;
    state.worker.adapters[0].sentences = Some(sentences());
    press(&mut state, "2");
    state
}

fn launches(effects: Vec<Effect>) -> Vec<Launch> {
    let mut launches = Vec::new();
    for effect in effects {
        if let Effect::Send(Command::Launch(launch)) = effect {
            launches.push(launch);
        }
    }
    launches
}

#[test]
fn a_slider_shows_its_sentences_and_its_grid_at_any_size() {
    let mut state = with_slider();
    let mut all = screen(&state, (80, 24));

    press(&mut state, "v");
    fill_grid(&mut state, &[-1.0, -0.5, 0.0, 0.5, 1.0]);
    all += &screen(&state, (80, 24));
    all += &screen(&state, (140, 36));

    press(&mut state, &format!("n{MORE}\n{LESS}\n"));
    fill_grid(&mut state, &[-1.0, 0.0, 1.0]);
    all += &screen(&state, (80, 24));
    insta::assert_snapshot!("grid", all);

    for keys in ["", "\x1bv"] {
        press(&mut state, keys);
        fill_grid(&mut state, &[-1.0, -0.5, 0.0, 0.5, 1.0]);
        for height in 0..16 {
            frame(&state, (3 * height, height));
            frame(&state, (80, height));
        }
    }
}

#[test]
fn the_grid_outlasts_a_move_of_its_own_slider_and_nothing_else() {
    let mut state = with_slider();
    press(&mut state, "v");
    for (keys, is_kept) in [("H", true), ("]", false), ("ihello\n", false)] {
        fill_grid(&mut state, &[0.0, 1.0]);
        press(&mut state, keys);
        assert_eq!(screen(&state, (80, 24)).contains("sky blue"), is_kept, "after {keys}");
    }

    press(&mut state, "m");
    assert!(screen(&state, (80, 24)).contains("turned off"));
}

#[test]
fn sentences_can_be_reworded_and_are_trained_only_on_a_yes() {
    let mut state = planned();
    assert_eq!(launches(press(&mut state, "2yn\n")), []);
    assert!(screen(&state, (80, 24)).contains("type a sentence"));

    assert_eq!(launches(press(&mut state, "Be brief\n\n")), []);
    assert_eq!(state.tried_sentences(), Some(&SliderSentences { more: "Be brief".into(), less: None }));

    let reworded = SliderSentences { more: "Be brief.".into(), less: Some("Say more.".into()) };
    assert_eq!(launches(press(&mut state, "n.\nSay more.\ny")), [Launch::Slider(reworded)]);
    assert!(state.mixer_state.grid.is_some() && state.tried_sentences().is_none());
}

#[test]
fn a_new_slider_stops_no_run_and_takes_no_edit_of_the_experiment() {
    let mut state = training();
    press(&mut state, "2n");
    assert!(state.dialogs.is_empty());

    let mut state = planned();
    let file = state.experiment.root.join("sliders/brief/train.yaml");
    let text = "base_model: owner/tiny\nobjective: slider\nslider: {more: Be brief.}";
    let running = Experiment::of_text(&file, text.into()).unwrap();
    receive(&mut state, Event::Run(RunView::new("/runs/brief".into(), Phase::Training, 1, 32).into()));
    receive(&mut state, Event::RunConfig { experiment: running.into(), steps_per_epoch: 32 });
    assert_eq!(state.pending_changes(), []);

    let edited = state.experiment.with("learning_rate", "0.5").unwrap();
    let effects = send(&mut state, Message::ConfigLoaded(Ok(edited).into()));
    assert!(matches!(&effects[..], [Effect::Send(Command::Configure { live, .. })] if live.is_empty()));
}

#[test]
fn fusing_is_offered_only_when_an_adapter_is_clearly_better_alone() {
    let mut state = with_slider();
    assert_eq!(press(&mut state, "F"), []);

    // The base model's loss is 2.08, and the mix's 0.24.
    for (loss_alone, is_offered) in [(0.22, false), (0.1, true)] {
        state.worker.sets[0].losses_alone = vec![("formal".into(), 3.0), ("tidy".into(), loss_alone)];
        assert_eq!(screen(&state, (80, 24)).contains("the others spoil tidy on val: F fuses"), is_offered);
    }

    state.mixer_state.mix.adapters["formal"].muted = false;
    assert!(!screen(&state, (80, 24)).contains("F fuses"));
    assert_eq!(press(&mut state, "F"), [Effect::Fuse(state.mixer_state.mix.clone().into())]);
}

#[test]
fn a_new_runs_adapter_is_selected_when_it_joins_the_mix() {
    let mut state = with_slider();
    press(&mut state, "jj");

    let mut shared = state.mixer_state.clone();
    shared.author += 1;
    shared.mix.adapters.shift_insert(0, "fused".into(), MixEntry::new("/runs/fused"));
    receive(&mut state, Event::MixerState(shared.into()));
    assert_eq!(state.mixer_state.slider, Some(Selector::adapter("fused")));
}
