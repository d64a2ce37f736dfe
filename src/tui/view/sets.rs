//! Draws the Mixer's table of sets, which has each figure of the base model beside the mix's.

use ratatui::{layout::Rect, text::Span};

use crate::{
    engine::protocol::{MixFigures, Phase, SetFigures},
    eval::{Direction, Measure, Observed, Quantity},
    text::figure,
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, Spans, chart::CurveLabel, row, text::width},
    },
};

/// The lines of the pane that have no set: the headings, and the border.
const FRAME_HEIGHT: u16 = 3;
const COLUMN_GAP: usize = 2;
/// A longer name is cut before the figures become more terse.
const NAME_WIDTH: usize = 12;
/// The cells that are kept for a value, so that the columns stay still while the values come in.
const VALUE_WIDTH: usize = 5;

/// How much a cell says. The table takes the first of these at which it fits.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    Spaced,
    Tight,
    MixOnly,
}

/// One quantity's column, with a cell for each set.
struct Column {
    quantity: Quantity,
    cells: Vec<Spans>,
    width: usize,
}

/// The lines that the pane needs, which are none if there is no set.
pub fn height(state: &State) -> u16 {
    match state.worker.sets.len() {
        0 => 0,
        count => count.min(u8::MAX.into()) as u16 + FRAME_HEIGHT,
    }
}

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let sets = &state.worker.sets;
    let is_training = state.active_run().is_some_and(|run| run.phase != Phase::Paused);
    let most_rows = sets.iter().map(|set| set.rows).max().unwrap_or(0);
    let up_to = if sets.iter().all(|set| set.rows == most_rows) { "" } else { "up to " };
    let note = if is_training { "when paused".into() } else { format!("base → mix, on {up_to}{most_rows} rows") };
    let inside = painter.pane(area, "Sets", vec![painter.span(Role::Quiet, note)]);

    let names: Vec<_> = sets.iter().enumerate().map(|(index, set)| name_cell(painter, state, set, index)).collect();
    let longest_name = names.iter().map(|name| width(name)).max().unwrap_or(0);
    let columns =
        fitting_columns(painter, state, usize::from(inside.width).saturating_sub(longest_name.min(NAME_WIDTH)));
    let name_width = usize::from(inside.width).saturating_sub(total_width(&columns)).min(longest_name.max(NAME_WIDTH));

    // The general prompts are last, and keep their line if not every set has one.
    let mut shown: Vec<_> = (0..sets.len()).collect();
    let lines = usize::from(inside.height.saturating_sub(1));
    if (1..sets.len()).contains(&lines) {
        shown.drain(lines - 1..sets.len() - 1);
    }

    let mut headings = Vec::new();
    for column in &columns {
        let role = if column.quantity == state.charted_quantity() { Role::Accent } else { Role::Quiet };
        headings.push(vec![painter.span(role, column.quantity)]);
    }
    table_line(painter, row(inside, 0), name_width, &columns, Vec::new(), headings);
    for (place, &index) in shown.iter().enumerate() {
        let line = row(inside, place + 1);
        let mut name = names[index].clone();
        if let Some(failure) = &sets[index].failure {
            name.push(painter.span(Role::Error, format_args!(": {failure}")));
            painter.line(line, name);
            continue;
        }
        let cells = columns.iter().map(|column| column.cells[index].clone()).collect();
        table_line(painter, line, name_width, &columns, name, cells);
    }

    // The footnotes are written over the pane's bottom border.
    let bottom_edge = Rect { y: inside.bottom(), height: area.height.min(1), ..inside };
    let notes = footnotes(painter, state, sets.len() - shown.len());
    painter.right_aligned(bottom_edge, painter.on_border(notes));
}

fn table_line(
    painter: &mut Painter,
    line: Rect,
    name_width: usize,
    columns: &[Column],
    name: Spans,
    cells: Vec<Spans>,
) {
    let mut place = Rect { width: name_width as u16, ..line };
    painter.line(place, name);
    for (column, cell) in columns.iter().zip(cells) {
        place = Rect { x: place.right().saturating_add(COLUMN_GAP as u16), width: column.width as u16, ..line };
        painter.line(place.intersection(line), cell);
    }
}

/// A set's letter and name, and its weight in tuning unless that is 1.
fn name_cell(painter: &Painter, state: &State, set: &SetFigures, index: usize) -> Spans {
    let CurveLabel { letter, role } = CurveLabel::nth(index);
    let mut spans = vec![painter.span(role, format_args!("{letter} "))];
    if set.is_trained_on {
        spans.push(painter.span(Role::Warning, format_args!("*{}", set.name)));
    } else {
        spans.push(painter.span(Role::Text, &set.name));
    }

    let weight = state.mixer_state.mix.weight(&set.name);
    if weight != 1.0 && !set.is_general {
        spans.push(painter.span(Role::Quiet, format_args!(" ×{weight}")));
    }
    spans
}

fn total_width(columns: &[Column]) -> usize {
    columns.iter().map(|column| COLUMN_GAP + column.width).sum()
}

/// The columns with the most detail that fits in a width.
fn fitting_columns(painter: &Painter, state: &State, room: usize) -> Vec<Column> {
    for detail in [Detail::Spaced, Detail::Tight] {
        let columns = columns(painter, state, detail);
        if total_width(&columns) <= room {
            return columns;
        }
    }
    columns(painter, state, Detail::MixOnly)
}

/// A column for each quantity that any set has.
fn columns(painter: &Painter, state: &State, detail: Detail) -> Vec<Column> {
    let mut columns = Vec::new();
    for quantity in state.measured_quantities() {
        let cells: Vec<_> = state.worker.sets.iter().map(|set| cell(painter, state, set, quantity, detail)).collect();
        let width = cells.iter().map(|cell| width(cell)).fold(quantity.name().len(), usize::max);
        columns.push(Column { quantity, cells, width });
    }
    columns
}

/// A cell such as `accuracy 0.125 → 0.875`.
fn cell(painter: &Painter, state: &State, set: &SetFigures, quantity: Quantity, detail: Detail) -> Spans {
    if !set.quantities.contains(&quantity) {
        return Vec::new();
    }
    let unknown = MixFigures::default();
    let of_mix = state.figures_of_mix(set).unwrap_or(&unknown);
    let is_held_back = quantity == Quantity::Reward && (set.awaits_program || set.reward_failure.is_some());
    if is_held_back && !of_mix.measured.contains(&quantity) {
        return vec![painter.span(Role::Quiet, '-')];
    }

    let mut spans = Vec::new();
    if quantity == Quantity::Metric {
        let name_of = |set: &SetFigures| set.metric.as_ref().map(Measure::to_string).unwrap_or_default();
        let longest = state.worker.sets.iter().map(|set| name_of(set).len()).max().unwrap_or(0);
        spans.push(painter.span(Role::Quiet, format_args!("{:<longest$} ", name_of(set))));
    }
    // The base model's drift is 0.
    if quantity != Quantity::Drift && detail != Detail::MixOnly {
        let arrow = if detail == Detail::Spaced { " → " } else { "→" };
        let base = value_text(set, &set.base, quantity);
        spans.push(painter.span(Role::Quiet, format_args!("{base:>VALUE_WIDTH$}{arrow}")));
    }

    let role = if is_worse(of_mix, &set.base, quantity) { Role::Warning } else { Role::Title };
    spans.push(painter.span(role, format_args!("{:<VALUE_WIDTH$}", value_text(set, of_mix, quantity))));
    spans
}

fn is_worse(mix: &MixFigures, base: &MixFigures, quantity: Quantity) -> bool {
    let (Some(mix), Some(base)) = (mix.values.value(quantity), base.values.value(quantity)) else {
        return false;
    };
    match quantity.direction() {
        // Any adapter has some drift.
        Direction::Lower => mix > base && quantity != Quantity::Drift,
        Direction::Higher => mix < base,
        Direction::Neither => false,
    }
}

/// A value, an ellipsis while it is to come, or a dash if there will be none.
fn value_text(set: &SetFigures, figures: &MixFigures, quantity: Quantity) -> String {
    let Some(Observed { value, cut_replies, .. }) = figures.values.get(quantity) else {
        return if figures.measured.contains(&quantity) { "-" } else { "…" }.into();
    };

    match (quantity, &set.metric) {
        (Quantity::Length, _) if cut_replies > 0 => format!("≥{value:.0}"),
        (Quantity::Length, _) => Measure::Length.format(value),
        (Quantity::Metric, Some(metric)) => metric.format(value),
        (Quantity::Drift, _) if value < 10.0 => format!("{value:.3}"),
        _ => figure(value),
    }
}

/// Offers to fuse the adapters, if one of them does clearly better on a set without the others.
fn fusion_offer(painter: &Painter, state: &State) -> Option<Spans> {
    for set in &state.worker.sets {
        if state.figures_of_mix(set).is_some()
            && let Some(adapter) = set.spoilt_adapter()
        {
            let mut spans =
                vec![painter.span(Role::Warning, format_args!("the others spoil {adapter} on {}: ", set.name))];
            spans.extend(painter.with_keys(Role::Warning, "`F` fuses them into one"));
            return Some(spans);
        }
    }
    None
}

/// What the table's signs mean, and what it lacks. `hidden_sets` is how many sets have no line.
fn footnotes(painter: &Painter, state: &State, hidden_sets: usize) -> Spans {
    let sets = &state.worker.sets;
    if let Some(failure) = sets.iter().find_map(|set| set.reward_failure.as_ref()) {
        return vec![painter.span(Role::Error, format_args!(" {failure} "))];
    }

    let mut notes = Vec::new();
    notes.extend(fusion_offer(painter, state));
    if sets.iter().any(|set| set.awaits_program) {
        notes.push(painter.with_keys(Role::Quiet, "`P` runs the reward program"));
    }
    if sets.iter().any(|set| set.is_trained_on) {
        notes.push(vec![painter.span(Role::Warning, "* has rows that were trained on")]);
    }
    let is_cut =
        |figures: &MixFigures| figures.values.get(Quantity::Length).is_some_and(|length| length.cut_replies > 0);
    if sets.iter().any(|set| is_cut(&set.base) || state.figures_of_mix(set).is_some_and(is_cut)) {
        notes.push(vec![painter.span(Role::Quiet, "≥ some replies were cut")]);
    }
    if hidden_sets > 0 {
        notes.push(vec![painter.span(Role::Quiet, format_args!("{hidden_sets} more"))]);
    }

    if notes.is_empty() {
        return Vec::new();
    }
    let joined = notes.join(&painter.span(Role::Quiet, " · "));
    [vec![Span::raw(" ")], joined, vec![Span::raw(" ")]].concat()
}
