//! Project quotas, as XFS has when it is mounted with `prjquota`. They need root and Linux 5.14.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::ioctl::opcode;

/// From `linux/quota.h` and `linux/dqblk_xfs.h`.
const PROJECTS: u32 = 2;
const GET_QUOTA: u32 = 0x80_0007;
const SET_QUOTA: u32 = 0x80_0008;
const GET_STATE: u32 = (b'X' as u32) << 8 | 5;
const PROJECTS_ENFORCED: u16 = 1 << 5;
const QUOTA_BLOCK_BYTES: u64 = 1024;
/// From `linux/fs.h`. A `struct fsxattr` starts with flags, and has its project fourth.
type Attributes = [u32; 7];
const GET_ATTRIBUTES: u32 = opcode::read::<Attributes>(b'X', 31);
const SET_ATTRIBUTES: u32 = opcode::write::<Attributes>(b'X', 32);
const INHERITS_PROJECT: u32 = 0x200;

/// Ours are in the upper half, away from those that administrators number by hand.
const FIRST_PROJECT: u32 = 1 << 31;
const PROJECT_COUNT: u64 = 1 << 30;

fn check(code: i64) -> io::Result<()> {
    if code < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// # Safety
/// `T` must be at least as large as the command's structure, and valid with any bytes.
unsafe fn control<T>(
    folder: BorrowedFd,
    command: u32,
    project: u32,
    data: &mut T,
) -> io::Result<()> {
    // SAFETY: the caller vouches for the memory.
    check(unsafe {
        libc::syscall(
            libc::SYS_quotactl_fd,
            folder.as_raw_fd(),
            command << 8 | PROJECTS,
            project,
            &raw mut *data,
        )
    })
}

fn no_quota() -> libc::dqblk {
    // SAFETY: it is all numbers.
    unsafe { std::mem::zeroed() }
}

pub fn are_enforced(folder: BorrowedFd) -> bool {
    // A `struct fs_quota_stat`, whose flags follow a version and a byte of padding.
    let mut state = [0_u16; 128];
    // SAFETY: that has 80 bytes.
    let asked = unsafe { control(folder, GET_STATE, 0, &mut state) };
    rustix::process::geteuid().is_root() && asked.is_ok() && state[1] & PROJECTS_ENFORCED != 0
}

/// One that has no limit and no files. Two roots on one drive start from different inodes.
pub fn unused(folder: BorrowedFd, inode: u64) -> io::Result<u32> {
    let first = FIRST_PROJECT + u32::try_from(inode % PROJECT_COUNT).expect("it has been bounded");
    for project in first..u32::MAX {
        let mut quota = no_quota();
        // SAFETY: that is the command's structure.
        match unsafe { control(folder, GET_QUOTA, project, &mut quota) } {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ if quota.dqb_bhardlimit == 0 && quota.dqb_curinodes == 0 => return Ok(project),
            _ => {}
        }
    }
    Err(io::Error::other("every project is in use"))
}

/// Zero is no limit.
pub fn limit(folder: BorrowedFd, project: u32, bytes: u64) -> io::Result<()> {
    let blocks = bytes.div_ceil(QUOTA_BLOCK_BYTES);
    let mut quota =
        libc::dqblk { dqb_bhardlimit: blocks, dqb_valid: libc::QIF_BLIMITS, ..no_quota() };
    // SAFETY: that is the command's structure.
    unsafe { control(folder, SET_QUOTA, project, &mut quota) }
}

/// All that is made in the folder from now on counts toward the project.
pub fn assign(folder: BorrowedFd, project: u32) -> io::Result<()> {
    let call = |request: u32, attributes: &mut Attributes| {
        // SAFETY: both requests take that structure.
        check(
            unsafe { libc::ioctl(folder.as_raw_fd(), request.into(), attributes.as_mut_ptr()) }
                .into(),
        )
    };
    let mut attributes = Attributes::default();
    call(GET_ATTRIBUTES, &mut attributes)?;
    (attributes[0], attributes[3]) = (attributes[0] | INHERITS_PROJECT, project);
    call(SET_ATTRIBUTES, &mut attributes)
}
