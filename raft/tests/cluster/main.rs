//! Groups in memory under virtual time. The harness checks on every step that a term has one
//! leader, that replicas agree on every entry, and that no caller sees an older state than an
//! earlier caller did.

mod chaos;
#[path = "../doubles/mod.rs"]
mod doubles;
mod elections;
mod harness;
#[path = "../machine/mod.rs"]
mod machine;
mod membership;
mod requests;
mod single;
mod snapshots;
