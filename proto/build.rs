//! Generates the protobuf messages, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=schema");
    let schema = protox::compile(["control.proto", "tier.proto"], ["schema"])?;
    let mut config = prost_build::Config::new();
    config.skip_debug([".sluicefs.v1.Access"]).boxed(".sluicefs.v1.Response.answer.found");
    config.compile_fds(schema)?;
    Ok(())
}
