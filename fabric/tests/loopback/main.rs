//! The two ends against each other, and each against a scripted peer, over loopback.
//!
//! Everything in a test runs on its one thread, so what one end sends is seen in the pieces that it
//! was sent in. The host's clock moves only when a test moves it.

mod allocation;
mod controller;
#[path = "../counting/mod.rs"]
mod counting;
mod faults;
mod host_queue;
mod operations;
mod peer;
mod relay;
mod rig;
mod target_queue;
