use serde_json::{Value, json};

use super::{Output, output::table, subject::Mixed};
use crate::{
    adapter::{Registry, Scales},
    engine::views::{AdapterView, TargetView},
    error::Result,
    text::{count, display_path, plural},
    train::Job,
};

/// Print the registry: every adapter's targets and their scales
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    mixed: Mixed,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let (views, scales, reports) = args.mixed.with(output, |subject| {
        let deck = subject.deck()?;
        let experiment = &subject.experiment;
        if !deck.mix.adapters.is_empty() {
            return Ok((AdapterView::all(&deck), deck.scales, deck.reports));
        }
        let name = experiment.name();
        let planned = Job::planned(experiment, &subject.model, &mut output.progress())?;
        let mut scales = Scales::new(&Registry::new([(name.as_str(), &*planned)]));
        let report = scales.set(&name, 1.0, &Default::default())?;
        Ok((vec![AdapterView::of(&name, "", &planned)], scales, vec![report]))
    })?;
    let mut text = String::new();
    let mut adapters = Vec::new();
    let mut first = 0;
    for (view, report) in views.iter().zip(reports) {
        let place = if view.path.is_empty() { "not trained yet".into() } else { display_path(view.path.as_ref()) };
        text += &format!(
            "{}  {}, {}, {} parameters  ({place})\n",
            view.name,
            view.method,
            plural(view.targets.len(), "target"),
            count(view.parameters)
        );
        text += &tree(view, |index| (scales.slider(first + index), scales.scale(first + index)));
        let target = |(target, index): (&TargetView, usize)| {
            let TargetView { id, path, is_bias, kind, rank, anchor, .. } = target;
            let slider = scales.slider(index);
            let scale = scales.scale(index);
            let skipped = anchor.is_none().then_some(TargetView::SKIPPED);
            json!({"id": id, "path": path, "adapter": view.name, "bias": is_bias, "kind": kind, "rank": rank, "anchor": anchor, "slider": slider, "scale": scale, "skipped": skipped})
        };
        let targets: Value = view.targets.iter().zip(first..).map(target).collect();
        adapters.push(
            json!({"name": view.name, "path": view.path, "method": view.method, "report": report, "targets": targets}),
        );
        first += view.targets.len();
    }
    output.result(&json!({"adapters": adapters, "total": first}), text)
}

/// Layers, then their targets. Neighbouring layers that would print alike are one.
fn tree(view: &AdapterView, setting: impl Fn(usize) -> (f32, f32)) -> String {
    let cells = |index: usize| {
        let target = &view.targets[index];
        let (slider, scale) = setting(index);
        let state = target
            .anchor
            .map_or(TargetView::SKIPPED.into(), |anchor| format!("anchor {anchor}  slider {slider}  scale {scale}"));
        vec![
            target.name(),
            target.kind.name().into(),
            target.rank.map(|rank| format!("r {rank}")).unwrap_or_default(),
            state,
        ]
    };
    let layers: Vec<_> =
        view.layers().into_iter().map(|span| (view.targets[span.start].layer_name(), table(span.map(cells)))).collect();
    let groups: Vec<_> = layers.chunk_by(|a, b| a.1 == b.1).collect();
    let mut text = String::new();
    for (index, group) in groups.iter().enumerate() {
        let (branch, trunk) = if index + 1 == groups.len() { ("└─", "  ") } else { ("├─", "│ ") };
        let last = group.last().filter(|_| group.len() > 1).and_then(|(name, _)| name.rsplit('.').next());
        text += &format!(
            "{branch} {}{}\n",
            group[0].0,
            last.map(|last| format!("–{last}  × {}", group.len())).unwrap_or_default()
        );
        let lines: Vec<_> = group[0].1.lines().collect();
        text.extend(
            lines.iter().enumerate().map(|(index, line)| {
                format!("{trunk} {} {line}\n", if index + 1 == lines.len() { "└─" } else { "├─" })
            }),
        );
    }
    text
}
