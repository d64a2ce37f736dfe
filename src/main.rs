fn main() -> std::process::ExitCode {
    loradeck::main()
}
