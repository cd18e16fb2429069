//! The two ways to the files: the kernel, and the library.

use std::ffi::OsString;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fs, io};

use rustix::fs::Advice;
use sluicefs_client::library::{Connection, Handle};

/// A way to files.
pub trait Place: Sync {
    /// Makes one folder.
    fn make_folder(&self, path: &Path) -> io::Result<()>;
    /// Makes a file, and opens it for writing.
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>>;
    /// Opens a file for reading.
    fn open(&self, path: &Path) -> io::Result<Box<dyn File>>;
    /// Each name in a folder, and whether it is a folder's. It takes the attributes of each.
    fn list(&self, path: &Path) -> io::Result<Vec<(OsString, bool)>>;
    /// Moves a name.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file, or an empty folder.
    fn remove(&self, path: &Path, is_folder: bool) -> io::Result<()>;
    /// Has this host's kernel drop the pages of the files beneath `folder`, if it has any.
    fn drop_pages(&self, folder: &Path) -> io::Result<()>;
    /// How much could be written in `folder`, if its file system says.
    fn free_bytes(&self, folder: &Path) -> io::Result<Option<u64>>;
}

/// One that is open.
pub trait File {
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Fills all of `buffer`.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    fn close(self: Box<Self>) -> io::Result<()>;
}

/// Whatever file system a path leads to.
pub struct Mounted;

pub fn remove_tree(place: &dyn Place, folder: &Path) -> io::Result<()> {
    visit_tree(place, folder, &|path, is_folder| place.remove(path, is_folder))
}

/// A folder comes after what is in it.
fn visit_tree(
    place: &dyn Place,
    folder: &Path,
    visit: &dyn Fn(&Path, bool) -> io::Result<()>,
) -> io::Result<()> {
    for (name, is_folder) in place.list(folder)? {
        let path = folder.join(name);
        if is_folder { visit_tree(place, &path, visit)? } else { visit(&path, false)? }
    }
    visit(folder, true)
}

impl Place for Mounted {
    fn make_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(fs::File::create(path)?))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(fs::File::open(path)?))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<(OsString, bool)>> {
        let describe = |entry: fs::DirEntry| Ok((entry.file_name(), entry.metadata()?.is_dir()));
        fs::read_dir(path)?.map(|entry| describe(entry?)).collect()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path, is_folder: bool) -> io::Result<()> {
        if is_folder { fs::remove_dir(path) } else { fs::remove_file(path) }
    }

    fn drop_pages(&self, folder: &Path) -> io::Result<()> {
        // Dirty pages would stay.
        rustix::fs::syncfs(fs::File::open(folder)?)?;
        visit_tree(self, folder, &|path, _| {
            Ok(rustix::fs::fadvise(fs::File::open(path)?, 0, None, Advice::DontNeed)?)
        })
    }

    /// Mounts of object stores may report no blocks at all.
    fn free_bytes(&self, folder: &Path) -> io::Result<Option<u64>> {
        let space = rustix::fs::statvfs(folder)?;
        Ok((space.f_blocks > 0).then(|| space.f_bavail.saturating_mul(space.f_frsize)))
    }
}

impl File for fs::File {
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_all()
    }

    /// What a close fails to save is missed when it is read.
    fn close(self: Box<Self>) -> io::Result<()> {
        Ok(())
    }
}

impl Place for Connection {
    fn make_folder(&self, path: &Path) -> io::Result<()> {
        Ok(self.make_directory(path, 0o777)?)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(Self::create(self, path)?))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(Self::open(self, path)?))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<(OsString, bool)>> {
        Ok(Self::list(self, path)?
            .into_iter()
            .map(|(name, inode)| (name, inode.is_directory()))
            .collect())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        Ok(Self::rename(self, from, to)?)
    }

    fn remove(&self, path: &Path, is_folder: bool) -> io::Result<()> {
        Ok(if is_folder { self.remove_directory(path) } else { self.remove_file(path) }?)
    }

    fn drop_pages(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn free_bytes(&self, folder: &Path) -> io::Result<Option<u64>> {
        Ok(Some(self.space_at(folder)?.free_bytes))
    }
}

impl File for Handle {
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        Ok(self.write_at(offset, bytes)?)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let is_whole = self.read_at(offset, buffer)? == buffer.len();
        is_whole.then_some(()).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(Self::sync(self)?)
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        Ok(Self::close(&self)?)
    }
}
