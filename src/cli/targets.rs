//! `loradeck targets`: prints the modules that each adapter changes, with their sliders and scales.
//!
//! If the mix is empty, it shows the adapter that the experiment would train. It needs no model weights.

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::{args::MixArgs, output::Output, table::table};
use crate::{
    adapter::{Registry, Report, Scales},
    engine::views::{AdapterView, TargetView},
    error::Result,
    session::Session,
    text::{count, display_path, plural},
    train::RunPlan,
};

/// List the modules that each adapter changes, with their scales
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
}

/// The adapters that are listed.
struct Adapters {
    views: Vec<AdapterView>,
    scales: Scales,
    /// For each of the views, how many of its targets had their scale set, and how many were skipped.
    reports: Vec<Report>,
}

/// One adapter's targets, with their sliders and scales.
struct ScaledTargets<'a> {
    view: &'a AdapterView,
    scales: &'a Scales,
    /// The number of its first target in `scales`, which numbers the targets of all adapters in one sequence.
    first_target: usize,
}

struct Layer {
    name: String,
    /// A table with a line for each of its targets.
    targets: String,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let Adapters { views, scales, reports } =
        args.mix_args.in_session(output, |session| adapters_of(session, output))?;

    let mut text = String::new();
    let mut adapters_json = Vec::new();
    let mut targets_so_far = 0;
    for (view, report) in views.iter().zip(reports) {
        let targets = ScaledTargets { view, scales: &scales, first_target: targets_so_far };
        text += &heading(view);
        text += &layer_tree(&targets.layers());
        adapters_json.push(json!({
            "name": view.name,
            "path": view.path,
            "method": view.method,
            "report": report,
            "targets": targets.json(),
        }));
        targets_so_far += view.targets.len();
    }

    let kinds: IndexSet<_> = views.iter().flat_map(|view| &view.targets).map(|target| target.kind).collect();
    for kind in kinds {
        text += &format!("{} means that {}.\n", kind.name(), kind.meaning());
    }
    output.result(&json!({"adapters": adapters_json, "total": targets_so_far}), text)
}

/// The adapters of the mix, or if it has none, the adapter that the experiment would train.
fn adapters_of(session: &Session, output: &Output) -> Result<Adapters> {
    let adapted = session.load_adapters()?;
    if !adapted.mix.adapters.is_empty() {
        return Ok(Adapters { views: AdapterView::all(&adapted), scales: adapted.scales, reports: adapted.reports });
    }

    let name = session.experiment.name();
    let planned = RunPlan::plan_adapter(&session.experiment, &session.model, output)?;
    let scales = Scales::new(&Registry::new([(name.as_str(), &*planned)]));
    let reports = scales.reports();
    let no_path = "";
    Ok(Adapters { views: vec![AdapterView::of(&name, no_path, &planned)], scales, reports })
}

fn heading(view: &AdapterView) -> String {
    let targets = plural(view.targets.len(), "target");
    let parameters = count(view.parameters);
    let origin = if view.is_planned() { "not trained yet".into() } else { display_path(view.path.as_ref()) };
    format!("{}  {}, {targets}, {parameters} parameters  ({origin})\n", view.name, view.method)
}

impl ScaledTargets<'_> {
    fn slider(&self, index: usize) -> f32 {
        self.scales.slider(self.first_target + index)
    }

    fn scale(&self, index: usize) -> f32 {
        self.scales.scale(self.first_target + index)
    }

    fn json(&self) -> Vec<Value> {
        let mut targets = Vec::new();
        for (index, target) in self.view.targets.iter().enumerate() {
            // The anchor is the setting that a slider multiplies. A target that was loaded at scale 0 has none.
            let skipped = if target.anchor.is_none() { Some(TargetView::SKIPPED) } else { None };
            targets.push(json!({
                "id": target.id,
                "path": target.path,
                "adapter": self.view.name,
                "bias": target.is_bias,
                "kind": target.kind,
                "rank": target.rank,
                "anchor": target.anchor,
                "slider": self.slider(index),
                "scale": self.scale(index),
                "skipped": skipped,
            }));
        }
        targets
    }

    fn layers(&self) -> Vec<Layer> {
        let mut layers = Vec::new();
        for span in self.view.layers() {
            let name = self.view.targets[span.start].layer_name().into();
            let targets = table(span.map(|index| self.cells(index)));
            layers.push(Layer { name, targets });
        }
        layers
    }

    /// The line of the table for the target with this index.
    fn cells(&self, index: usize) -> Vec<String> {
        let target = &self.view.targets[index];
        let rank = target.rank.map(|rank| format!("r {rank}")).unwrap_or_default();
        let state = match target.anchor {
            Some(anchor) => format!("initial {anchor}  slider {}  scale {}", self.slider(index), self.scale(index)),
            None => TargetView::SKIPPED.into(),
        };
        vec![target.name(), target.kind.name().into(), rank, state]
    }
}

/// Draws layers and their targets as a tree. Consecutive layers that would print alike are shown once.
fn layer_tree(layers: &[Layer]) -> String {
    let groups: Vec<_> = layers.chunk_by(|a, b| a.targets == b.targets).collect();

    let mut text = String::new();
    for (index, group) in groups.iter().enumerate() {
        text += &format!("{} {}\n", branch(index, groups.len()), group_name(group));

        let indent = if index + 1 == groups.len() { "  " } else { "│ " };
        let lines: Vec<_> = group[0].targets.lines().collect();
        for (line_index, line) in lines.iter().enumerate() {
            text += &format!("{indent} {} {line}\n", branch(line_index, lines.len()));
        }
    }
    text
}

/// The branch that leads to the child with this index, among `count` children.
fn branch(index: usize, count: usize) -> &'static str {
    if index + 1 == count { "└─" } else { "├─" }
}

/// The name of one layer, or of several, as in `model.layers.0–29  × 30`.
fn group_name(group: &[Layer]) -> String {
    let first = &group[0];
    if group.len() == 1 {
        return first.name.clone();
    }

    let last = &group[group.len() - 1];
    let last_number = last.name.rsplit('.').next().unwrap_or_default();
    format!("{}–{last_number}  × {}", first.name, group.len())
}
