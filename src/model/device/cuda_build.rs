//! Hands the process over to the CUDA build, where the GPU wheel has installed that beside the plain one.
//!
//! The CUDA build is linked to the driver and to NVIDIA's libraries, so without them the system cannot start it at all. The
//! plain build always starts, and so can use the CPU and say what is missing.

use std::{os::unix::process::CommandExt, path::Path, process::Command, sync::OnceLock};

use crate::{files::this_program, text::list};

const CUDA_BUILD: &str = "loradeck-cuda";
const DRIVER: &str = "libcuda.so.1";

static WHY_NOT_STARTED: OnceLock<String> = OnceLock::new();

/// Becomes the CUDA build, with the same arguments, if that is installed and can start. Otherwise it returns.
pub fn hand_over() {
    if cfg!(feature = "cuda") {
        return;
    }
    let Ok(running) = this_program() else { return };
    let program = running.with_file_name(CUDA_BUILD);
    if !program.is_file() {
        return;
    }

    if let Some(why) = missing_libraries(&program) {
        WHY_NOT_STARTED.get_or_init(|| why);
        return;
    }

    let error = Command::new(&program).arg0("loradeck").args(std::env::args_os().skip(1)).exec();
    WHY_NOT_STARTED.get_or_init(|| format!("{CUDA_BUILD} does not start ({error})"));
}

/// Why the CUDA build is not running, if it is installed.
pub fn why_not_started() -> Option<&'static str> {
    WHY_NOT_STARTED.get().map(String::as_str)
}

/// Says what keeps a program from being loaded. The dynamic loader is asked as `ldd` asks it, which runs none of its code.
fn missing_libraries(program: &Path) -> Option<String> {
    let trace = Command::new(program).env("LD_TRACE_LOADED_OBJECTS", "1").env("LC_ALL", "C").output().ok()?;
    let trace = String::from_utf8_lossy(&trace.stdout);
    let missing: indexmap::IndexSet<_> =
        trace.lines().filter_map(|line| line.trim().strip_suffix(" => not found")).collect();

    if missing.is_empty() {
        return None;
    }
    if missing.contains(DRIVER) {
        return Some(format!("this machine has no NVIDIA driver ({DRIVER} is not found)"));
    }
    Some(format!("NVIDIA's libraries are missing ({}); install the wheel again with its extra `[cuda]`", list(missing)))
}
