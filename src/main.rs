//! The `loradeck` program.

fn main() -> std::process::ExitCode {
    // Then `cuda:1` is the card that `nvidia-smi` numbers 1.
    if std::env::var_os("CUDA_DEVICE_ORDER").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var("CUDA_DEVICE_ORDER", "PCI_BUS_ID") };
    }
    loradeck::main()
}
