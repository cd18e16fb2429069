//! The SluiceFS client: POSIX-like calls on a filesystem, with no mount and no tokio.
//!
//! Programs start at [`library`], whose calls block, take paths, survive `fork` and read into host
//! or GPU memory. The rest of this crate is the `async` core beneath it and the mount.
//!
//! [`Cluster`] finds each group's leader, and [`Filesystem`] holds a session with one of them.
//! A write to a [`File`] is copied into the open stripe's chunk. Each full chunk is put to all the
//! devices of a set at once; at a sync, a close, or after a second, the stripe is committed through
//! Raft. A read looks up the file's extents and gets the bytes from any copy, ahead of need when
//! reads are sequential.
//!
//! A client that takes leases answers from its `cache` of names, attributes and maps until they are
//! recalled, and packs small files that it makes in `bulk` into shared stripes. Given local drives, it keeps
//! copies of what it reads in a `tier`, and can write back: its stripes then stay on the host until they `drain`.
//!
//! That logic is plain `async` Rust over an [`Environment`], and names no runtime, so the simulator
//! runs it as it is. [`Cluster::connect`] gives it the real one: the client's own I/O threads. Its
//! futures can be awaited anywhere, or run with `futures::executor::block_on`, and dropping one
//! harms nothing, though a change that was under way may still happen.

mod bulk;
mod cache;
mod cluster;
pub mod config;
mod drain;
mod environment;
mod error;
mod file;
mod filesystem;
mod fork;
mod gpu;
mod host;
pub mod library;
mod lock;
mod mounts;
mod options;
mod path;
mod runtime;
mod session;
mod stripe;
mod tier;
mod volumes;

pub use sluicefs_fabric::{
    Buffer, BufferPool, CallerMemory, DeviceAddress, Payload, ShardOp, ShardOutput, TransportChoice,
};
pub use sluicefs_proto::id::InodeId;
pub use sluicefs_proto::message::{
    Allocate, Caller, Inode, Listing, Lock, NewTime, Recall, Rename, SetAttributes, SetXattr,
    Succeed,
};

pub use self::cache::Receipt;
pub use self::cluster::Cluster;
pub use self::drain::{Originals, WriteBack};
pub use self::environment::{Clock, Environment, LinkError, Metadata, Shards};
pub use self::error::{Error, Result};
pub use self::file::{Data, File, Held, OpenOptions, Placed, Position, Sought};
pub use self::filesystem::{Filesystem, Inheritance, Loss, NewMode, Space, split_name};
pub use self::host::channel;
pub use self::mounts::{Entry as MountEntry, MountIdentity, Mounted};
pub use self::options::{Access, Credential, Local, Manner, Options, TierOptions};
pub use self::path::this_process;
pub use self::session::Kept;
pub use self::stripe::{Encoded, Placement, StripeIo};
pub use self::tier::{Claim, OriginalFiles, describe_tier};
