//! Generates the protobuf messages, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=schema");
    prost_build::compile_fds(protox::compile(["control.proto"], ["schema"])?)?;
    Ok(())
}
