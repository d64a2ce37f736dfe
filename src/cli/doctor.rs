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
    output::Output,
    table::{Facts, table},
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
    text::{bytes, list},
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

/// The outcome of every check on the device.
#[derive(Default)]
struct Checks {
    composed: Vec<ComposedCheck>,
    /// Empty unless the device uses the fused kernels.
    fused: Vec<FusedCheck>,
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    // No model is opened, but a config must name one.
    let mut settings = vec![Setting::new("base_model", "none")];
    settings.extend(args.overrides.settings()?);
    let experiment = Experiment::bare(".".as_ref(), settings)?;

    let notes = Recorder::new(output);
    let placement = Placement::choose(&experiment.train, &notes)?;
    let device = placement.open_device()?;
    let gpu = placement.gpu();
    let free = placement.free_memory();

    if gpu.is_some() {
        output.note("checking the kernels; the first time, the GPU's driver must compile the composed ones");
    }
    let mut checks = Checks::default();
    for dtype in supported_dtypes(gpu.as_ref()) {
        checks.composed.extend(check_composed(&device, dtype)?);
        if placement.backend == BackendKind::Fused {
            checks.fused.extend(check_fused(&placement, &device, dtype, &notes)?);
        }
    }

    let is_ok = checks.are_composed_ok() && checks.are_fused_ok();
    let json = json!({
        "ok": is_ok,
        "device": placement.to_string(),
        "gpu": gpu,
        "driver": gpu::driver(),
        "free_memory": free,
        "features": compiled_features(),
        "checks": checks.composed,
        "fused": checks.fused,
    });

    let mut text = system_info(&placement, gpu.as_ref(), free, notes.texts());
    text += &checks.composed_text();
    if !checks.fused.is_empty() {
        text += &format!("\n{}", checks.fused_text());
    }
    output.result(&json, text)?;
    Ok(if is_ok { Exit::Success } else { Exit::CheckFailed })
}

/// The dtypes to check. Only an older GPU lacks bf16.
fn supported_dtypes(gpu: Option<&Gpu>) -> Vec<DType> {
    match gpu {
        Some(gpu) if !gpu.has_bf16 => vec![DType::F32, DType::F16],
        _ => vec![DType::F32, DType::BF16, DType::F16],
    }
}

fn compiled_features() -> Vec<&'static str> {
    let mut features = Vec::new();
    if cfg!(feature = "cuda") {
        features.push("cuda");
    }
    if cfg!(feature = "mpi") {
        features.push("mpi");
    }
    features
}

/// Runs every operation with the composed backend on `device`, and compares the results with the CPU backend's.
fn check_composed(device: &Device, dtype: DType) -> Result<Vec<ComposedCheck>> {
    let seeds = 0..2;
    let differences = agreement::compare(&Compute::cpu(), &Compute::composed(device, dtype), seeds)?;

    let mut checks = Vec::new();
    for (kernel, difference) in differences {
        let ok = difference < agreement::tolerance(dtype);
        checks.push(ComposedCheck { kernel, dtype: dtype.as_str(), difference, ok });
    }
    Ok(checks)
}

/// Compares each fused kernel with its composed form, and warns `notes` of the faulty ones.
fn check_fused(placement: &Placement, device: &Device, dtype: DType, notes: &dyn Reporter) -> Result<Vec<FusedCheck>> {
    let compute = placement.compute_on(device, dtype, Cached::Recheck)?;
    let dtype = dtype.as_str();

    // The messages are held back, so that each can be passed on with its dtype.
    let faults = Recorder::new(notes);
    kernel_check::report_faults(&compute, &faults);
    for fault in faults.texts() {
        notes.warn(&format!("in {dtype}, {fault}"));
    }

    let mut checks = Vec::new();
    for check in compute.checks.iter() {
        checks.push(FusedCheck { check: check.clone(), dtype, ok: !check.verdict.is_fault() });
    }
    Ok(checks)
}

/// A table of the version, device, driver, memory and CPU, followed by the notes.
fn system_info(placement: &Placement, gpu: Option<&Gpu>, free: Option<u64>, notes: Vec<String>) -> String {
    let mut device = placement.to_string();
    if let Some(gpu) = gpu {
        let (major, minor) = gpu.capability;
        device += &format!(", {} with {}, compute capability {major}.{minor}", gpu.name, bytes(gpu.total));
    }

    let mut cpu = format!("{} threads, {}", ops::threads(), ops::vector_instructions());
    if let Some(speedup) = ops::bf16_speedup() {
        cpu += &format!(", bf16 products at {speedup:.1} times the speed of f32");
    }

    let mut facts = Facts::default();
    facts.add("version", format!("{}; features: {}", env!("CARGO_PKG_VERSION"), list(compiled_features())));
    facts.add("device", device);
    facts.add("driver", gpu::driver().map_or("no NVIDIA driver".into(), |version| format!("NVIDIA {version}")));
    facts.add("memory", free.map_or("unknown".into(), |free| format!("{} free", bytes(free))));
    facts.add("cpu", cpu);
    for note in notes {
        facts.add("note", note);
    }
    facts.into_table()
}

impl Checks {
    fn are_composed_ok(&self) -> bool {
        self.composed.iter().all(|check| check.ok)
    }

    fn are_fused_ok(&self) -> bool {
        self.fused.iter().all(|check| check.ok)
    }

    fn composed_text(&self) -> String {
        let mut table = KernelTable::new("kernel");
        for check in &self.composed {
            let cell = if check.ok { ok_cell(check.difference) } else { wrong_cell(check.difference) };
            table.add(check.kernel, check.dtype, cell);
        }

        let conclusion = if self.are_composed_ok() {
            "Every kernel agrees with the optimised CPU kernel. The figures are the largest differences."
        } else {
            "SOME KERNELS DISAGREE with the optimised CPU kernels, so results on this device cannot be trusted."
        };
        table.into_text() + conclusion
    }

    fn fused_text(&self) -> String {
        let mut table = KernelTable::new("fused kernel");
        for FusedCheck { check, dtype, .. } in &self.fused {
            table.add(&check.kernel.to_string(), dtype, fused_cell(&check.verdict));
        }

        let conclusion = if self.are_fused_ok() {
            "Every fused kernel that fits this GPU agrees with its composed form, and is used."
        } else {
            "SOME FUSED KERNELS ARE FAULTY. Their composed forms are used instead, which is slower."
        };
        table.into_text() + conclusion
    }
}

/// A table with a row for each kernel and a column for each dtype.
struct KernelTable {
    heading: Vec<String>,
    /// Each kernel's row, which begins with its name.
    rows: IndexMap<String, Vec<String>>,
}

impl KernelTable {
    fn new(title: &str) -> Self {
        Self { heading: vec![title.into()], rows: IndexMap::new() }
    }

    /// Adds a cell. All the cells of one dtype must come before those of the next.
    fn add(&mut self, kernel: &str, dtype: &str, cell: String) {
        if self.heading.last().is_none_or(|last| last != dtype) {
            self.heading.push(dtype.into());
        }
        let row = self.rows.entry(kernel.into()).or_insert_with(|| vec![kernel.into()]);
        row.push(cell);
    }

    /// The table between empty lines.
    fn into_text(self) -> String {
        let mut lines = vec![self.heading];
        lines.extend(self.rows.into_values());
        format!("\n{}\n", table(lines))
    }
}

fn ok_cell(difference: f32) -> String {
    format!("ok {difference:.0e}")
}

fn wrong_cell(difference: f32) -> String {
    format!("WRONG {difference:.0e}")
}

fn fused_cell(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Agrees { difference } => ok_cell(*difference),
        // The difference is `None` if the kernel gave a value that is not finite.
        Verdict::Disagrees { difference } => wrong_cell(difference.unwrap_or(f32::NAN)),
        Verdict::Fails { .. } => "FAILS".into(),
        Verdict::Crashes { .. } => "CRASHES".into(),
        // The kernel needs more shared memory than this card has.
        Verdict::Unsupported => "too large".into(),
    }
}
