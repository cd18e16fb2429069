//! Whose a job's folder is.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::str::FromStr;

/// Written as a user's name, a uid, or `UID:GID`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// The user.
    pub uid: u32,
    /// A named user's own group, or the one that was given.
    pub gid: Option<u32>,
}

fn by_name(name: &str) -> Option<Owner> {
    let (name, mut text) = (CString::new(name).ok()?, vec![0; 64 << 10]);
    let (mut entry, mut found) = (MaybeUninit::<libc::passwd>::uninit(), std::ptr::null_mut());
    // SAFETY: each pointer is to memory of the size that it is taken for, and `found` is left null or
    // pointing at `entry`, filled in.
    let found = unsafe {
        libc::getpwnam_r(
            name.as_ptr(),
            entry.as_mut_ptr(),
            text.as_mut_ptr(),
            text.len(),
            &raw mut found,
        );
        found.as_ref()
    }?;
    Some(Owner { uid: found.pw_uid, gid: Some(found.pw_gid) })
}

impl FromStr for Owner {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |text: &str| text.trim().parse().ok().filter(|&id| id != u32::MAX);
        let owner = match text.split_once(':') {
            Some((uid, gid)) => {
                number(uid).zip(number(gid)).map(|(uid, gid)| Self { uid, gid: Some(gid) })
            }
            None => {
                number(text).map(|uid| Self { uid, gid: None }).or_else(|| by_name(text.trim()))
            }
        };
        owner.ok_or("there is no such user; give a name, a uid, or UID:GID")
    }
}
