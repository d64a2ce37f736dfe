//! `loradeck doctor`: describes the device, and checks that its kernels give the right numbers.
//!
//! The composed backend, which is made of plain candle calls, runs on the device and is compared with the CPU backend.
//! On a GPU, each fused CUDA kernel is then compared with the composed one, as at the GPU's first use, and the cached
//! results of that check are replaced.

use candle_core::{DType, Device};
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;

use super::{
    args::OverrideArgs,
    exit::Exit,
    output::{Output, table},
};
use crate::{
    config::{Experiment, Setting},
    error::Result,
    model::{
        device::Placement,
        gpu::{self, Gpu},
        kernel_check::{self, Cached},
    },
    ops::{self, BackendKind, Compute, KernelCheck, Verdict, agreement},
    report::{Recorder, Reporter},
    text::bytes,
};

/// Describe the GPU or CPU, and check that each kernel gives the right numbers on it
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    overrides: OverrideArgs,
}

/// How a composed operation on the device compares with the CPU's.
#[derive(Serialize)]
struct ComposedCheck {
    kernel: &'static str,
    dtype: &'static str,
    difference: f32,
    ok: bool,
}

/// How a fused CUDA kernel compares with its composed form, in one dtype.
#[derive(Serialize)]
struct FusedCheck {
    #[serde(flatten)]
    check: KernelCheck,
    dtype: &'static str,
    ok: bool,
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    // No model is opened, but a config must name one.
    let settings = [vec![Setting::new("base_model", "none")], args.overrides.settings()?].concat();
    let notes = Recorder::new(output);
    let placement = Placement::choose(&Experiment::bare(".".as_ref(), settings)?.train, &notes)?;
    let device = placement.open_device()?;
    let (gpu, free) = (placement.gpu(), placement.free_memory());
    let dtypes = [DType::F32, DType::BF16, DType::F16]
        .into_iter()
        .filter(|dtype| *dtype != DType::BF16 || gpu.as_ref().is_none_or(|gpu| gpu.has_bf16));
    if gpu.is_some() {
        output.note("checking the kernels; the first time, the GPU's driver must compile the composed ones");
    }
    let (mut composed, mut fused) = (Vec::new(), Vec::new());
    for dtype in dtypes {
        composed.extend(check_composed(&device, dtype)?);
        if placement.backend == BackendKind::Fused {
            let (compute, dtype) = (placement.compute_on(&device, dtype, Cached::Recheck)?, dtype.as_str());
            let faults = Recorder::new(output);
            kernel_check::report_faults(&compute, &faults);
            for fault in faults.texts() {
                notes.warn(&format!("in {dtype}, {fault}"));
            }
            let row = |check: &KernelCheck| FusedCheck { check: check.clone(), dtype, ok: !check.verdict.is_fault() };
            fused.extend(compute.checks.iter().map(row));
        }
    }

    let features = [("cuda", cfg!(feature = "cuda")), ("mpi", cfg!(feature = "mpi"))];
    let features: Vec<_> = features.into_iter().filter(|(_, on)| *on).map(|(name, _)| name).collect();
    let is_composed_ok = composed.iter().all(|check| check.ok);
    let is_fused_ok = fused.iter().all(|check| check.ok);
    let mut text = system_info(&placement, gpu.as_ref(), free, &features, &notes.texts());
    text += &table_by_dtype(
        "kernel",
        composed.iter().map(|check| (check.kernel.into(), check.dtype, result_cell(check.ok, check.difference))),
    );
    text += match is_composed_ok {
        true => "Every kernel agrees with the optimised CPU kernel. The figures are the largest differences.",
        false => "SOME KERNELS DISAGREE with the optimised CPU kernels, so results on this device cannot be trusted.",
    };
    if !fused.is_empty() {
        let cells = fused.iter().map(|row| (row.check.kernel.to_string(), row.dtype, fused_cell(&row.check.verdict)));
        text += &format!("\n{}", table_by_dtype("fused kernel", cells));
        text += match is_fused_ok {
            true => "Every fused kernel that fits this GPU agrees with its composed form, and is used.",
            false => "SOME FUSED KERNELS ARE FAULTY. Their composed forms are used instead, which is slower.",
        };
    }
    let is_ok = is_composed_ok && is_fused_ok;
    let value = json!({
        "ok": is_ok,
        "device": placement.to_string(),
        "gpu": gpu,
        "driver": gpu::driver(),
        "free_memory": free,
        "features": features,
        "checks": composed,
        "fused": fused,
    });
    output.result(&value, text)?;
    Ok(if is_ok { Exit::Success } else { Exit::CheckFailed })
}

/// Runs every operation with the composed backend on `device`, and compares the results with the CPU backend's.
fn check_composed(device: &Device, dtype: DType) -> Result<impl Iterator<Item = ComposedCheck>> {
    let differences = agreement::compare(&Compute::cpu(), &Compute::composed(device, dtype), 0..2)?;
    Ok(differences.into_iter().map(move |(kernel, difference)| ComposedCheck {
        kernel,
        dtype: dtype.as_str(),
        difference,
        ok: difference < agreement::tolerance(dtype),
    }))
}

/// A table of the version, device, driver, memory and CPU, followed by the notices.
fn system_info(
    placement: &Placement,
    gpu: Option<&Gpu>,
    free: Option<u64>,
    features: &[&str],
    notices: &[String],
) -> String {
    let gpu_details = gpu.map(|Gpu { name, total, capability: (major, minor), .. }| {
        format!(", {name} with {}, compute capability {major}.{minor}", bytes(*total))
    });
    let bf16 = ops::bf16_speedup().map(|speedup| format!(", bf16 products at {speedup:.1} times the speed of f32"));
    let system_info = [
        ("version", format!("{}; features: {}", env!("CARGO_PKG_VERSION"), crate::text::list(features))),
        ("device", format!("{placement}{}", gpu_details.unwrap_or_default())),
        ("driver", gpu::driver().map_or("no NVIDIA driver".into(), |version| format!("NVIDIA {version}"))),
        ("memory", free.map_or("unknown".into(), |free| format!("{} free", bytes(free)))),
        ("cpu", format!("{} threads, {}{}", ops::threads(), ops::vector_instructions(), bf16.unwrap_or_default())),
    ];
    let notes = notices.iter().map(|notice| ("note", notice.clone()));
    table(system_info.into_iter().chain(notes).map(|(name, fact)| vec![name.into(), fact]))
}

/// A table with a row for each kernel and a column for each dtype, between empty lines. `cells` yields `(kernel, dtype,
/// text)`, grouped by dtype.
fn table_by_dtype(heading: &str, cells: impl Iterator<Item = (String, &'static str, String)>) -> String {
    let (mut header, mut rows) = (vec![heading.to_owned()], IndexMap::new());
    for (kernel, dtype, cell) in cells {
        if header.last().is_none_or(|last| last != dtype) {
            header.push(dtype.into());
        }
        rows.entry(kernel.clone()).or_insert(vec![kernel]).push(cell);
    }
    format!("\n{}\n", table([header].into_iter().chain(rows.into_values())))
}

fn result_cell(agrees: bool, difference: f32) -> String {
    format!("{} {difference:.0e}", if agrees { "ok" } else { "WRONG" })
}

fn fused_cell(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Agrees { difference } => result_cell(true, *difference),
        Verdict::Disagrees { difference } => result_cell(false, difference.unwrap_or(f32::NAN)),
        Verdict::Fails { .. } => "FAILS".into(),
        Verdict::Crashes { .. } => "CRASHES".into(),
        Verdict::Unsupported => "too large".into(),
    }
}
