//! Local folders for jobs, each with a time to live and a quota. It knows nothing of a cluster.
//!
//! A [`Root`] makes each folder, and keeps a record of it where the job can't reach. Only a folder
//! that is still the one in its record is ever deleted, by a walk (`tree`) that follows no link and
//! enters no other mount. The file system enforces a quota if it has `projects`.

mod owner;
mod projects;
mod records;
#[cfg(test)]
mod tests;
mod tree;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, RenameFlags};

pub use self::owner::Owner;
pub use self::records::Record;
use self::records::Records;

/// Leaves room for the ending of its record's name.
const MAX_NAME_BYTES: usize = 200;

/// Why something was not done.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It can't be, as asked.
    #[error("{0}")]
    Refused(String),
    /// The system said no.
    #[error("{}: {cause}", path.display())]
    System {
        /// To what.
        path: PathBuf,
        /// Its reason.
        cause: io::Error,
    },
}

type Result<T> = std::result::Result<T, Error>;

/// What a job's folder is to be.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// In Unix seconds.
    pub expires: u64,
    /// The most that it may hold.
    pub quota_bytes: Option<u64>,
    /// Whose it is, if not the caller's.
    pub owner: Option<Owner>,
}

/// A folder that holds jobs' folders, and perhaps other things. Each user sees those that they made.
pub struct Root {
    path: PathBuf,
    fd: OwnedFd,
    records: Records,
}

fn check_name(name: &str) -> Result<()> {
    let is_plain =
        !name.starts_with('.') && !name.contains(|it: char| it == '/' || it.is_control());
    if is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "{name:?} can't name a job; give up to {MAX_NAME_BYTES} bytes with no slash, and no dot first"
    )))
}

impl Root {
    /// The folder must exist.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let (path, fd) = (path.canonicalize()?, OwnedFd::from(std::fs::File::open(path)?));
            io::Result::Ok(Self { records: Records::open(fd.as_fd())?, path, fd })
        };
        open().map_err(|cause| Error::System { path: path.into(), cause })
    }

    /// Where a job's folder is.
    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    fn failed(&self, name: &str) -> impl Fn(io::Error) -> Error {
        let path = self.path_of(name);
        move |cause| Error::System { path: path.clone(), cause }
    }

    /// The jobs' names, in order.
    pub fn names(&self) -> Result<Vec<String>> {
        self.records.names().map_err(self.failed(""))
    }

    /// `None` if it has been released.
    pub fn record(&self, name: &str) -> Result<Option<Record>> {
        self.records.load(name).map_err(self.failed(name))
    }

    /// `None` if the name is free, or something else has taken it.
    fn folder(&self, name: &str, record: &Record) -> io::Result<Option<OwnedFd>> {
        let Some(folder) = tree::find(self.fd.as_fd(), name.as_bytes())? else { return Ok(None) };
        Ok((tree::identity(folder.as_fd())? == (record.inode, record.born_ns)).then_some(folder))
    }

    /// What the job's files take on the drive.
    pub fn used_bytes(&self, name: &str, record: &Record) -> Result<u64> {
        let measure = || self.folder(name, record)?.map_or(Ok(0), tree::measure);
        measure().map_err(self.failed(name))
    }

    /// Makes a job's folder. If the job has one, that gets the new terms and keeps its files.
    pub fn create(&self, name: &str, terms: Terms) -> Result<Record> {
        check_name(name)?;
        if self.record(name)?.is_some_and(|record| record.is_being_released()) {
            self.release(name)?;
        }
        let failed = self.failed(name);
        let _lock = self.records.lock().map_err(&failed)?;
        let earlier = self.record(name)?;
        if earlier.is_some_and(|record| record.is_being_released()) {
            return Err(Error::Refused(format!("{name} is being released; try again")));
        }
        let kept = earlier
            .and_then(|record| self.folder(name, &record).transpose())
            .transpose()
            .map_err(&failed)?;
        if kept.is_none() && rustix::fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW).is_ok() {
            let path = self.path_of(name);
            return Err(Error::Refused(format!(
                "{} exists, and is no job's scratch; choose another name",
                path.display()
            )));
        }
        let earlier_quota = kept.as_ref().and(earlier).and_then(|record| record.quota_bytes);
        terms.quota_bytes.map_or(Ok(()), |bytes| self.check_room(name, bytes))?;
        let terms = Terms { quota_bytes: terms.quota_bytes.or(earlier_quota), ..terms };
        self.furnish(name, terms, earlier, kept).map_err(failed)
    }

    /// A new folder gets its name last, so that a crash leaves none without a record.
    fn furnish(
        &self,
        name: &str,
        terms: Terms,
        earlier: Option<Record>,
        kept: Option<OwnedFd>,
    ) -> io::Result<Record> {
        let is_new = kept.is_none();
        let folder = tree::open(&kept.map_or_else(|| self.records.draft(), Ok)?)?;
        let (inode, born_ns) = tree::identity(folder.as_fd())?;
        let mut project = earlier.and_then(|record| record.project);
        if is_new && terms.quota_bytes.is_some() && projects::are_enforced(folder.as_fd()) {
            project = Some(project.map_or_else(|| projects::unused(folder.as_fd(), inode), Ok)?);
        }
        let record = Record::new(terms, project, (inode, born_ns));
        self.records.store(name, &record)?;
        if let Some(project) = project {
            projects::limit(folder.as_fd(), project, terms.quota_bytes.unwrap_or(0))?;
            projects::assign(folder.as_fd(), project)?;
        }
        if let Some(Owner { uid, gid }) = terms.owner {
            std::os::unix::fs::fchown(&folder, Some(uid), gid)?;
        }
        if is_new {
            rustix::fs::fchmod(&folder, Mode::RWXU)?;
            rustix::fs::renameat_with(
                self.records.fd(),
                records::DRAFT,
                &self.fd,
                name,
                RenameFlags::NOREPLACE,
            )?;
        }
        Ok(record)
    }

    /// The quotas together must fit on the drive, beside whatever else it holds.
    fn check_room(&self, name: &str, quota_bytes: u64) -> Result<()> {
        let drive =
            rustix::fs::fstatvfs(&self.fd).map_err(|cause| self.failed("")(cause.into()))?;
        let (free_bytes, mut quotas) = (drive.f_bavail.saturating_mul(drive.f_frsize), Vec::new());
        for other in self.names()? {
            let record = self.record(&other).ok().flatten();
            let bytes = if other == name {
                Some(quota_bytes)
            } else {
                record.and_then(|it| it.quota_bytes)
            };
            quotas.extend(record.zip(bytes).map(|(record, bytes)| (other, record, bytes)));
        }
        let new_bytes =
            if quotas.iter().any(|(other, ..)| other == name) { 0 } else { quota_bytes };
        let mut promised_bytes = quotas.iter().fold(new_bytes, |sum, it| sum.saturating_add(it.2));
        // What they have used is not free, and is part of their quotas. Finding it out takes a walk.
        for (other, record, bytes) in &quotas {
            if promised_bytes > free_bytes {
                promised_bytes -= self.used_bytes(other, record)?.min(*bytes);
            }
        }
        let short_mib = promised_bytes.saturating_sub(free_bytes).div_ceil(1 << 20);
        let why = format!(
            "{} lacks {short_mib} MiB for that quota, beside the other jobs'; ask for less",
            self.path.display()
        );
        if short_mib == 0 { Ok(()) } else { Err(Error::Refused(why)) }
    }

    /// Deletes a job's folder. Returns whether it had one.
    pub fn release(&self, name: &str) -> Result<bool> {
        check_name(name)?;
        self.release_by(name, u64::MAX)
    }

    /// The same, if it has expired by that Unix time.
    pub fn release_by(&self, name: &str, now: u64) -> Result<bool> {
        let release = || {
            let record = {
                let _lock = self.records.lock()?;
                let Some(record) = self.records.load(name)?.filter(|it| it.expires <= now) else {
                    return Ok(false);
                };
                let record = record.released();
                // A full drive must not stand in the way of emptying it.
                _ = self.records.store(name, &record);
                record
            };
            // It may take long, and holds up no other job.
            self.folder(name, &record)?.map_or(Ok(()), tree::empty)?;
            let _lock = self.records.lock()?;
            if self
                .records
                .load(name)?
                .is_some_and(|it| it.inode == record.inode && it.expires <= now)
            {
                if self.folder(name, &record)?.is_some() {
                    rustix::fs::unlinkat(&self.fd, name, AtFlags::REMOVEDIR)?;
                }
                record
                    .project
                    .map_or(Ok(()), |project| projects::limit(self.fd.as_fd(), project, 0))?;
                self.records.remove(name)?;
            }
            Ok(true)
        };
        release().map_err(self.failed(name))
    }
}
