//! The `sluicefs` binary, used as people use it: real nodes, real mounts and real signals.

mod bad_input;
mod bench;
mod capacity;
mod capture;
mod coherence;
mod copies;
mod crashes;
mod library;
mod lifecycle;
mod machine;
mod ports;
mod rig;
mod users;
mod volumes;
