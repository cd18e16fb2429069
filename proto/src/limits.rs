//! The limits and times that clients and metadata nodes agree on.

use std::time::Duration;

/// The version of the control protocol.
pub const PROTOCOL_VERSION: u32 = 1;
/// The highest feature level whose behaviour this version has.
pub const FEATURE_LEVEL: u32 = 2;
/// The level that brings stored tokens, the audit log, changes of quotas and deletion of filesystems.
pub const SHARING_LEVEL: u32 = 2;
/// The longest hello, which is read before the sender is known.
pub const MAX_HELLO_BYTES: usize = 4 << 10;
/// The longest request. It must fit in one Raft entry.
pub const MAX_REQUEST_BYTES: usize = 3 << 19;
/// The longest response or Raft frame.
pub const MAX_FRAME_BYTES: usize = 9 << 20;

/// The longest name in a directory.
pub const MAX_NAME_BYTES: usize = 255;
/// The longest target of a symbolic link.
pub const MAX_TARGET_BYTES: usize = 4095;
/// The largest file: 1 PiB.
pub const MAX_FILE_BYTES: u64 = 1 << 50;
/// The most extents in a file.
pub const MAX_FILE_EXTENTS: u32 = 1 << 24;
/// The most names of a file.
pub const MAX_LINKS: u32 = 65_000;
/// The longest value of an extended attribute. Its name is limited as a file's is.
pub const MAX_XATTR_BYTES: usize = 64 << 10;
/// The most extended attributes of an inode. Their names fit the 64 KiB that Linux can list.
pub const MAX_XATTRS: u32 = 255;
/// The most bytes in the names and values of one inode's extended attributes.
pub const MAX_INODE_XATTR_BYTES: usize = 256 << 10;
/// The most entries in an ACL.
pub const MAX_ACL_ENTRIES: usize = 250;
/// The most locked ranges of a file.
pub const MAX_FILE_LOCKS: usize = 4096;
/// The most write leases of a session.
pub const MAX_WRITE_LEASES: usize = 4096;
/// The most quota that a session can set aside.
pub const MAX_RESERVED_BYTES: u64 = 256 << 20;
/// Files below this size can be created under a write lease, and listings carry their maps.
pub const SMALL_FILE_BYTES: u64 = 1 << 20;
/// The most files that one pack records and removes.
pub const MAX_PACK_FILES: usize = 2048;
/// The most files that a client has made or removed under write leases, and has yet to record.
pub const MAX_PENDING_FILES: usize = 3 * MAX_PACK_FILES;
/// The most directories that one pack's files can be in.
pub const MAX_PACK_DIRECTORIES: usize = 256;
/// The longest stripe.
pub const MAX_STRIPE_BYTES: u32 = 256 << 20;
/// The most chunks in a stripe.
pub const MAX_STRIPE_CHUNKS: usize = 1024;
/// The most writes in one commit.
pub const MAX_COMMIT_WRITES: usize = 4096;
/// The most chunks in one relocation.
pub const MAX_CHUNK_MOVES: usize = 1024;
/// An extent below this length is short. Compaction joins runs of them.
pub const SHORT_EXTENT_BYTES: u32 = 256 << 10;
/// The most files in one commit. Its outcome has each one's inode, and must fit in a row.
pub const MAX_COMMIT_FILES: usize = 256;
/// The most operations in one batch.
pub const MAX_BATCH_OPERATIONS: usize = 1024;
/// The most different files that one session has open.
pub const MAX_OPEN_INODES: usize = 1 << 17;
/// The most entries in one page of a listing.
pub const MAX_LISTING_ENTRIES: u32 = 1024;
/// The most turns of one order that have not landed. Further changes wait.
pub const MAX_ORDER_TURNS: u64 = 1 << 16;
/// The most snapshots of a filesystem that have names.
pub const MAX_NAMED_SNAPSHOTS: u32 = 1000;
/// The most that have none.
pub const MAX_TRANSIENT_SNAPSHOTS: u32 = 500;
/// The most policies of a filesystem.
pub const MAX_POLICIES: usize = 64;
/// The most filesystems of a cluster. Each costs its voters two threads and a cache.
pub const MAX_FILESYSTEMS: usize = 256;
/// The most tokens of a cluster.
pub const MAX_TOKENS: u32 = 10_000;
/// The most quotas of a filesystem's directories and users.
pub const MAX_QUOTAS: u32 = 4096;
/// The most users whose effort one client counts.
pub const MAX_METERED_USERS: usize = 64;
/// The cursor of a directory's first entry. Those below it stand for `.` and `..`.
pub const FIRST_CURSOR: u64 = 3;

/// Inode numbers in one grant. Each range starts at a multiple of this.
pub const INODE_RANGE: u64 = 1 << 16;
/// Stripe ids in one grant. Each range starts at a multiple of this.
pub const STRIPE_RANGE: u64 = 1 << 20;

/// How long a leader keeps a session that it does not hear from.
pub const SESSION_TERM: Duration = Duration::from_secs(30);
/// How long read leases last, from when their renewal was sent.
pub const LEASE_TERM: Duration = Duration::from_secs(3);
/// How long a ticket lasts. The nodes' clocks must agree to within half of it.
pub const TICKET_TERM: Duration = Duration::from_secs(300);
/// How often a node reports to the cluster's leader.
pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);
