//! The `loradeck` program.

fn main() -> std::process::ExitCode {
    loradeck::main()
}
