//! `loradeck doctor`: what the device is, and whether its kernels give the right numbers.
//!
//! The composed backend on the device is compared with the CPU's. On a GPU, each fused kernel is then compared with the
//! composed one, as at the card's first use, and the cached verdicts are replaced.

use candle_core::{DType, Device};
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;

use super::{Exit, Output, output::table, subject::Settings};
use crate::{
    config::{Experiment, Setting},
    error::Result,
    model::{
        device::Placement,
        gpu::{self, Gpu},
        kernel_check::{self, Cached},
    },
    ops::{
        self, BackendKind, Compute, agreement,
        cuda::{KernelCheck, Verdict},
    },
    text::bytes,
};

/// Check the device: every kernel on it, forward and backward, against the CPU's
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
}

/// How a composed operation on the device compares with the CPU's.
#[derive(Serialize)]
struct ComposedCheck {
    kernel: &'static str,
    dtype: &'static str,
    difference: f32,
    ok: bool,
}

#[derive(Serialize)]
struct FusedCheck {
    #[serde(flatten)]
    check: KernelCheck,
    dtype: &'static str,
    ok: bool,
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    // No model is opened, but a config must name one.
    let settings = [vec![Setting::new("base_model", "none")], args.settings.all()?].concat();
    let (placement, mut notices) = Placement::choose(&Experiment::bare(".".as_ref(), settings)?.train)?;
    let device = placement.open_device()?;
    let (gpu, free) = (placement.gpu(), placement.free_memory());
    let dtypes = [DType::F32, DType::BF16, DType::F16]
        .into_iter()
        .filter(|dtype| *dtype != DType::BF16 || gpu.as_ref().is_none_or(|gpu| gpu.has_bf16));
    let (mut composed, mut fused) = (Vec::new(), Vec::new());
    for dtype in dtypes {
        composed.extend(check_composed(&device, dtype)?);
        if placement.backend == BackendKind::Fused {
            let (compute, dtype) = (placement.compute_on(&device, dtype, Cached::Recheck)?, dtype.as_str());
            notices.extend(kernel_check::warnings(&compute).iter().map(|warning| format!("in {dtype}, {warning}")));
            let row = |check: &KernelCheck| FusedCheck { check: check.clone(), dtype, ok: !check.verdict.is_fault() };
            fused.extend(compute.checks.iter().map(row));
        }
    }

    let features = [("cuda", cfg!(feature = "cuda")), ("mpi", cfg!(feature = "mpi"))];
    let features: Vec<_> = features.into_iter().filter(|(_, on)| *on).map(|(name, _)| name).collect();
    let is_composed_well = composed.iter().all(|check| check.ok);
    let is_fused_well = fused.iter().all(|check| check.ok);
    let mut text = facts(&placement, gpu.as_ref(), free, &features, &notices);
    text += &by_type(
        "kernel",
        composed.iter().map(|check| (check.kernel.into(), check.dtype, cell(check.ok, check.difference))),
    );
    text += match is_composed_well {
        true => "Every kernel agrees with the CPU's tuned one.",
        false => "SOME KERNELS DISAGREE with the CPU's tuned ones.",
    };
    if !fused.is_empty() {
        let cells = fused.iter().map(|row| (row.check.kernel.to_string(), row.dtype, fused_cell(&row.check.verdict)));
        text += &format!("\n{}", by_type("fused kernel", cells));
        text += match is_fused_well {
            true => "Every fused kernel that fits this GPU agrees with its composed form, and is used.",
            false => "SOME FUSED KERNELS ARE FAULTY. Their composed forms are used instead, which is slower.",
        };
    }
    let is_well = is_composed_well && is_fused_well;
    let value = json!({
        "ok": is_well,
        "device": placement.to_string(),
        "gpu": gpu,
        "driver": gpu::driver(),
        "free_memory": free,
        "features": features,
        "checks": composed,
        "fused": fused,
    });
    output.result(&value, text)?;
    Ok(if is_well { Exit::Done } else { Exit::CheckFailed })
}

fn check_composed(device: &Device, dtype: DType) -> Result<impl Iterator<Item = ComposedCheck>> {
    let differences = agreement::compare(&Compute::cpu(), &Compute::composed(device, dtype), 0..2)?;
    Ok(differences.into_iter().map(move |(kernel, difference)| ComposedCheck {
        kernel,
        dtype: dtype.as_str(),
        difference,
        ok: difference < agreement::tolerance(dtype),
    }))
}

fn facts(placement: &Placement, gpu: Option<&Gpu>, free: Option<u64>, features: &[&str], notices: &[String]) -> String {
    let card = gpu.map(|Gpu { name, total, capability: (major, minor), .. }| {
        format!(", {name} with {}, compute capability {major}.{minor}", bytes(*total))
    });
    let facts = [
        ("version", format!("{}; features: {}", env!("CARGO_PKG_VERSION"), crate::text::list(features))),
        ("device", format!("{placement}{}", card.unwrap_or_default())),
        ("driver", gpu::driver().map_or("no NVIDIA driver".into(), |version| format!("NVIDIA {version}"))),
        ("memory", free.map_or("unknown".into(), |free| format!("{} free", bytes(free)))),
        ("cpu", format!("{} threads, {}", ops::threads(), ops::vector_instructions())),
    ];
    let notes = notices.iter().map(|notice| ("note", notice.clone()));
    table(facts.into_iter().chain(notes).map(|(name, fact)| vec![name.into(), fact]))
}

/// A table with a row for each kernel and a column for each type, between empty lines. `cells` come a type at a time.
fn by_type(heading: &str, cells: impl Iterator<Item = (String, &'static str, String)>) -> String {
    let (mut header, mut rows) = (vec![heading.to_owned()], IndexMap::new());
    for (kernel, dtype, cell) in cells {
        if header.last().is_none_or(|last| last != dtype) {
            header.push(dtype.into());
        }
        rows.entry(kernel.clone()).or_insert(vec![kernel]).push(cell);
    }
    format!("\n{}\n", table([header].into_iter().chain(rows.into_values())))
}

fn cell(agrees: bool, difference: f32) -> String {
    format!("{} {difference:.0e}", if agrees { "ok" } else { "WRONG" })
}

fn fused_cell(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Agrees { difference } => cell(true, *difference),
        Verdict::Disagrees { difference } => cell(false, difference.unwrap_or(f32::NAN)),
        Verdict::Fails { .. } => "FAILS".into(),
        Verdict::Crashes { .. } => "CRASHES".into(),
        Verdict::Unsupported => "too large".into(),
    }
}
