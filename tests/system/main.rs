//! The `sluicefs` binary, used as people use it: real nodes, real mounts and real signals.

mod bad_input;
mod bench;
mod cache;
mod capacity;
mod capture;
mod coherence;
mod copies;
mod crashes;
mod full_disks;
mod healing;
mod leases;
mod library;
mod lifecycle;
mod locks;
mod machine;
mod model;
mod mounts;
mod operations;
mod ports;
mod posix;
mod rig;
mod scratch;
mod takeover;
mod users;
mod volumes;
mod write_back;
