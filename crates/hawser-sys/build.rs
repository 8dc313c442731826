fn main() {
    println!("cargo::rerun-if-changed=src/mpir.c");
    // Debuggers look the table's type up.
    cc::Build::new()
        .file("src/mpir.c")
        .debug(true)
        .flag("-g2")
        .warnings_into_errors(true)
        .compile("hawser_mpir");
}
