//! Generates the protobuf messages, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=schema");
    let schema = protox::compile(["control.proto"], ["schema"])?;
    prost_build::Config::new().skip_debug([".sluicefs.v1.Access"]).compile_fds(schema)?;
    Ok(())
}
