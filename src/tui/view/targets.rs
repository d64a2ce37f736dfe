//! Draws the Targets view: each module that an adapter changes, with its scale, the size of its update and its
//! gradient.

use std::path::Path;

use indexmap::IndexSet;
use ratatui::layout::{
    Constraint::{Fill, Length},
    Layout, Rect,
};

use super::layout::{NO_MATCH, columns, headings, search_note, table_area, waiting};
use crate::{
    adapter::Globs,
    engine::views::{AdapterView, TargetView},
    text::{count, display_path, figure, list, plural},
    tui::{
        rows::targets::{TargetRow, rows},
        state::State,
        theme::Role,
        widget::{Painter, below, slider},
    },
};

/// The depths in the tree of an adapter's row and of a target's. A layer's is between them.
const ADAPTER_DEPTH: usize = 0;
const TARGET_DEPTH: usize = 2;

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let [upper, lower] = Layout::vertical([Fill(1), Length(4)]).areas(area);
    let rows = rows(state);

    table(painter, upper, state, &rows);
    if let Some(row) = rows.get(state.list().cursor) {
        selected_row(painter, lower, state, row);
    }
}

fn table(painter: &mut Painter, area: Rect, state: &State, rows: &[TargetRow]) {
    let inside = painter.pane(area, "Modules that each adapter changes", search_note(painter, state));
    if rows.is_empty() {
        if state.worker.model.is_some() && state.experiment.train_file().is_none() {
            painter.placeholder(inside, "There is no adapter yet.\nPress `2`, and then `o`, to add one.");
        } else {
            waiting(painter, inside, state, "adapters");
        }
        return;
    }
    let has_only_adapter_rows = rows.iter().all(|row| row.tree_row.depth == ADAPTER_DEPTH);
    if !state.list().filter.is_empty() && has_only_adapter_rows {
        painter.placeholder(below(inside, rows.len() + 1), NO_MATCH);
    }

    let widths = Widths::within(inside.width);
    let names = ["target", "kind", "  r", "initial", "  slider", " scale", "‖ΔW‖/‖W‖", "gradient"];
    headings(painter, table_area(inside), widths.of_columns(), names);

    let entries = state.mixer_state.mix.adapters.values();
    let globs = entries.map(|entry| Globs::new(&entry.scales).ok()).collect();
    let table = Table { state, widths, globs };
    let cursor = state.list().cursor;
    painter.list(below(inside, 1), state.list(), rows.len(), |painter, index, line| {
        table.draw_row(painter, line, &rows[index], index == cursor);
    });
}

/// The widths that depend on that of the window. What a narrow window leaves out is in the pane below, for the selected
/// row.
struct Widths {
    kind: u16,
    /// The width of the `initial` column, which has the scale that a target's slider is relative to.
    anchor: u16,
    /// The width of a slider's track.
    track: u16,
    /// The width of the size of the update, and that of the gradient.
    norm: u16,
    /// Whether those two have room for a bar beside their number.
    has_bars: bool,
}

impl Widths {
    fn within(width: u16) -> Self {
        if width >= 116 {
            Self { kind: 17, anchor: 7, track: 13, norm: 16, has_bars: true }
        } else if width >= 96 {
            Self { kind: 17, anchor: 7, track: 7, norm: 8, has_bars: false }
        } else {
            Self { kind: 0, anchor: 0, track: 10, norm: 8, has_bars: false }
        }
    }

    /// In the order of the headings. The first takes the spare room, and any other of width 0 is hidden.
    fn of_columns(&self) -> [u16; 8] {
        [0, self.kind, 3, self.anchor, self.track + slider::VALUE_WIDTH, 6, self.norm, self.norm]
    }
}

/// What the rows of the table have in common.
struct Table<'a> {
    state: &'a State,
    widths: Widths,
    /// The globs of each adapter, in the order of the mix, if they are valid.
    globs: Vec<Option<Globs<'a>>>,
}

impl Table<'_> {
    fn draw_row(&self, painter: &mut Painter, line: Rect, row: &TargetRow, is_selected: bool) {
        let [name_cell, kind_cell, rank_cell, anchor_cell, slider_cell, scale_cell, size_cell, gradient_cell] =
            columns(table_area(line), self.widths.of_columns());
        let TargetRow { tree_row, label, adapter, .. } = row;

        let name_role = if tree_row.depth == ADAPTER_DEPTH && !is_selected { Role::Title } else { Role::Text };
        painter.line(name_cell, [painter.span(Role::Quiet, tree_row.prefix()), painter.span(name_role, label)]);

        if let Some(selector) = &tree_row.slider {
            let mix = &self.state.mixer_state.mix;
            let is_applied = mix.adapters.get(&adapter.name).is_some_and(|entry| mix.is_applied(entry));
            slider::draw(painter, slider_cell, self.widths.track, selector, mix.value(selector), is_applied);
        }
        self.draw_mean_norm(painter, size_cell, Role::Second, update_sizes(self.state, adapter), row);
        self.draw_mean_norm(painter, gradient_cell, Role::Third, gradients(self.state, adapter), row);

        // A row that stands for several targets shows what they have in common.
        let [target, others @ ..] = row.targets() else { return };
        let has_one_kind = others.iter().all(|other| other.kind == target.kind);
        let kind = if has_one_kind { target.kind.name() } else { "several" };
        painter.text(kind_cell, Role::Quiet, kind);
        if let Some(rank) = target.rank
            && others.iter().all(|other| other.rank == target.rank)
        {
            painter.right_aligned_text(rank_cell, Role::Text, rank);
        }
        if tree_row.depth < TARGET_DEPTH {
            return;
        }

        // A target whose initial scale is 0 has no anchor, and no slider changes it.
        let Some(anchor) = target.anchor else {
            let rest_of_line = Rect { width: line.right() - scale_cell.x, ..scale_cell };
            painter.text(rest_of_line, Role::Warning, TargetView::SKIPPED);
            return;
        };
        painter.right_aligned_text(anchor_cell, Role::Quiet, slider::format_value(anchor.into()));
        // `own_scale` is the factor on the target's weight change when its sliders are at 1.
        // Adding 0 turns -0 into 0.
        let scale = self.mix_factor(adapter, target) * f64::from(target.own_scale) + 0.0;
        painter.right_aligned_text(scale_cell, Role::Text, slider::format_value(scale));
    }

    /// Draws the mean norm of a row's targets. `norms` has one for each of the adapter's targets, and the largest of
    /// them fills the bar.
    fn draw_mean_norm(&self, painter: &mut Painter, cell: Rect, role: Role, norms: &[f32], row: &TargetRow) {
        let Some(row_norms) = norms.get(row.span.clone()) else { return };
        if row_norms.is_empty() {
            return;
        }

        let mean = row_norms.iter().sum::<f32>() / row_norms.len() as f32;
        let bar_area = painter.right_aligned_text(cell, Role::Quiet, format_args!("{:>6}", figure(mean.into())));
        if self.widths.has_bars {
            let largest = norms.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
            painter.line(bar_area, painter.bar(role, (mean / largest).into(), bar_area.width));
        }
    }

    /// The factor that the mix puts on a target. It is 1 for an adapter that is not in the mix.
    /// A planned adapter is the one that a run would train, and has no values yet.
    fn mix_factor(&self, adapter: &AdapterView, target: &TargetView) -> f64 {
        if adapter.is_planned() {
            return 1.0;
        }
        let mix = &self.state.mixer_state.mix;
        let Some((index, _, entry)) = mix.adapters.get_full(&adapter.name) else { return 1.0 };

        let applied_factor = if mix.is_applied(entry) { 1.0 } else { 0.0 };
        let glob_factor = self.globs[index].as_ref().map_or(1.0, |globs| globs.factor(&target.path));
        applied_factor * entry.scale * glob_factor
    }
}

/// Draws the lower pane: the figures of the selected row, and what its kinds of target mean.
fn selected_row(painter: &mut Painter, area: Rect, state: &State, row: &TargetRow) {
    let single_target = match row.targets() {
        [target] if row.tree_row.depth == TARGET_DEPTH => Some(target),
        _ => None,
    };
    let title = single_target.map_or(&row.label, |target| &target.path);
    let inside = painter.pane(area, title, Vec::new());

    let facts = match single_target {
        Some(_) => target_facts(state, row.adapter, row.span.start),
        None => group_facts(row),
    };
    painter.text(inside, Role::Text, facts);

    let kinds: IndexSet<_> = row.targets().iter().map(|target| target.kind).collect();
    let meanings = kinds.iter().map(|kind| format!("{} means that {}", kind.name(), kind.meaning()));
    painter.text(below(inside, 1), Role::Quiet, list(meanings));
}

/// The initial setting, the size of the update and the gradient of the adapter's `index`-th target.
fn target_facts(state: &State, adapter: &AdapterView, index: usize) -> String {
    let mut facts = match adapter.targets[index].anchor {
        Some(anchor) => format!("initial setting {anchor}"),
        None => TargetView::SKIPPED.into(),
    };
    if let Some(&size) = update_sizes(state, adapter).get(index) {
        facts += &format!(" · size of change ‖ΔW‖/‖W‖ {}", figure(size.into()));
    }
    if let Some(&norm) = gradients(state, adapter).get(index) {
        facts += &format!(" · gradient norm {}", figure(norm.into()));
    }
    facts
}

/// The method and the number of modules of a layer or an adapter, and for an adapter its size and where it is from.
fn group_facts(row: &TargetRow) -> String {
    let adapter = row.adapter;
    let mut facts = format!("{} · {}", adapter.method, plural(row.targets().len(), "module"));
    if row.tree_row.depth == ADAPTER_DEPTH {
        let place = if adapter.is_planned() { "not trained yet".into() } else { display_path(adapter.path.as_ref()) };
        facts += &format!(" · {} parameters · {place}", count(adapter.parameters));
    }
    facts
}

/// ‖ΔW‖/‖W‖ for each of the adapter's targets. It is empty until the worker has measured them.
fn update_sizes<'a>(state: &'a State, adapter: &AdapterView) -> &'a [f32] {
    if adapter.is_planned() {
        return &[];
    }
    match state.worker.sizes.iter().find(|(name, _)| *name == adapter.name) {
        Some((_, sizes)) => sizes,
        None => &[],
    }
}

/// The gradient norm of each of the adapter's targets. It is empty unless the worker's run trains this adapter.
fn gradients<'a>(state: &'a State, adapter: &AdapterView) -> &'a [f32] {
    let is_trained_here = state.worker.run.as_ref().is_some_and(|run| run.folder == Path::new(&adapter.path));
    if is_trained_here { &state.worker.diagnostics.grad_norms } else { &[] }
}
