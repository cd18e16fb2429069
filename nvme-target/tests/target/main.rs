//! The target through its public interface: drives on real files, and hosts over loopback.

mod allocation;
#[path = "../../../fabric/tests/counting/mod.rs"]
mod counting;
mod drives;
mod gate;
mod limits;
mod rig;
mod shards;
mod tickets;
mod volumes;
