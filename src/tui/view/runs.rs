//! Every run, with the curves and the differences of those that are compared.

use std::path::{Path, PathBuf};

use ratatui::layout::{Constraint::*, Layout, Rect};

use super::{
    chrome::{phase, status_role},
    columns,
};
use crate::{
    files::file_name,
    text::figure,
    train::folder::{Record, differing},
    tui::{
        rows::runs::{SORTS, sorted},
        state::State,
        theme::Role,
        widget::{
            Painter, below,
            chart::{Chart, Mark, Plot, steps_axis},
            row,
        },
    },
};

const CURVES: [Role; 4] = [Role::First, Role::Second, Role::Third, Role::Fourth];

/// What tells the `index`-th compared run from the others.
fn token(index: usize) -> (char, Role) {
    (char::from(b'A' + (index % 26) as u8), CURVES[index % CURVES.len()])
}

pub fn draw(p: &mut Painter, area: Rect, state: &State) {
    let runs = sorted(state);
    let compared = state.compared();
    let height = (runs.len().min(1000) as u16 + 3).clamp(6, (area.height / 2).max(6));
    let [table, lower] =
        Layout::vertical([if runs.is_empty() { Fill(1) } else { Length(height) }, Fill((!runs.is_empty()).into())])
            .areas(area);
    let inside =
        p.pane(table, "Runs", vec![p.span(Role::Quiet, format_args!("{} by {}", runs.len(), SORTS[state.sort]))]);
    if runs.is_empty() {
        return p.empty(
            inside,
            if state.runs.is_some() { "There is no run yet.\n`t` starts one, and `loradeck sweep` many." } else { "" },
        );
    }
    let keys = differing(runs.iter().map(|(_, record)| record));
    let widths = {
        let steps =
            runs.iter().map(|(_, record)| 2 * record.total_steps.to_string().len() as u16 + 1).fold(5, u16::max);
        let name = runs.iter().map(|(run, _)| title(run).len().min(48) as u16).fold(4, u16::max);
        [1, name.min(inside.width / 3), 11, steps, 6, if inside.width >= 100 { 16 } else { 6 }, 0]
    };
    for (column, heading) in
        columns(inside, widths).into_iter().zip(["", "run", "status", "step", "loss", "best", "settings"])
    {
        p.put(column, Role::Quiet, heading);
    }
    p.list(below(inside, 1), state.list(), runs.len(), |p, index, line| {
        let [mark, name, status, step, loss, best, settings] = columns(line, widths);
        let (run, record) = runs[index];
        if let Some((letter, role)) = compared
            .iter()
            .position(|(other, _)| other == run)
            .filter(|_| state.marked.contains(run) || !state.marked.is_empty())
            .map(token)
        {
            p.put(mark, role, letter);
        }
        p.put(name, Role::Text, title(run));
        let own = state.active_run().filter(|own| own.folder == *run);
        let (role, word) = own.map_or((status_role(record.status), record.status.name()), phase);
        p.put(status, role, word);
        let live = own.map(|own| own.step).or(state.curves.get(run).map(|curves| curves.step));
        p.put(step, Role::Text, format_args!("{}/{}", live.unwrap_or(0).max(record.step), record.total_steps));
        p.put(loss, Role::Text, own.and_then(|own| own.loss).or(record.loss).map(figure).unwrap_or_default());
        if let Some(own) = record.best {
            let metric = (best.width > 6).then(|| p.span(Role::Quiet, format_args!(" {}", own.metric.name())));
            p.line(best, [p.span(Role::Text, figure(own.value))].into_iter().chain(metric));
        }
        p.put(
            settings,
            Role::Quiet,
            keys.iter().map(|key| format!("{key}={}", record.brief(key))).collect::<Vec<_>>().join(" "),
        );
    });

    let [left, right] = Layout::horizontal([Fill(3), Fill(2)]).areas(lower);
    let inside = p.pane(left, "Loss", vec![p.span(Role::Quiet, "─ train  • eval")]);
    let plots = compared.iter().enumerate().filter_map(|(index, (run, _))| {
        let curves = state.curves.get(run)?;
        let (letter, role) = token(index);
        Some([
            Plot { points: curves.eval_loss.points(), role, mark: Mark::Points('•') },
            Plot { points: curves.loss.points(), role, mark: Mark::End(letter) },
        ])
    });
    let done =
        compared.iter().filter_map(|(run, _)| state.curves.get(run)).map(|curves| curves.step).max().unwrap_or(0);
    let x = steps_axis(done, compared.iter().map(|(_, record)| record.total_steps).max().unwrap_or(0));
    Chart { plots: plots.flatten().collect(), x, ..Chart::default() }.draw(p, inside);
    differences(p, right, &compared);
}

/// Its folder's name. A sweep's points all have the same keys, so there the values alone.
fn title(run: &Path) -> String {
    let name = file_name(run);
    let values: Vec<_> = name.split(',').filter_map(|setting| Some(setting.split_once('=')?.1)).collect();
    if values.len() > 1 { values.join(", ") } else { name }
}

fn differences(p: &mut Painter, area: Rect, compared: &[&(PathBuf, Record)]) {
    let inside = p.pane(area, "Differences", Vec::new());
    let keys = differing(compared.iter().map(|(_, record)| record));
    match compared {
        [(_, Record { error: Some(error), .. })] => {
            return p.lines(inside, p.verbatim(Role::Warning, error, inside.width));
        }
        [] | [_] => return p.empty(inside, "`space` marks a run. Marked runs are compared with the selected one."),
        _ if keys.is_empty() => return p.empty(inside, "Their configs are the same."),
        _ => {}
    }
    let lines = keys.iter().flat_map(|key| {
        let values = compared.iter().enumerate().flat_map(|(index, (_, record))| {
            [p.span(token(index).1, format_args!("  {} ", token(index).0)), p.span(Role::Text, record.brief(key))]
        });
        crate::tui::widget::text::wrap(
            [p.span(Role::Title, key)].into_iter().chain(values).collect(),
            inside.width.into(),
        )
    });
    for (index, line) in lines.collect::<Vec<_>>().into_iter().enumerate() {
        p.line(row(inside, index), line);
    }
}
