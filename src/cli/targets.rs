//! `loradeck targets`: prints the modules that each adapter changes, with their sliders and scales.
//!
//! If the mix is empty, it shows the adapter that the experiment would train. It needs no model weights.

use serde_json::{Value, json};

use super::{
    args::MixArgs,
    output::{Output, table},
};
use crate::{
    adapter::{Registry, Scales},
    engine::views::{AdapterView, TargetView},
    error::Result,
    text::{count, display_path, plural},
    train::RunPlan,
};

/// List the modules that each adapter changes, with their scales
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let (views, scales, reports) = args.mix_args.in_session(output, |session| {
        let adapted = session.load_adapters()?;
        let experiment = &session.experiment;
        if !adapted.mix.adapters.is_empty() {
            return Ok((AdapterView::all(&adapted), adapted.scales, adapted.reports));
        }
        let name = experiment.name();
        let planned = RunPlan::plan_adapter(experiment, &session.model, output)?;
        let scales = Scales::new(&Registry::new([(name.as_str(), &*planned)]));
        let reports = scales.reports();
        Ok((vec![AdapterView::of(&name, "", &planned)], scales, reports))
    })?;
    let mut text = String::new();
    let mut adapters = Vec::new();
    // The registry numbers the targets of all adapters in one sequence.
    let mut first_target = 0;
    for (view, report) in views.iter().zip(reports) {
        let origin = if view.is_planned() { "not trained yet".into() } else { display_path(view.path.as_ref()) };
        text += &format!(
            "{}  {}, {}, {} parameters  ({origin})\n",
            view.name,
            view.method,
            plural(view.targets.len(), "target"),
            count(view.parameters)
        );
        text += &layer_tree(view, |index| (scales.slider(first_target + index), scales.scale(first_target + index)));
        let target = |(target, index): (&TargetView, usize)| {
            let TargetView { id, path, is_bias, kind, rank, anchor, .. } = target;
            let slider = scales.slider(index);
            let scale = scales.scale(index);
            let skipped = anchor.is_none().then_some(TargetView::SKIPPED);
            json!({
                "id": id,
                "path": path,
                "adapter": view.name,
                "bias": is_bias,
                "kind": kind,
                "rank": rank,
                "anchor": anchor,
                "slider": slider,
                "scale": scale,
                "skipped": skipped,
            })
        };
        let targets: Value = view.targets.iter().zip(first_target..).map(target).collect();
        adapters.push(
            json!({"name": view.name, "path": view.path, "method": view.method, "report": report, "targets": targets}),
        );
        first_target += view.targets.len();
    }
    let kinds: indexmap::IndexSet<_> = views.iter().flat_map(|view| &view.targets).map(|target| target.kind).collect();
    text.extend(kinds.iter().map(|kind| format!("{} means that {}.\n", kind.name(), kind.meaning())));
    output.result(&json!({"adapters": adapters, "total": first_target}), text)
}

/// Draws an adapter's layers and their targets as a tree. Consecutive layers that would print alike are shown once.
/// `slider_and_scale` takes a target's index within this adapter.
fn layer_tree(view: &AdapterView, slider_and_scale: impl Fn(usize) -> (f32, f32)) -> String {
    let cells = |index: usize| {
        let target = &view.targets[index];
        let (slider, scale) = slider_and_scale(index);
        let state = target
            .anchor
            .map_or(TargetView::SKIPPED.into(), |anchor| format!("initial {anchor}  slider {slider}  scale {scale}"));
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
        let (branch, indent) = if index + 1 == groups.len() { ("└─", "  ") } else { ("├─", "│ ") };
        let last = group.last().filter(|_| group.len() > 1).and_then(|(name, _)| name.rsplit('.').next());
        text += &format!(
            "{branch} {}{}\n",
            group[0].0,
            last.map(|last| format!("–{last}  × {}", group.len())).unwrap_or_default()
        );
        let lines: Vec<_> = group[0].1.lines().collect();
        text.extend(
            lines.iter().enumerate().map(|(index, line)| {
                format!("{indent} {} {line}\n", if index + 1 == lines.len() { "└─" } else { "├─" })
            }),
        );
    }
    text
}
