//! `include/sluicefs.h` is what the source gives. `UPDATE=1 cargo test -p sluicefs-c` rewrites it.

use std::{env, fs};

#[test]
fn the_header_is_up_to_date() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate();
    let mut header = Vec::new();
    bindings.unwrap().write(&mut header);
    if env::var_os("UPDATE").is_some() {
        fs::write("include/sluicefs.h", &header).unwrap();
    }
    assert!(fs::read("include/sluicefs.h").unwrap() == header, "run this with UPDATE=1");
}
