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
mod grid;
mod group;
mod layout;
mod metrics;
mod mixer;
mod preview;
mod queue;
mod reply;
mod results;
mod runs;
mod scale_curves;
mod sets;
mod small_charts;
mod targets;
mod train;
mod welcome;

use ratatui::{
    buffer::Buffer,
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
};

use super::{action::View, click::ClickTargets, state::State, theme::Role, widget::Painter};

/// Draws a whole frame, and returns its clickable areas.
pub fn draw(state: &State, buffer: &mut Buffer) -> ClickTargets {
    let area = buffer.area;
    buffer.set_style(area, state.theme[Role::Text]);
    let painter = &mut Painter { buffer, theme: &state.theme, click_targets: ClickTargets::new() };

    let banner = chrome::banner(painter, state);
    let banner_height = if banner.is_some() { 1 } else { 0 };
    let [header, tabs, banner_line, body, footer] =
        Layout::vertical([Length(1), Length(1), Length(banner_height), Fill(1), Length(1)]).areas(area);

    chrome::header(painter, header, state);
    chrome::tabs(painter, tabs, state);
    if let Some(banner) = banner {
        banner.draw(painter, banner_line);
    }
    draw_view(painter, body, state);
    if let Some(dialog) = state.dialogs.front() {
        dialog::draw(painter, body, footer, dialog, state);
    } else if state.view == View::Chat && chat::is_editing(state) {
        chat::editor_keys(painter, footer, state);
    } else {
        chrome::footer(painter, footer, state);
    }

    let click_targets = std::mem::take(&mut painter.click_targets);
    state.theme.apply_ascii_fallback(buffer);
    click_targets
}

fn draw_view(painter: &mut Painter, area: Rect, state: &State) {
    match state.view {
        View::Train => train::draw(painter, area, state),
        View::Mixer => mixer::draw(painter, area, state),
        View::Graph => graph::draw(painter, area, state),
        View::Targets => targets::draw(painter, area, state),
        View::Data => data::draw(painter, area, state),
        View::Runs => runs::draw(painter, area, state),
        View::Chat => chat::draw(painter, area, state),
        View::Results => results::draw(painter, area, state),
        View::Config => config::draw(painter, area, state),
    }
}
