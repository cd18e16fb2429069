//! The device back ends on emulated NVMe drives, whose contents are lost. The guest's suites run
//! these one at a time, and name the drives in the environment.

#[path = "../../../fabric/tests/counting/mod.rs"]
mod counting;
mod polled;
mod rig;
mod vfio;
