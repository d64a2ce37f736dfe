//! Draws the state. Each view has a file, and this one lays out what is around them.

mod chrome;
mod config;
mod data;
mod dialog;
mod evidence;
mod graph;
mod mixer;
mod runs;
mod targets;
mod train;

use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
};

use super::{
    action::{Action, View},
    state::State,
    theme::Role,
    widget::Painter,
};
use crate::config::Selector;

/// Tables stop growing here, so that the eye can follow a row.
const WIDEST: u16 = 124;

/// What a click on each part of the last frame means.
pub type Hits = Vec<(Rect, Hit)>;

#[derive(Clone, Debug, PartialEq)]
pub enum Hit {
    Act(Action),
    Row(usize),
    Track(Selector),
}

pub fn draw(state: &State, buffer: &mut Buffer) -> Hits {
    let area = buffer.area;
    buffer.set_style(area, state.theme[Role::Text]);
    let mut painter = Painter { buffer, theme: &state.theme, hits: Hits::new() };
    let p = &mut painter;
    let line = Constraint::Length(1);
    let banner = chrome::banner(p, state);
    let [header, tabs, note, body, footer] =
        Layout::vertical([line, line, Constraint::Length(banner.is_some().into()), Constraint::Fill(1), line])
            .areas(area);
    chrome::header(p, header, state);
    chrome::tabs(p, tabs, state);
    if let Some(banner) = banner {
        banner.draw(p, note);
    }
    match state.view {
        View::Train => train::draw(p, body, state),
        View::Mixer => mixer::draw(p, body, state),
        View::Graph => graph::draw(p, body, state),
        View::Targets => targets::draw(p, body, state),
        View::Data => data::draw(p, body, state),
        View::Runs => runs::draw(p, body, state),
        View::Config => config::draw(p, body, state),
    }
    match state.dialogs.front() {
        Some(dialog) => dialog::draw(p, body, footer, dialog, state),
        None => chrome::footer(p, footer, state),
    }
    let hits = painter.hits;
    state.theme.finish(buffer);
    hits
}

/// What a view says while the worker has not told it what it shows.
fn waiting(p: &mut Painter, area: Rect, state: &State, what: &str) {
    let text = match state.problem() {
        Some(_) => format!("There is no {what} until the config is mended.\n`7` shows what is wrong."),
        None => format!("Reading the {what}…"),
    };
    p.empty(area, &text);
}

/// Columns of these widths, one cell apart. The one whose width is 0 takes what is left.
fn columns<const N: usize>(area: Rect, widths: [u16; N]) -> [Rect; N] {
    let taken: u16 = widths.iter().map(|width| width + u16::from(*width > 0)).sum();
    let mut x = area.x;
    let mut spare = area.width.saturating_sub(taken);
    widths.map(|width| {
        let width = if width == 0 { std::mem::take(&mut spare) } else { width };
        let column = Rect { x, width, ..area }.intersection(area);
        x += width + u16::from(width > 0);
        column
    })
}
