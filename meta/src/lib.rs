//! The metadata of a cluster: what nodes and filesystems there are, and each filesystem's names,
//! extents, stripes and sessions. It never sees file data.
//!
//! A request reaches [`Server`] over TLS and goes to the thread of its [`Group`]. There the group's
//! service turns a change into a Raft entry, which the state machine (`cluster` or `filesystem`)
//! applies on every member, or holds a query until a quorum confirms the leader and answers it from
//! the applied rows.
//!
//! Only `server` has sockets, threads or a clock. Everything else runs unchanged in the simulator.

mod cluster;
mod filesystem;
mod group;
mod refusal;
mod server;
mod service;
mod table;

pub use filesystem::audit::audit;
pub use group::{Group, Output, Role};
pub use server::{Credentials, Server, ServerConfig, ServerError, admin_token, bootstrap};
pub use service::Sender;
