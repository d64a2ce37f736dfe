//! Compiles the CUDA kernels, when the `cuda` feature is on.
//!
//! There is one fat binary for each element type. It holds machine code for each generation of card from compute
//! capability 8.0 on that this nvcc knows, so that no first start waits for the driver's compiler, and PTX for the rest.

use std::{
    env,
    error::Error,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Machine code for one of these also runs on the cards with a higher minor version, such as 8.6 and 8.9.
const GENERATIONS: [&str; 4] = ["sm_80", "sm_90", "sm_100", "sm_120"];

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed=kernels");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let (nvcc, known) = find_nvcc()?;
    let codes: Vec<_> = GENERATIONS.into_iter().filter(|code| known.lines().any(|line| line == *code)).collect();
    let start = |element: &str| {
        let image = out.join(format!("{element}.fatbin"));
        let compiler = Command::new(&nvcc)
            .args(["--fatbin", "-std=c++17", "-O3", "-Ikernels/card", "kernels/module.cu", "-arch=compute_80"])
            .args([format!("-code=compute_80,{}", codes.join(",")), format!("-DELEMENT={element}")])
            .args(["-Xfatbin=-compress-all", "-o"])
            .arg(&image)
            .spawn();
        (image, compiler)
    };
    let mut hasher = DefaultHasher::new();
    for (image, compiler) in ["bf16", "f16", "f32"].map(start) {
        if !compiler?.wait()?.success() {
            return Err(format!("nvcc could not make {}", image.display()).into());
        }
        fs::read(image)?.hash(&mut hasher);
    }
    println!("cargo::rustc-env=KERNELS_HASH={:016x}", hasher.finish());
    Ok(())
}

/// The compiler, and the kinds of card that it can make machine code for.
fn find_nvcc() -> Result<(PathBuf, String)> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).chain(["/usr/local/cuda".into()]);
    let candidates = env::var_os("NVCC").map(PathBuf::from).into_iter().chain(["nvcc".into()]);
    for nvcc in candidates.chain(toolkits.map(|toolkit| Path::new(&toolkit).join("bin/nvcc"))) {
        if let Ok(output) = Command::new(&nvcc).arg("--list-gpu-code").output() {
            return Ok((nvcc, String::from_utf8(output.stdout)?));
        }
    }
    Err("the `cuda` feature needs nvcc: install the CUDA toolkit, and put its bin folder on PATH".into())
}
