//! POSIX ACLs. They are kept as Linux passes them: a version, and then a tag, permissions and an id
//! for each entry, all little-endian.

use super::{Ruling, access, attributes, require};
use crate::limits::MAX_ACL_ENTRIES;
use crate::message::{Caller, Code, Inode};

/// The attribute that holds an inode's ACL.
pub const ACCESS: &[u8] = b"system.posix_acl_access";
/// The attribute that holds the ACL which a directory's new children start from.
pub const DEFAULT: &[u8] = b"system.posix_acl_default";

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const ENTRY_BYTES: usize = 8;

const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;

#[derive(Clone, Copy)]
struct Entry {
    tag: u16,
    access: u32,
    id: u32,
}

fn entries(acl: &[u8]) -> impl Iterator<Item = Entry> + Clone {
    let (whole, _) = acl.get(VERSION.len()..).unwrap_or_default().as_chunks::<ENTRY_BYTES>();
    whole.iter().map(|&[t0, t1, a0, a1, id @ ..]| Entry {
        tag: u16::from_le_bytes([t0, t1]),
        access: u16::from_le_bytes([a0, a1]).into(),
        id: u32::from_le_bytes(id),
    })
}

fn has_mask(acl: &[u8]) -> bool {
    entries(acl).any(|entry| entry.tag == MASK)
}

/// The three entries that the mode mirrors, each with its bits' place there.
fn mirrored(acl: &[u8]) -> [(u16, u32); 3] {
    [(OWNER, 6), (if has_mask(acl) { MASK } else { OWNING_GROUP }, 3), (OTHER, 0)]
}

fn permissions(acl: &[u8]) -> u32 {
    let bits =
        |(tag, shift)| entries(acl).find(|it| it.tag == tag).map_or(0, |it| it.access << shift);
    mirrored(acl).into_iter().map(bits).sum()
}

/// Refuses what is not a whole ACL with its entries in order.
pub fn check(acl: &[u8]) -> Ruling<()> {
    require(acl.starts_with(&VERSION) && acl.len() % ENTRY_BYTES == VERSION.len(), Code::Invalid)?;
    require(acl.len() / ENTRY_BYTES <= MAX_ACL_ENTRIES, Code::XattrTooLarge)?;
    let count = |tag| entries(acl).filter(|entry| entry.tag == tag).count();
    let (named, masks) = (count(USER) + count(GROUP), count(MASK));
    let sound = entries(acl).is_sorted_by_key(|entry| entry.tag)
        && entries(acl).all(|entry| entry.access <= 0o7)
        && [OWNER, OWNING_GROUP, OTHER].map(count) == [1; 3]
        && (usize::from(named > 0)..=1).contains(&masks)
        && entries(acl).count() == 3 + named + masks;
    require(sound, Code::Invalid)
}

/// For a caller that is not the inode's owner.
pub(super) fn allows(caller: &Caller, inode: &Inode, access: u32) -> bool {
    let all = entries(&inode.access_acl);
    let grants = |entry: Entry| entry.access & inode.mode >> 3 & access == access;
    if let Some(own) = all.clone().find(|entry| entry.tag == USER && entry.id == caller.uid) {
        return grants(own);
    }
    let mut groups = all
        .filter(|entry| match entry.tag {
            OWNING_GROUP => access::in_group(caller, inode.gid),
            GROUP => access::in_group(caller, entry.id),
            _ => false,
        })
        .peekable();
    if groups.peek().is_some() { groups.any(grants) } else { inode.mode & access == access }
}

/// Makes the inode's ACL agree with its mode.
pub(super) fn follow_mode(inode: &mut Inode) {
    let acl = &mut inode.access_acl;
    for (tag, shift) in mirrored(acl) {
        let place = entries(acl).position(|entry| entry.tag == tag);
        if let Some(place) = place {
            acl[VERSION.len() + place * ENTRY_BYTES + 2] = (inode.mode >> shift & 0o7) as u8;
        }
    }
}

/// Gives a new inode what its parent's default ACL, which is not empty, says.
pub(super) fn inherit(inode: &mut Inode, default: &[u8]) {
    inode.mode &= !0o777 | permissions(default);
    if has_mask(default) {
        inode.access_acl = default.to_vec();
        follow_mode(inode);
    }
    if inode.is_directory() {
        inode.default_acl = default.to_vec();
    }
}

/// The ACL that an attribute of this name would hold, if it is the name of one.
pub fn named<'a>(inode: &'a Inode, name: &[u8]) -> Option<&'a [u8]> {
    match name {
        ACCESS => Some(&inode.access_acl),
        DEFAULT => Some(&inode.default_acl),
        _ => None,
    }
}

/// Sets or removes the ACL that `name` stands for.
pub fn set(caller: &Caller, inode: &mut Inode, name: &[u8], acl: Option<&[u8]>) -> Ruling<()> {
    require(!inode.is_symlink(), Code::Unsupported)?;
    require(access::owns(caller, inode), Code::NotPermitted)?;
    let acl = acl.filter(|acl| !acl.is_empty() && **acl != VERSION);
    acl.map_or(Ok(()), check)?;
    if name == DEFAULT {
        require(inode.is_directory() || acl.is_none(), Code::AccessDenied)?;
        inode.default_acl = acl.unwrap_or_default().to_vec();
        return Ok(());
    }
    if let Some(acl) = acl {
        inode.mode = inode.mode & !0o777 | permissions(acl);
        attributes::drop_foreign_setgid(caller, inode);
    }
    inode.access_acl = acl.filter(|acl| has_mask(acl)).unwrap_or_default().to_vec();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::mode;

    fn acl(entries: &[(u16, u16, u32)]) -> Vec<u8> {
        let encode = |&(tag, access, id): &(u16, u16, u32)| {
            [&tag.to_le_bytes()[..], &access.to_le_bytes(), &id.to_le_bytes()].concat()
        };
        VERSION.into_iter().chain(entries.iter().flat_map(encode)).collect()
    }

    /// User 7 may write, user 8 may do nothing, and group 70 may read and run, but for the mask.
    fn shared() -> Vec<u8> {
        let named = [(USER, 6, 7), (USER, 0, 8), (OWNING_GROUP, 0, 0), (GROUP, 5, 70)];
        acl(&[&[(OWNER, 7, 0)][..], &named, &[(MASK, 6, 0), (OTHER, 4, 0)]].concat())
    }

    fn caller(uid: u32, gid: u32) -> Caller {
        Caller { uid, gid, groups: Vec::new(), request: 0 }
    }

    #[test]
    fn the_first_class_that_matches_decides_within_the_mask() {
        let mut file = Inode { mode: mode::FILE, uid: 1, gid: 10, ..Inode::default() };
        set(&caller(1, 10), &mut file, ACCESS, Some(&shared())).unwrap();
        assert_eq!(file.mode, mode::FILE | 0o764);
        let rights = |file: &Inode, uid, gid| {
            let has = |&bit: &u32| access::allows(&caller(uid, gid), file, bit);
            [4, 2, 1].into_iter().filter(has).sum::<u32>()
        };
        let callers = [(1, 0), (7, 0), (8, 70), (9, 70), (9, 10), (9, 9)];
        assert_eq!(callers.map(|(uid, gid)| rights(&file, uid, gid)), [7, 6, 0, 4, 0, 4]);
        file.mode = mode::FILE | 0o750;
        follow_mode(&mut file);
        assert_eq!(permissions(&file.access_acl), 0o750);
        assert_eq!(callers.map(|(uid, gid)| rights(&file, uid, gid)), [7, 4, 0, 5, 0, 0]);
    }

    #[test]
    fn a_new_inode_gets_no_more_than_both_its_mode_and_the_default_allow() {
        let mut file = Inode { mode: mode::FILE | 0o646, ..Inode::default() };
        inherit(&mut file, &shared());
        assert_eq!((file.mode & 0o777, permissions(&file.access_acl)), (0o644, 0o644));
        assert!(file.default_acl.is_empty());
        let plain = acl(&[(OWNER, 7, 0), (OWNING_GROUP, 7, 0), (OTHER, 0, 0)]);
        let mut directory = Inode { mode: mode::DIRECTORY | 0o777, ..Inode::default() };
        inherit(&mut directory, &plain);
        assert_eq!((directory.mode & 0o777, directory.access_acl.len()), (0o770, 0));
        assert_eq!(directory.default_acl, plain);
    }

    #[test]
    fn a_malformed_acl_is_refused() {
        let [owner, group, other] = [(OWNER, 7, 0), (OWNING_GROUP, 7, 0), (OTHER, 0, 0)];
        for bad in [
            acl(&[owner, other]),
            acl(&[group, owner, other]),
            acl(&[owner, (USER, 7, 5), group, other]),
            acl(&[owner, group, (OTHER, 8, 0)]),
            acl(&[owner, group, other, (0x40, 0, 0)]),
            shared()[..15].to_vec(),
            vec![1],
        ] {
            assert_eq!(check(&bad), Err(Code::Invalid), "{bad:?}");
        }
        assert_eq!(check(&acl(&[(USER, 0, 0); 251])), Err(Code::XattrTooLarge));
    }
}
