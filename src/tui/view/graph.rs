//! Draws the Graph view: the graph that the worker executes, with each node's shape, parameters, adapters and share of
//! the time.

use std::{collections::HashMap, time::Duration};

use indexmap::IndexSet;
use ratatui::layout::{
    Constraint::{Fill, Length},
    Layout, Rect,
};

use super::layout::{NO_MATCH, columns, headings, search_note, table_area, waiting};
use crate::{
    graph::{Node, NodeKind, Times, TreeLine},
    random::Key,
    text::{count, figure, list},
    tui::{
        rows::{
            graph::{GraphRow, rows},
            targets::adapters,
        },
        state::State,
        theme::Role,
        widget::{Painter, Spans, below},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let [upper, lower] = Layout::vertical([Fill(1), Length(3)]).areas(area);
    let inside = painter.pane(upper, "Graph", search_note(painter, state));
    let Some(model) = &state.worker.model else {
        waiting(painter, inside, state, "graph");
        return;
    };

    let rows = rows(state);
    let timings = Timings::of(&model.tree, state);
    table(painter, inside, state, &rows, &timings);
    if let Some(selected) = rows.get(state.list().cursor) {
        selected_node(painter, lower, state, &selected.line, &timings);
    }
}

/// The time that the last measured step took in each part of the graph.
struct Timings {
    /// The time of each node, with that of the nodes under it.
    totals: Times,
    /// The time of the whole graph. It is zero until a step has been measured.
    whole: Duration,
}

impl Timings {
    fn of(root: &Node, state: &State) -> Self {
        let self_times: Times = state.worker.diagnostics.times.iter().copied().collect();
        let mut totals = Times::new();
        let root_key = Key::default();
        let whole = root.total(root_key, &self_times, &mut totals);
        Self { totals, whole }
    }

    /// The fraction of the whole that was spent in the nodes that a line stands for.
    fn share(&self, line: &TreeLine) -> f64 {
        let time: Duration = line.keys.iter().filter_map(|key| self.totals.get(key)).sum();
        time.div_duration_f64(self.whole)
    }
}

fn table(painter: &mut Painter, area: Rect, state: &State, rows: &[GraphRow], timings: &Timings) {
    let has_only_root = rows.len() == 1;
    if has_only_root && !state.list().filter.is_empty() {
        // The headings and the root's row take the first two lines.
        painter.placeholder(below(area, 2), NO_MATCH);
    }

    let is_wide = area.width >= 110;
    let shape_width = if is_wide { 13 } else { 11 };
    let training_width = if is_wide { 12 } else { 8 };
    // A narrow table has room only for the percentage, and a wide one for a bar too.
    let time_width = if timings.whole.is_zero() {
        0
    } else if is_wide {
        18
    } else {
        4
    };
    // The first width of 0 takes the spare room, and a later one hides its column.
    let widths = [0, shape_width, 6, training_width, time_width];
    headings(painter, table_area(area), widths, ["module", "shape", "params", "training", "time"]);

    let table = Table { state, timings, methods: methods_by_path(state), widths, is_wide };
    painter.list(below(area, 1), state.list(), rows.len(), |painter, index, line| {
        table.draw_row(painter, line, &rows[index]);
    });
}

/// For each adapted module, the different ways in which it is adapted, such as `LoRA r8`.
fn methods_by_path(state: &State) -> HashMap<&str, Vec<String>> {
    let mut by_path: HashMap<&str, Vec<String>> = HashMap::new();
    for adapter in adapters(state) {
        for target in &adapter.targets {
            let method = match target.rank {
                Some(rank) => format!("{} r{rank}", target.method),
                None => target.method.clone(),
            };
            let methods = by_path.entry(&target.path).or_default();
            if !methods.contains(&method) {
                methods.push(method);
            }
        }
    }
    by_path
}

/// What the rows of the table have in common.
struct Table<'a> {
    state: &'a State,
    timings: &'a Timings,
    /// How each adapted module is adapted, by its path.
    methods: HashMap<&'a str, Vec<String>>,
    widths: [u16; 5],
    is_wide: bool,
}

impl Table<'_> {
    fn draw_row(&self, painter: &mut Painter, line: Rect, row: &GraphRow) {
        let [name_cell, shape_cell, size_cell, training_cell, time_cell] = columns(table_area(line), self.widths);
        let node = row.line.node;
        painter.line(name_cell, self.label(painter, row));

        let mut shape = row.line.shape();
        if !self.is_wide {
            shape = shape.replace(" → ", "→");
        }
        painter.text(shape_cell, Role::Quiet, shape);

        if node.parameters > 0 {
            painter.right_aligned_text(size_cell, Role::Text, count(node.parameters * row.repeats));
        }
        self.draw_training(painter, training_cell, node);

        let share = self.timings.share(&row.line);
        let bar_area = painter.right_aligned_text(time_cell, Role::Quiet, format_args!("{:>3.0}%", 100.0 * share));
        painter.line(bar_area, painter.bar(Role::Third, share, bar_area.width));
    }

    /// Draws how a node is trained, if it is a module.
    fn draw_training(&self, painter: &mut Painter, cell: Rect, node: &Node) {
        let has_parameters = node.parameters > 0;
        if let Some(methods) = node.path.as_deref().and_then(|path| self.methods.get(path)) {
            painter.text(cell, Role::Accent, methods.join(", "));
        } else if has_parameters && node.trained == node.parameters {
            painter.text(cell, Role::Good, "in full");
        } else if has_parameters && node.children.is_empty() {
            painter.text(cell, Role::Quiet, "frozen");
        } else if node.known_kind() == Some(NodeKind::Linear) {
            // A linear module with no parameters of its own uses another module's.
            painter.text(cell, Role::Quiet, "tied");
        }
    }

    /// The first column of a row: guide lines, the node's name, its settings, its wiring and any values measured at it.
    /// The wiring is the tags that the node takes or gives.
    fn label(&self, painter: &Painter, row: &GraphRow) -> Spans {
        let line = &row.line;
        let step_sign = step_sign(line.node);

        let arrow = row.tree_row.arrow().unwrap_or('─');
        let mut spans =
            vec![painter.span(Role::Border, &row.guides), painter.span(Role::Quiet, format_args!("{arrow} "))];
        if let Some(role) = &line.role {
            spans.push(painter.span(Role::Quiet, format_args!("{role}: ")));
        }
        match step_sign {
            Some(sign) => spans.push(painter.span(Role::Third, format_args!("{sign} {}", line.name()))),
            None => spans.push(painter.span(Role::Text, line.name())),
        }
        if row.repeats > 1 {
            spans.push(painter.span(Role::Title, format_args!(" × {}", row.repeats)));
        }

        // A step's settings say what it does, so they come first. A module's come last, and a narrow window omits them.
        let settings = painter.span(Role::Quiet, format_args!("  {}", line.about()));
        let wiring_and_values = self.wiring_and_values(painter, line);
        if step_sign.is_some() {
            spans.push(settings);
            spans.extend(wiring_and_values);
        } else {
            spans.extend(wiring_and_values);
            let is_module = line.node.path.is_some();
            if self.is_wide || !is_module {
                spans.push(settings);
            }
        }
        spans
    }

    fn wiring_and_values(&self, painter: &Painter, line: &TreeLine) -> Spans {
        let mut spans = Vec::new();
        for wire in line.wiring() {
            spans.push(painter.span(Role::Second, format_args!(" {wire}")));
        }
        for measured in &self.state.worker.diagnostics.values {
            if line.holds(measured.node, &measured.tag) {
                spans.push(painter.span(Role::Good, measurement_text(&measured.tag, &measured.figures)));
            }
        }
        spans
    }
}

/// The sign of a node that is a step of the graph's control flow.
fn step_sign(node: &Node) -> Option<char> {
    match node.known_kind()? {
        NodeKind::Also => Some('⊕'),
        NodeKind::Fork => Some('↳'),
        NodeKind::Split => Some('≡'),
        NodeKind::Loop => Some('↻'),
        NodeKind::Switch => Some('◇'),
        NodeKind::Gate => Some('Σ'),
        NodeKind::Map => Some('⋮'),
        _ => None,
    }
}

/// Values that were measured at a node. Those without a tag are the weights of a gate's branches, and the others are
/// root mean squares.
fn measurement_text(tag: &str, values: &[f32]) -> String {
    if tag.is_empty() {
        let weights: Vec<_> = values.iter().map(|value| format!("{value:.2}")).collect();
        format!(" weights {}", weights.join(" "))
    } else {
        let sizes: Vec<_> = values.iter().map(|&value| figure(value.into())).collect();
        format!(" rms {}", sizes.join(" "))
    }
}

/// Draws the lower pane, with what is known of the selected node.
fn selected_node(painter: &mut Painter, area: Rect, state: &State, line: &TreeLine, timings: &Timings) {
    let node = line.node;
    let inside = painter.pane(area, node.path.as_deref().unwrap_or(&line.name()), Vec::new());

    let mut facts = Vec::new();
    let about = line.about();
    if !about.is_empty() {
        facts.push(about);
    }
    if node.parameters > 0 {
        facts.push(format!("{} parameters", count(node.parameters)));
    }
    if node.trained > 0 {
        facts.push(format!("{} trained in full", count(node.trained)));
    }
    let adapter_names = adapters_of(node, state);
    if !adapter_names.is_empty() {
        facts.push(format!("adapted by {}", list(adapter_names)));
    }
    if timings.whole.is_zero() {
        facts.push("times appear during training".into());
    }
    painter.text(inside, Role::Text, facts.join(" · "));
}

/// The names of the adapters that change a node.
fn adapters_of<'a>(node: &Node, state: &'a State) -> IndexSet<&'a str> {
    let mut names = IndexSet::new();
    for adapter in adapters(state) {
        if adapter.targets.iter().any(|target| Some(&target.path) == node.path.as_ref()) {
            names.insert(adapter.name.as_str());
        }
    }
    names
}
