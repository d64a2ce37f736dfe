//! Draws the state into a buffer. Each view has a file, and this one lays out the header, tabs and footer around them.
//!
//! Drawing touches no file, and changes nothing in the state but how far a list is scrolled.

mod chat;
mod chrome;
mod config;
mod data;
mod dialog;
mod experts;
mod graph;
mod group;
mod layout;
mod metrics;
mod mixer;
mod preview;
mod queue;
mod results;
mod runs;
mod sets;
mod small_charts;
mod targets;
mod train;
mod welcome;

use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Layout},
};

use super::{action::View, click::ClickTargets, state::State, theme::Role, widget::Painter};

/// Draws a whole frame, and returns its clickable areas.
pub fn draw(state: &State, buffer: &mut Buffer) -> ClickTargets {
    let area = buffer.area;
    buffer.set_style(area, state.theme[Role::Text]);
    let painter = &mut Painter { buffer, theme: &state.theme, click_targets: ClickTargets::new() };
    let line = Constraint::Length(1);
    let banner = chrome::banner(painter, state);
    let [header, tabs, note, body, footer] =
        Layout::vertical([line, line, Constraint::Length(banner.is_some().into()), Constraint::Fill(1), line])
            .areas(area);
    chrome::header(painter, header, state);
    chrome::tabs(painter, tabs, state);
    if let Some(banner) = banner {
        banner.draw(painter, note);
    }
    match state.view {
        View::Train => train::draw(painter, body, state),
        View::Mixer => mixer::draw(painter, body, state),
        View::Graph => graph::draw(painter, body, state),
        View::Targets => targets::draw(painter, body, state),
        View::Data => data::draw(painter, body, state),
        View::Runs => runs::draw(painter, body, state),
        View::Chat => chat::draw(painter, body, state),
        View::Results => results::draw(painter, body, state),
        View::Config => config::draw(painter, body, state),
    }
    match state.dialogs.front() {
        Some(dialog) => dialog::draw(painter, body, footer, dialog, state),
        None if state.view == View::Chat && chat::is_editing(state) => chat::editor_keys(painter, footer, state),
        None => chrome::footer(painter, footer, state),
    }
    let click_targets = std::mem::take(&mut painter.click_targets);
    state.theme.apply_ascii_fallback(buffer);
    click_targets
}
