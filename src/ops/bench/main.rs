//! Times fused operations alone on the first card, in bf16. `tests/gpu/bench` gives it its cases.
//!
//! Each argument is a case, such as `norm tokens=4096 width=2048`, and gets a line with its microseconds. The kernels are
//! those in `LORADECK_KERNEL_DIR` if that is set, and must pass their check first.

mod cases;
mod inputs;

use std::path::PathBuf;

use candle_core::{Context, DType, Result, bail};
use loradeck_ops::{
    Compute, FusedKernels, Kernel, KernelCheck,
    cuda::{self, Event},
};

use crate::inputs::Inputs;

const WARM_RUNS: u32 = 2;
const TIMED_RUNS: u32 = 20;

fn checked_compute() -> Result<Compute> {
    let device = cuda::open(cuda::cards()?.first().context("there is no card")?)?;
    let file = std::env::var_os("LORADECK_KERNEL_DIR").map(|folder| PathBuf::from(folder).join("bf16.fatbin"));
    let kernels = FusedKernels::load(&device, DType::BF16, file.as_deref())?;

    let mut checks = Vec::new();
    for kernel in Kernel::ALL {
        let verdict = kernels.check(kernel)?;
        if verdict.is_fault() {
            bail!("the kernel {kernel} is faulty: {verdict:?}");
        }
        checks.push(KernelCheck { kernel, verdict });
    }
    Ok(kernels.into_compute(checks))
}

fn microseconds(case: &str, compute: &Compute) -> Result<f64> {
    let inputs = Inputs::parse(case, compute)?;
    let operation = cases::prepare(&inputs)?;
    for _ in 0..WARM_RUNS {
        operation()?;
    }

    // A profile finds the timed launches between two of this kernel, which no case has.
    let marker = inputs.matrix(1, 1)?;
    compute.backend.soft_cap(&marker, 1.0, None)?;
    let start = Event::record(&compute.device)?;
    for _ in 0..TIMED_RUNS {
        operation()?;
    }
    let end = Event::record(&compute.device)?;
    compute.backend.soft_cap(&marker, 1.0, None)?;
    Ok((start.until(&end)? / TIMED_RUNS).as_secs_f64() * 1e6)
}

fn main() -> Result<()> {
    let compute = checked_compute()?;
    compute.keep_memory(true)?;
    for case in std::env::args().skip(1) {
        match microseconds(&case, &compute) {
            Ok(time) => println!("{time:.1}"),
            Err(error) => {
                eprintln!("{case}: {error}");
                println!("failed");
            }
        }
    }
    Ok(())
}
