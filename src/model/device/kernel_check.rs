//! Decides which fused CUDA kernels a card may use, and remembers that.
//!
//! A kernel's composed form is the same operation in plain candle calls, which is slower and runs on any device.
//!
//! A kernel is used only after its results on the card have agreed with its composed form's on the CPU. The verdicts
//! are cached for each card, driver, build and element type, so only the first start pays for the check. The cache is
//! only a cache: if it cannot be read or written, the check runs again.

use std::path::{Path, PathBuf};

use candle_core::{DType, Device};
use serde::{Deserialize, Serialize};

use super::gpu;
use crate::{
    error::{Error, ErrorKind, FileResult, Result},
    files::{self, read_json, write_json},
    ops::{
        BackendKind, Compute, FusedKernels, Kernel, KernelCheck, Verdict,
        cuda::{self, Card},
    },
    random::Key,
    report::{Level, Reporter},
    text::{display_path, list},
};

/// A folder with `bf16.fatbin`, `f16.fatbin` and `f32.fatbin`, which take the place of the built-in kernels.
const KERNEL_DIR: &str = "LORADECK_KERNEL_DIR";

/// Whether to use cached verdicts or to check the kernels again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cached {
    Trust,
    /// Check again, except a kernel that has crashed, which would end this process's use of the card too.
    Recheck,
}

/// The fused backend for an open card, with the composed form in place of each kernel that has not passed.
pub fn checked_compute(device: &Device, card: &Card, dtype: DType, cached: Cached) -> Result<Compute> {
    let kernel_file = recompiled_kernels(dtype);
    let kernels = match FusedKernels::load(device, dtype, kernel_file.as_deref()).map_err(Error::from) {
        Ok(kernels) => kernels,
        Err(error) if error.kind() == ErrorKind::OutOfMemory => return Err(error),
        Err(error) => return Ok(without_fused_kernels(device, dtype, kernel_file.as_deref(), &error)),
    };

    let cache = cache_file(card, dtype, kernel_file)?;
    let stored: Vec<KernelCheck> = read_json(&cache).unwrap_or_default();
    let mut checks = stored.clone();
    checks.retain(|check| still_holds(&check.verdict, cached));

    let crashed_kernel = check_remaining(&kernels, &mut checks, &cache)?;
    // A failure to save matters only after a crash, which the next start would then repeat.
    let save_result = if checks == stored { Ok(()) } else { save_checks(&cache, &checks) };
    let Some(kernel) = crashed_kernel else { return Ok(kernels.into_compute(checks)) };

    let remedy = if save_result.is_ok() {
        "Start loradeck again: it will use that kernel's composed form from now on."
    } else {
        "Start loradeck again with LORADECK_KERNELS=portable, which uses no fused kernel."
    };
    Err(Error::failure(format!("the fused kernel `{kernel}` crashed the GPU's context in its check")).note(remedy))
}

/// The composed backend, with the `error` from loading the kernels as the verdict on each. `file` is where they were
/// loaded from, unless they are the built-in ones.
fn without_fused_kernels(device: &Device, dtype: DType, file: Option<&Path>, error: &Error) -> Compute {
    let source = file.map_or("the built-in kernels".into(), display_path);
    let reason = format!("cannot load {source}: {}", error.headline());
    let checks = Kernel::ALL.map(|kernel| KernelCheck { kernel, verdict: Verdict::Fails { reason: reason.clone() } });
    Compute { checks: checks.into(), ..Compute::composed(device, dtype) }
}

/// Whether a cached verdict can be used in place of a new check.
fn still_holds(verdict: &Verdict, cached: Cached) -> bool {
    match verdict {
        Verdict::Crashes { .. } => true,
        // Its cause may have passed, and trying again costs little.
        Verdict::Fails { .. } => false,
        _ => cached == Cached::Trust,
    }
}

/// Checks each kernel that `checks` lacks, and adds its verdict. It stops at a kernel that crashes, and returns that one.
fn check_remaining(kernels: &FusedKernels, checks: &mut Vec<KernelCheck>, cache: &Path) -> Result<Option<Kernel>> {
    for kernel in Kernel::ALL {
        if checks.iter().any(|check| check.kernel == kernel) {
            continue;
        }

        let verdict = kernels.check(kernel)?;
        if let Verdict::Crashes { reason } = verdict {
            let reason = format!("{reason}; delete {} to try it again", cache.display());
            checks.push(KernelCheck { kernel, verdict: Verdict::Crashes { reason } });
            return Ok(Some(kernel));
        }
        checks.push(KernelCheck { kernel, verdict });
    }
    Ok(None)
}

fn save_checks(cache: &Path, checks: &[KernelCheck]) -> Result<()> {
    if let Some(folder) = cache.parent() {
        std::fs::create_dir_all(folder).writing(folder)?;
    }
    write_json(cache, &checks)
}

/// Whether the kernels have yet to be checked on this card.
pub fn is_first_use(card: &Card, dtype: DType) -> bool {
    cache_file(card, dtype, recompiled_kernels(dtype)).is_ok_and(|cache| !cache.exists())
}

/// The file that takes the place of the built-in kernels, if there is one.
fn recompiled_kernels(dtype: DType) -> Option<PathBuf> {
    let folder = std::env::var_os(KERNEL_DIR).filter(|folder| !folder.is_empty())?;
    Some(files::absolute(folder).join(format!("{}.fatbin", dtype.as_str())))
}

/// The cache file for this GPU, driver, build and dtype, and for the override file `kernels` if there is one.
fn cache_file(card: &Card, dtype: DType, kernels: Option<PathBuf>) -> Result<PathBuf> {
    let parts = [
        gpu::uuid(card),
        card.name.clone(),
        format!("{:?} {}", gpu::driver(), cuda::driver_version()?),
        cuda::build_id().into(),
        files::digest(kernels)?,
    ];
    let mut key = Key::default();
    for part in &parts {
        key = key.named(part);
    }

    let Key(hash) = key;
    Ok(files::cache_home().join(format!("loradeck/kernels/{hash:016x}-{}.json", dtype.as_str())))
}

/// What is wrong with a kernel, as the rest of a sentence that begins with its name.
pub fn fault(verdict: &Verdict) -> Option<String> {
    match verdict {
        Verdict::Agrees { .. } | Verdict::Unsupported => None,
        Verdict::Disagrees { difference: Some(difference) } => {
            Some(format!("differs from the composed form by {difference:.0e} of the largest value"))
        }
        Verdict::Disagrees { difference: None } => Some("gives values that are not finite".into()),
        Verdict::Fails { reason } => Some(format!("does not run ({reason})")),
        Verdict::Crashes { reason } => Some(format!("has crashed ({reason})")),
    }
}

/// Reports each fault that the check found, with the kernels that have it.
pub fn report_faults(compute: &Compute, reporter: &dyn Reporter) {
    let mut by_fault = indexmap::IndexMap::<_, Vec<_>>::new();
    for check in compute.checks.iter() {
        if let Some(fault) = fault(&check.verdict) {
            by_fault.entry(fault).or_default().push(format!("`{}`", check.kernel));
        }
    }

    for (fault, names) in by_fault {
        let subject = if names.len() == 1 { "the fused kernel" } else { "each of the fused kernels" };
        let text = format!("{subject} {} {fault}, so this GPU uses the slower composed form instead", list(names));
        reporter.tell(Level::Alarm, &text);
    }
}

/// Which kernels a run computes with, for run.json.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelsUsed {
    backend: BackendKind,
    /// The fused kernels that passed their check, and those that the composed form replaces. The names are text, so
    /// that a record stays readable whichever kernels a release has.
    fused: Vec<String>,
    composed: Vec<String>,
}

impl KernelsUsed {
    /// Lists the kernels that a backend uses.
    pub fn of(compute: &Compute) -> Self {
        let mut fused = Vec::new();
        let mut composed = Vec::new();
        for check in compute.checks.iter() {
            if check.verdict.agrees() {
                fused.push(check.kernel.to_string());
            } else {
                composed.push(check.kernel.to_string());
            }
        }
        Self { backend: compute.kind, fused, composed }
    }
}
