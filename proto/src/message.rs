//! The protobuf messages in `schema/`, and what can be derived from one alone.

use std::sync::LazyLock;

pub use generated::*;

use crate::id::{FilesystemId, InodeId};

#[expect(missing_docs, reason = "generated from the schema")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/sluicefs.v1.rs"));
}

/// The bits of a mode, as Linux has them.
pub mod mode {
    /// The bits that hold the type.
    pub const TYPE: u32 = 0o170_000;
    /// A regular file.
    pub const FILE: u32 = 0o100_000;
    /// A directory.
    pub const DIRECTORY: u32 = 0o040_000;
    /// A symbolic link.
    pub const SYMLINK: u32 = 0o120_000;
    /// A named pipe.
    pub const FIFO: u32 = 0o010_000;
    /// A character device.
    pub const CHARACTER_DEVICE: u32 = 0o020_000;
    /// A block device.
    pub const BLOCK_DEVICE: u32 = 0o060_000;
    /// A socket.
    pub const SOCKET: u32 = 0o140_000;
    /// The bits that `chmod` sets.
    pub const PERMISSIONS: u32 = 0o7777;
    /// Set-user-id.
    pub const SETUID: u32 = 0o4000;
    /// Set-group-id.
    pub const SETGID: u32 = 0o2000;
    /// Only owners may remove entries.
    pub const STICKY: u32 = 0o1000;
    /// Access to read.
    pub const READ: u32 = 4;
    /// Access to write.
    pub const WRITE: u32 = 2;
    /// Access to execute or search.
    pub const EXECUTE: u32 = 1;
}

impl Inode {
    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        self.mode & mode::TYPE == mode::FILE
    }

    /// Whether it is a directory.
    pub fn is_directory(&self) -> bool {
        self.mode & mode::TYPE == mode::DIRECTORY
    }

    /// Whether it is a symbolic link.
    pub fn is_symlink(&self) -> bool {
        self.mode & mode::TYPE == mode::SYMLINK
    }

    /// The inode whose read lease covers its attributes: its directory, if that has its only name.
    pub fn cover(&self) -> u64 {
        if self.links == 1 && !self.is_directory() { self.parent } else { self.id }
    }
}

impl Cluster {
    /// Whether the filesystem was made, and is gone. Ids are never used again, so that is final.
    pub fn has_deleted(&self, FilesystemId(id): FilesystemId) -> bool {
        (1..=self.last_filesystem).contains(&id) && self.filesystems.iter().all(|it| it.id != id)
    }
}

impl Account {
    /// Whose it is, and its limits.
    pub fn limits(&self) -> &Quota {
        static NONE: LazyLock<Quota> = LazyLock::new(Quota::default);
        self.quota.as_ref().unwrap_or_else(|| &NONE)
    }
}

impl Effort {
    /// Joins each of its counts with the other's.
    pub fn each(self, other: Self, join: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            read_bytes: join(self.read_bytes, other.read_bytes),
            written_bytes: join(self.written_bytes, other.written_bytes),
            operations: join(self.operations, other.operations),
        }
    }
}

impl Snapshot {
    /// Its root directory.
    pub fn root(&self) -> InodeId {
        InodeId::ROOT.in_snapshot(self.tag)
    }
}

impl Policy {
    /// Whoever set it.
    pub fn caller(&self) -> Caller {
        Caller { uid: self.uid, gid: self.gid, groups: self.groups.clone(), request: 0 }
    }
}

impl Schedule {
    /// Periods start at multiples of its interval in Unix time, so runs don't drift. A clock that
    /// was once far ahead must not hold them off.
    pub fn is_due(&self, last_ns: i64, now_ns: i64) -> bool {
        let period = |ns: i64| ns.unsigned_abs() / 1_000_000_000 / self.every_s.max(1);
        period(now_ns) > period(last_ns) || period(now_ns) + 1 < period(last_ns)
    }
}

impl Lock {
    /// Whether its range has every offset that a program can name.
    pub fn is_on_all_bytes(&self) -> bool {
        self.first == 0 && self.last >= i64::MAX.unsigned_abs()
    }

    /// Whether both are of one holder.
    pub fn has_owner_of(&self, other: &Self) -> bool {
        let holder = |lock: &Self| (lock.session, lock.owner, lock.whole_file);
        holder(self) == holder(other)
    }

    /// Whether they can't both be held.
    pub fn excludes(&self, other: &Self) -> bool {
        self.whole_file == other.whole_file
            && !self.has_owner_of(other)
            && (self.exclusive || other.exclusive)
            && self.first <= other.last
            && other.first <= self.last
    }
}

impl Recall {
    /// The inode that it is about.
    pub fn subject_or_file(&self) -> u64 {
        if self.file == 0 { self.subject } else { self.file }
    }
}

impl PackedFile {
    /// The file's attributes, with their defaults if the message lacks them.
    pub fn attributes(&self) -> &Inode {
        static NONE: LazyLock<Inode> = LazyLock::new(Inode::default);
        self.inode.as_ref().unwrap_or_else(|| &NONE)
    }

    /// Its inode and its extent, once the log entry at `index` has recorded it.
    pub fn recorded(&self, index: u64) -> (Inode, Option<Extent>) {
        let given = self.attributes();
        let length = u32::try_from(given.size).unwrap_or(u32::MAX);
        let extent =
            Extent { offset: 0, length, stripe: self.stripe, stripe_offset: self.stripe_offset };
        let inode = Inode {
            id: given.id,
            mode: mode::FILE | given.mode & mode::PERMISSIONS,
            uid: given.uid,
            gid: given.gid,
            links: 1,
            size: given.size,
            stored_bytes: given.size,
            atime_ns: given.atime_ns,
            mtime_ns: given.mtime_ns,
            ctime_ns: given.ctime_ns,
            data_version: index,
            parent: given.parent,
            version: index,
            access_acl: given.access_acl.clone(),
            extents: u32::from(length > 0),
            ..Inode::default()
        };
        (inode, (length > 0).then_some(extent))
    }
}

impl Extent {
    /// The file offset just past it.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.length.into())
    }

    /// The part of it that lies in `start..end`, if any.
    pub fn clip(&self, start: u64, end: u64) -> Option<Self> {
        let offset = start.max(self.offset);
        let length = u32::try_from(end.min(self.end()).checked_sub(offset)?).ok()?;
        let stripe_offset =
            self.stripe_offset.checked_add((offset - self.offset).try_into().ok()?)?;
        (length > 0).then_some(Self { offset, length, stripe: self.stripe, stripe_offset })
    }
}

impl Traffic {
    /// What has been added since an earlier reading.
    pub fn since(self, earlier: Self) -> Self {
        self.each(earlier, u64::saturating_sub)
    }

    /// The sum of both.
    pub fn and(self, other: Self) -> Self {
        self.each(other, u64::saturating_add)
    }

    fn each(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            gets: join(self.gets, other.gets),
            read_bytes: join(self.read_bytes, other.read_bytes),
            get_ns: join(self.get_ns, other.get_ns),
            written_bytes: join(self.written_bytes, other.written_bytes),
        }
    }
}

impl Failure {
    /// A failure whose code needs explaining.
    pub fn new(code: Code, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..code.into() }
    }
}

impl From<Code> for Failure {
    fn from(code: Code) -> Self {
        Self { code: code.into(), ..Self::default() }
    }
}

impl From<Code> for response::Answer {
    fn from(code: Code) -> Self {
        Self::Failure(code.into())
    }
}

/// Lets a caller name the type of answer that it expects.
macro_rules! answers {
    ($($variant:ident($message:ty)),*) => {$(
        impl TryFrom<response::Answer> for $message {
            type Error = Failure;

            fn try_from(answer: response::Answer) -> Result<Self, Failure> {
                match answer {
                    response::Answer::$variant(message) => Ok(message),
                    response::Answer::Failure(failure) => Err(failure),
                    _ => Err(Failure::new(Code::Unsupported, "the node gave another kind of answer")),
                }
            }
        }
    )*};
}

answers!(
    Done(Done),
    Cluster(Cluster),
    Filesystem(Filesystem),
    Session(Session),
    Renewal(Renewal),
    Outcomes(Outcomes),
    Inode(Inode),
    Map(FileMap),
    Listing(Listing),
    Summary(Summary),
    Garbage(Garbage),
    Verdicts(Verdicts),
    Volumes(Volumes),
    Scratch(Scratch),
    Measurement(Measurement),
    Found(Box<Found>),
    Recalls(Recalls),
    Xattrs(Xattrs),
    Locks(Locks),
    Duties(Duties),
    Stripes(Stripes),
    Candidates(Candidates),
    References(References),
    ScrubMark(ScrubMark),
    Examination(Examination),
    Promises(Promises),
    OrderState(OrderState),
    Expiries(Expiries),
    Snapshots(Snapshots),
    Policies(Policies),
    Receipts(Receipts),
    Tokens(Tokens),
    AuditEntries(AuditEntries),
    Accounts(Accounts),
    Clients(Clients)
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipping_an_extent_moves_its_place_in_the_stripe() {
        let extent = Extent { offset: 100, length: 50, stripe: 7, stripe_offset: 10 };
        assert_eq!(extent.clip(0, u64::MAX), Some(extent));
        assert_eq!(
            extent.clip(120, 130),
            Some(Extent { offset: 120, length: 10, stripe: 7, stripe_offset: 30 })
        );
        assert_eq!([extent.clip(0, 100), extent.clip(150, 200), extent.clip(160, 200)], [None; 3]);
    }
}
