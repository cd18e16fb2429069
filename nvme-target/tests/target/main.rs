//! The target through its public interface: drives on real files, and hosts over loopback.

mod allocation;
mod drives;
mod limits;
mod rig;
mod shards;
mod tickets;
mod volumes;
