//! Measures a cluster, and names what is slow. It changes no stored data.
//!
//! A [`fabric::survey`] borrows a scratch volume from each node, in RAM or on a device. It puts a
//! [`fabric::load`] on each from this machine, has every other node do the same, and
//! [compares](fabric::findings) the results.

pub mod fabric;
