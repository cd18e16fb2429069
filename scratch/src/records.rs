//! What is known of each job's folder: a TOML file each, in a folder that only their maker can enter.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::{Terms, tree};

/// A job's folder until it has its name.
pub const DRAFT: &str = ".folder";
const NEW_RECORD: &str = ".record";
const ENDING: &str = ".toml";
const VERSION: u32 = 1;

/// A job's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// In Unix seconds. Zero once its release has begun.
    pub expires: u64,
    /// The most that it may hold.
    pub quota_bytes: Option<u64>,
    /// The project by which its file system enforces that.
    pub project: Option<u32>,
    /// These tell it from anything that takes its name. They are text, since TOML's numbers are signed.
    #[serde(with = "as_text")]
    pub(crate) inode: u64,
    #[serde(with = "as_text")]
    pub(crate) born_ns: u64,
}

mod as_text {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(number: &u64, sink: S) -> Result<S::Ok, S::Error> {
        sink.collect_str(number)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(source: D) -> Result<u64, D::Error> {
        String::deserialize(source)?.parse().map_err(D::Error::custom)
    }
}

impl Record {
    pub(crate) fn new(terms: Terms, project: Option<u32>, (inode, born_ns): (u64, u64)) -> Self {
        Self {
            version: VERSION,
            expires: terms.expires.max(1),
            quota_bytes: terms.quota_bytes,
            project,
            inode,
            born_ns,
        }
    }

    pub(crate) fn released(self) -> Self {
        Self { expires: 0, ..self }
    }

    pub(crate) fn is_being_released(&self) -> bool {
        self.expires == 0
    }
}

pub struct Records(OwnedFd);

impl Records {
    pub fn open(root: BorrowedFd) -> io::Result<Self> {
        let uid = rustix::process::geteuid().as_raw();
        let name = format!(".sluicefs-scratch-{uid}");
        let made = rustix::fs::mkdirat(root, &name, Mode::RWXU);
        let Some(found) = tree::find(root, name.as_bytes())? else {
            return Err(made.err().map_or_else(|| io::ErrorKind::NotFound.into(), Into::into));
        };
        let stat = rustix::fs::fstat(&found)?;
        if stat.st_uid != uid || stat.st_mode & 0o022 != 0 {
            return Err(io::Error::other(format!(
                "other users own its folder {name}, or can change it; remove that"
            )));
        }
        tree::open(&found).map(Self)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        Ok(rustix::fs::openat(&self.0, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Whoever changes a record holds this.
    pub fn lock(&self) -> io::Result<File> {
        let folder = self.file(".", OFlags::DIRECTORY)?;
        folder.lock().map(|()| folder)
    }

    /// A new, empty folder.
    pub fn draft(&self) -> io::Result<OwnedFd> {
        _ = rustix::fs::unlinkat(&self.0, DRAFT, AtFlags::REMOVEDIR);
        rustix::fs::mkdirat(&self.0, DRAFT, Mode::RWXU)?;
        self.file(DRAFT, OFlags::DIRECTORY).map(Into::into)
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in rustix::fs::Dir::read_from(&self.0)? {
            names.extend(
                entry?
                    .file_name()
                    .to_str()
                    .ok()
                    .and_then(|it| it.strip_suffix(ENDING))
                    .map(String::from),
            );
        }
        names.sort();
        Ok(names)
    }

    pub fn load(&self, name: &str) -> io::Result<Option<Record>> {
        let mut text = String::new();
        match self.file(&format!("{name}{ENDING}"), OFlags::RDONLY) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?.read_to_string(&mut text)?,
        };
        let record = toml::from_str(&text).ok().filter(|record: &Record| record.version == VERSION);
        record.map(Some).ok_or_else(|| {
            io::Error::other("its record is damaged, or of a later version; it is left alone")
        })
    }

    pub fn store(&self, name: &str, record: &Record) -> io::Result<()> {
        let mut file = self.file(NEW_RECORD, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
        file.write_all(toml::to_string(record).map_err(io::Error::other)?.as_bytes())?;
        file.sync_data()?;
        rustix::fs::renameat(&self.0, NEW_RECORD, &self.0, format!("{name}{ENDING}"))?;
        Ok(rustix::fs::fsync(&self.0)?)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.0, format!("{name}{ENDING}"), AtFlags::empty())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_version_1_opens() {
        let top = tempfile::tempdir().unwrap();
        let records = Records::open(File::open(top.path()).unwrap().as_fd()).unwrap();
        let text = "version = 1\nexpires = 100\nquota_bytes = 4096\nproject = 7\n\
            inode = \"18446744073709551615\"\nborn_ns = \"5\"\n";
        let mut file = records.file("job.toml", OFlags::WRONLY | OFlags::CREATE).unwrap();
        file.write_all(text.as_bytes()).unwrap();
        let terms = Terms { expires: 100, quota_bytes: Some(4096), owner: None };
        assert_eq!(records.load("job").unwrap(), Some(Record::new(terms, Some(7), (u64::MAX, 5))));
    }
}
