//! The files that C programs build with match the source.

use std::{env, fs};

#[test]
fn the_committed_header_is_what_cbindgen_generates() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate();
    let mut generated = Vec::new();
    bindings.unwrap().write(&mut generated);
    if env::var_os("TIERLINE_WRITE_HEADER").is_some() {
        fs::write("include/tierline.h", &generated).unwrap();
    }
    assert!(
        fs::read("include/tierline.h").unwrap() == generated,
        "tierline.h is stale; run `TIERLINE_WRITE_HEADER=1 cargo test -p tierline-capi`"
    );
}

#[test]
fn the_pkg_config_file_has_the_crates_version() {
    let line = concat!("\nVersion: ", env!("CARGO_PKG_VERSION"), "\n");
    assert!(fs::read_to_string("tierline.pc").unwrap().contains(line));
}
