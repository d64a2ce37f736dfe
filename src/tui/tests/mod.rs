//! Tests of the workbench without a worker. They build a state, send it keys and events, and check the screen and the
//! effects.

mod chat;
mod fixtures;
mod grid;
mod mixer;
mod released_keys;
mod reply_parts;

use std::{io::Read, path::Path};

use fixtures::{curves, frame, opened, planned, press, screen, send, training};
use ratatui::style::Color;

use super::{
    Theme,
    action::View,
    bindings::{BINDINGS, lookup},
    message::{Effect, Message},
    runtime::terminal::Screen,
    state::State,
    theme::{BUILT_IN_THEMES, ColourDepth, Role},
};
use crate::{config::Setting, engine::protocol::Command, error::Result, testing::assert_generated};

/// The screens of all the views, one after another.
fn every_view(state: &mut State, size: (u16, u16)) -> String {
    let mut all = String::new();
    for view in View::ALL {
        state.view = view;
        all += &screen(state, size);
    }
    all
}

#[test]
fn each_view_looks_as_it_should_small_and_large() {
    let mut state = training();
    let all = every_view(&mut state, (80, 24));
    insta::assert_snapshot!("training_80x24", all);

    let all = every_view(&mut state, (140, 36));
    insta::assert_snapshot!("training_140x36", all);

    let all = every_view(&mut planned(), (80, 24));
    insta::assert_snapshot!("empty_80x24", all);
}

#[test]
fn the_runs_view_says_when_runs_have_other_data_and_takes_a_missing_key_for_its_default() {
    let mut state = training();
    state.view = View::Runs;
    let runs = state.runs.as_mut().unwrap();
    runs[1].record.settings = runs[0].record.settings.clone();
    runs[0].record.settings.insert("train_on_inputs".into(), false.into());
    assert!(screen(&state, (200, 36)).contains("Their configs and their data are the same."));

    state.runs.as_mut().unwrap()[0].record.data_hash = "abcdef0123".into();
    let shown = screen(&state, (200, 36));
    assert!(shown.contains("cannot be compared: they are scored on different rows"), "{shown}");
    assert!(shown.contains("data_dir contents=abcdef") && shown.contains("[2]"), "{shown}");
}

#[test]
fn the_train_view_shows_how_evenly_experts_are_used() {
    let mut state = training();
    state.view = View::Train;
    assert!(!screen(&state, (80, 24)).contains("experts"));

    state.worker.diagnostics.expert_loads = vec![vec![5, 5, 5, 5], vec![10, 10, 0, 0]];
    let shown = screen(&state, (80, 24));
    assert!(shown.contains("75% even"), "{shown}");
    assert!(shown.contains("busiest 2.0× the mean  ·  2 of 8 unused"), "{shown}");

    state.worker.diagnostics.expert_loads = vec![vec![1, 2]; 200];
    for height in 0..40 {
        frame(&state, (3 * height, height));
    }
}

#[test]
fn every_size_from_nothing_draws_every_view_and_dialog() {
    let sides: Vec<u16> = (0..14).chain([21, 40, 79, 117]).collect();
    let mut sizes = Vec::new();
    for &width in &sides {
        for &height in &sides {
            sizes.push((width, height));
        }
    }
    sizes.push((1000, 60));

    let mut states = [opened(), training()];
    for keys in ["1", "2", "3", "4", "5", "6", "7", "8", "9", "9c", "Q", "?", ":", "q", "2=東", "3/"] {
        for state in &mut states {
            press(state, &format!("\x1b{keys}"));
            for &size in &sizes {
                assert_eq!(frame(state, size).area.as_size(), size.into());
            }
        }
    }
}

#[test]
fn an_edit_that_would_remove_checkpoints_asks_first() {
    let mut state = training();
    let edited = state.experiment.with("save_total_limit", "1").unwrap();
    let effects = send(&mut state, Message::ConfigLoaded(Ok(edited).into()));
    assert!(matches!(&effects[..], [Effect::Send(Command::Configure { live, .. })] if live.is_empty()));

    let edit = Command::Edit(vec![Setting::new("save_total_limit", 1)]);
    assert_eq!(press(&mut state, "y"), [Effect::Send(edit)]);
}

#[test]
fn a_long_run_keeps_few_points_and_their_shape() {
    let points = curves(200_000).loss.points();
    assert!((512..=1025).contains(&points.len()));
    for pair in points.windows(2) {
        let (step, loss) = pair[0];
        let (next_step, next_loss) = pair[1];
        assert!(step < next_step);
        assert!(loss > next_loss);
    }
}

/// Writes a theme's file, and loads it.
fn load_theme(file: &Path, text: &str) -> Result<Theme> {
    std::fs::write(file, text).unwrap();
    Theme::load_for(file.to_str().unwrap(), ColourDepth::True)
}

#[test]
fn themes_load_inherit_and_reduce() {
    for (name, _) in BUILT_IN_THEMES {
        let colourless = Theme::load_for(name, ColourDepth::None).unwrap();
        let sixteen = Theme::load_for(name, ColourDepth::Sixteen).unwrap();
        for role in [Role::Text, Role::Accent, Role::Error] {
            assert_eq!(colourless[role].fg, None);
            assert!(!matches!(sixteen[role].fg, Some(Color::Rgb(..) | Color::Indexed(16..))));
        }
    }

    let file = tempfile::NamedTempFile::new().unwrap();
    let heir = load_theme(file.path(), "inherits: dark\nstyles: {key: {fg: 208}}").unwrap();
    let dark = Theme::load_for("dark", ColourDepth::True).unwrap();
    assert_eq!(heir[Role::Key].fg, Some(Color::Indexed(208)));
    assert_eq!(heir[Role::Good], dark[Role::Good]);

    let error = load_theme(file.path(), "styles:\n  key: {fg: rde}").unwrap_err();
    assert!(error.to_string().contains(":2: `styles.key.fg`: `rde` is not a colour"));

    let mut state = training();
    state.theme = Theme::load_for("mono", ColourDepth::True).unwrap();
    for keys in ["1", "2", "3", "4", "6", "7", "?"] {
        press(&mut state, keys);
        let shown = screen(&state, (140, 60));
        assert!(shown.is_ascii(), "{shown}");
    }
}

#[test]
fn every_key_can_be_reached_and_the_manual_lists_it() {
    let mut table = "| where | keys | does |\n| --- | --- | --- |\n".to_owned();
    for binding in BINDINGS {
        for &(key, action) in binding.keys {
            let is_reached = View::ALL.into_iter().any(|view| lookup(key, view) == Some(action));
            assert!(key.is_empty() || is_reached, "{}", binding.help);
        }

        let quoted: Vec<_> = binding.label().split_whitespace().map(|key| format!("`{key}`")).collect();
        let keys = if quoted.is_empty() { "in the palette".into() } else { quoted.join(" ") };
        table += &format!("| {} | {keys} | {} |\n", binding.scope.name(), binding.help);
    }
    assert_generated("docs/keys.md", "keys", &table);
}

/// Runs itself again in a pseudo-terminal, where it takes the screen and panics.
#[test]
fn a_panic_gives_the_terminal_back_before_it_speaks() {
    const INSIDE: &str = "LORADECK_TEST_INSIDE_PTY";
    if std::env::var_os(INSIDE).is_some() {
        let _screen = Screen::open(|_| {}).unwrap();
        panic!("on purpose");
    }

    let mut command = portable_pty::CommandBuilder::new(std::env::current_exe().unwrap());
    command.args(["a_panic_gives_the_terminal_back", "--nocapture"]);
    command.env(INSIDE, "1");
    let pair = portable_pty::native_pty_system().openpty(Default::default()).unwrap();
    let mut child = pair.slave.spawn_command(command).unwrap();
    drop(pair.slave);

    let mut written = Vec::new();
    // The read ends in an error when the other side closes.
    let _ = pair.master.try_clone_reader().unwrap().read_to_end(&mut written);
    let written = String::from_utf8_lossy(&written);

    let taken = written.find("\x1b[?1049h").unwrap();
    let given_back = written.find("\x1b[?1049l").unwrap();
    let said = written.find("on purpose").unwrap();
    assert!(taken < given_back);
    assert!(given_back < said);
    assert!(written[said..].contains("\r\n"));
    assert!(!child.wait().unwrap().success());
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
    let shown = screen(&state, (80, 24));
    assert!(shown.contains("▌learning_rate"));
    assert!(!shown.contains("base_model"));
    let Some(Effect::OpenEditor { selected, .. }) = effects.last() else { panic!("{effects:?}") };
    assert_eq!(selected.line, Some(3));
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
