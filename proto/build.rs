//! Generates the protobuf messages, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=schema");
    let schema = protox::compile(["backup.proto", "control.proto", "tier.proto"], ["schema"])?;
    let mut config = prost_build::Config::new();
    config.skip_debug([".sluicefs.v1.Access"]);
    for large in [
        "Response.answer.found",
        "Operation.kind.set_policy",
        "Operation.audit",
        "Upkeep.report",
        "Cluster.token",
        "Request.ask.node_report",
        "Request.ask.change_token",
        "Relayed.permit",
        "Delegated.permit",
    ] {
        config.boxed(format!(".sluicefs.v1.{large}"));
    }
    config.compile_fds(schema)?;
    Ok(())
}
