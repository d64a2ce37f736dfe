//! The `loradeck` binary. It sets what must be set before any thread starts, and calls the library's `main`.

fn main() -> std::process::ExitCode {
    // Number the GPUs as `nvidia-smi` does, so that `cuda:1` is its GPU 1.
    if std::env::var_os("CUDA_DEVICE_ORDER").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var("CUDA_DEVICE_ORDER", "PCI_BUS_ID") };
    }
    loradeck::main()
}
