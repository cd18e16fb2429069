//! The `sluicefs` command.

fn main() {}
