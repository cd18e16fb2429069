//! Generates the gRPC services, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=schema");
    let schema = protox::compile(["csi.proto"], ["schema"])?;
    Ok(tonic_prost_build::configure()
        .build_client(false)
        .build_transport(false)
        .compile_fds(schema)?)
}
