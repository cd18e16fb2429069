//! Walking a job's folder, which the job may have filled with traps and may still be changing.
//!
//! Every step goes from an open folder to a name in it, follows no link, and enters no other mount.

use std::collections::HashSet;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Dir, Mode, OFlags, RenameFlags, Statx, StatxFlags};
use rustix::io::Errno;

/// Each level takes a descriptor. What lies deeper is moved to the top to be deleted, and is not measured.
const MAX_DEPTH: usize = 64;

fn stat(folder: BorrowedFd, name: &[u8]) -> rustix::io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    rustix::fs::statx(
        folder,
        name,
        flags,
        StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID,
    )
}

/// Its inode, and its time of birth where the file system keeps one.
pub fn identity(folder: BorrowedFd) -> io::Result<(u64, u64)> {
    let Statx { stx_ino, stx_btime: born, .. } = stat(folder, b"")?;
    Ok((
        stx_ino,
        born.tv_sec.cast_unsigned().wrapping_mul(1_000_000_000).wrapping_add(born.tv_nsec.into()),
    ))
}

/// A bind mount has its device's numbers, and differs only in the mount's id.
fn mount_of(folder: BorrowedFd) -> io::Result<(u32, u32, u64)> {
    let found = stat(folder, b"")?;
    Ok((found.stx_dev_major, found.stx_dev_minor, found.stx_mnt_id))
}

/// Points at the folder of that name, whatever its permissions. `None` if there is no folder.
pub fn find(parent: BorrowedFd, name: &[u8]) -> io::Result<Option<OwnedFd>> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    match rustix::fs::openat(parent, name, flags, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// Opens what [`find`] has found.
pub fn open(found: &OwnedFd) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(
        found,
        ".",
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// Package caches take away their own right to change their folders. Root needs none.
fn make_changeable(found: &OwnedFd) {
    if !rustix::process::geteuid().is_root() {
        _ = rustix::fs::chmod(format!("/proc/self/fd/{}", found.as_raw_fd()), Mode::RWXU);
    }
}

fn next_name(folder: &mut Dir) -> io::Result<Option<CString>> {
    for entry in folder {
        let entry = entry?;
        if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
            return Ok(Some(entry.file_name().into()));
        }
    }
    Ok(None)
}

/// What it and all in it take on the drive. Folders that it may not read are left out.
pub fn measure(top: OwnedFd) -> io::Result<u64> {
    let (mount, mut linked, mut bytes) = (mount_of(top.as_fd())?, HashSet::new(), 0);
    let mut levels = vec![Dir::new(open(&top)?)?];
    while let (depth, Some(folder)) = (levels.len(), levels.last_mut()) {
        let Some(name) = next_name(folder)? else {
            levels.pop();
            continue;
        };
        let Ok(found) = stat(folder.fd()?, name.as_bytes()) else { continue };
        if (found.stx_dev_major, found.stx_dev_minor, found.stx_mnt_id) != mount {
            continue;
        }
        if found.stx_nlink == 1 || linked.insert(found.stx_ino) {
            bytes += found.stx_blocks * 512;
        }
        if rustix::fs::FileType::from_raw_mode(found.stx_mode.into()).is_dir() && depth < MAX_DEPTH
        {
            let child = find(folder.fd()?, name.as_bytes()).ok().flatten();
            levels.extend(child.and_then(|child| Dir::new(open(&child).ok()?).ok()));
        }
    }
    Ok(bytes)
}

/// Deletes all that is in it. What can't be deleted holds up nothing else, and is the error.
pub fn empty(top: OwnedFd) -> io::Result<()> {
    let mut clearing = Clearing { mount: mount_of(top.as_fd())?, top, lifted: 0, failure: None };
    loop {
        let lifted_before = clearing.lifted;
        clearing.pass()?;
        if clearing.lifted == lifted_before {
            return clearing.failure.map_or(Ok(()), Err);
        }
        clearing.failure = None;
    }
}

struct Clearing {
    top: OwnedFd,
    mount: (u32, u32, u64),
    /// How many deep folders have been moved to the top.
    lifted: u64,
    failure: Option<io::Error>,
}

impl Clearing {
    fn pass(&mut self) -> io::Result<()> {
        make_changeable(&self.top);
        let mut levels = vec![(Dir::new(open(&self.top)?)?, CString::default())];
        while let (depth, Some((folder, _))) = (levels.len(), levels.last_mut()) {
            let (name, done) = match next_name(folder)? {
                Some(name) => {
                    let entered = self.remove_or_enter(folder.fd()?, &name, depth);
                    (
                        name.clone(),
                        entered.map(|child| levels.extend(child.map(|child| (child, name)))),
                    )
                }
                None => {
                    let (_, name) = levels.pop().expect("it was the last");
                    let Some((parent, _)) = levels.last() else { break };
                    let removed = rustix::fs::unlinkat(parent.fd()?, &name, AtFlags::REMOVEDIR);
                    (name, removed.map_err(Into::into))
                }
            };
            if let Some(cause) = done.err().filter(|cause| cause.kind() != io::ErrorKind::NotFound)
            {
                self.failure.get_or_insert(io::Error::new(
                    cause.kind(),
                    format!("can't delete {name:?} in it: {cause}"),
                ));
            }
        }
        Ok(())
    }

    fn remove_or_enter(
        &mut self,
        parent: BorrowedFd,
        name: &CString,
        depth: usize,
    ) -> io::Result<Option<Dir>> {
        match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {}
            removed => return Ok(removed.map(|()| None)?),
        }
        let found = find(parent, name.as_bytes())?.ok_or(io::ErrorKind::NotFound)?;
        if mount_of(found.as_fd())? != self.mount {
            return Err(io::Error::other("something is mounted there; unmount it"));
        }
        make_changeable(&found);
        if depth < MAX_DEPTH {
            return Ok(Some(Dir::new(open(&found)?)?));
        }
        let deep = format!(".deep-{}", identity(found.as_fd())?.0);
        rustix::fs::renameat_with(parent, name, &self.top, deep, RenameFlags::NOREPLACE)?;
        self.lifted += 1;
        Ok(None)
    }
}
