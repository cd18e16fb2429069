//! Roots in temporary folders. Project quotas need the guest's kernel, and are tested there.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use tempfile::TempDir;

use super::*;

fn until(expires: u64) -> Terms {
    Terms { expires, quota_bytes: None, owner: None }
}

fn sweep(root: &Root, now: u64) -> Vec<String> {
    root.names().unwrap().into_iter().filter(|name| root.release_by(name, now).unwrap()).collect()
}

fn names_in(folder: &Path) -> Vec<String> {
    let names =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| !name.starts_with(".sluicefs")).collect();
    names.sort();
    names
}

#[test]
fn what_has_expired_is_swept_with_all_its_traps_and_nothing_else_is() {
    let (top, outside) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    fs::write(outside.path().join("precious"), "kept").unwrap();
    let root = Root::open(top.path()).unwrap();
    for (name, expires) in
        [("old job", 100), ("live", 300), ("renewed", 100), ("linked", 100), ("replaced", 100)]
    {
        root.create(name, until(expires)).unwrap();
    }
    fs::write(root.path_of("renewed").join("file"), "kept").unwrap();
    root.create("renewed", until(300)).unwrap();
    fs::create_dir(root.path_of("stranger")).unwrap();
    fs::remove_dir(root.path_of("linked")).unwrap();
    symlink(outside.path(), root.path_of("linked")).unwrap();
    fs::rename(root.path_of("replaced"), root.path_of("moved")).unwrap();
    fs::create_dir(root.path_of("replaced")).unwrap();

    let old = root.path_of("old job");
    symlink(outside.path(), old.join("folder link")).unwrap();
    symlink(outside.path().join("precious"), old.join("file link")).unwrap();
    fs::create_dir_all(old.join("locked/inner")).unwrap();
    fs::set_permissions(old.join("locked"), fs::Permissions::from_mode(0o000)).unwrap();
    let mut deep = rustix::fs::open(&old, OFlags::DIRECTORY, Mode::empty()).unwrap();
    for _ in 0..3000 {
        rustix::fs::mkdirat(&deep, "deep", Mode::RWXU).unwrap();
        deep = rustix::fs::openat(&deep, "deep", OFlags::DIRECTORY, Mode::empty()).unwrap();
    }

    assert_eq!(sweep(&root, 99), [""; 0]);
    assert_eq!(sweep(&root, 200), ["linked", "old job", "replaced"]);
    assert_eq!(
        names_in(top.path()),
        ["linked", "live", "moved", "renewed", "replaced", "stranger"]
    );
    assert_eq!(root.names().unwrap(), ["live", "renewed"]);
    assert_eq!(fs::read(outside.path().join("precious")).unwrap(), b"kept");
    assert_eq!(fs::read(root.path_of("renewed").join("file")).unwrap(), b"kept");
}

#[test]
fn a_name_that_is_taken_or_leads_elsewhere_is_refused_and_so_are_quotas_that_dont_fit() {
    let top = TempDir::new().unwrap();
    let root = Root::open(top.path()).unwrap();
    fs::create_dir(root.path_of("data")).unwrap();
    for name in ["data", "", "..", "../up", "a/b", ".hidden", "a\nb", &"x".repeat(201)] {
        assert!(matches!(root.create(name, until(1)), Err(Error::Refused(_))), "{name}");
    }
    assert!(!root.release("data").unwrap() && root.release("..").is_err());
    let drive = rustix::fs::statvfs(top.path()).unwrap();
    let most = Terms { quota_bytes: Some(drive.f_bavail * drive.f_frsize / 3 * 2), ..until(1) };
    root.create("one", most).unwrap();
    root.create("one", most).unwrap();
    assert!(root.create("other", most).unwrap_err().to_string().contains("for that quota"));
    assert!(root.release("one").unwrap());
    root.create("other", most).unwrap();
    assert_eq!(names_in(top.path()), ["data", "other"]);
}

#[test]
fn usage_counts_a_file_once_and_nothing_behind_a_link() {
    let (top, outside) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let root = Root::open(top.path()).unwrap();
    let (record, job) = (root.create("job", until(1)).unwrap(), root.path_of("job"));
    fs::create_dir(job.join("folder")).unwrap();
    for folder in [&job.join("folder"), outside.path()] {
        fs::write(folder.join("file"), vec![1; 1 << 20]).unwrap();
    }
    fs::hard_link(job.join("folder/file"), job.join("twin")).unwrap();
    symlink(outside.path(), job.join("link")).unwrap();
    assert_eq!(root.used_bytes("job", &record).unwrap() >> 20, 1);
}

#[test]
fn an_owner_is_a_name_or_numbers() {
    let parse = |text: &str| text.parse().ok().map(|Owner { uid, gid }| (uid, gid));
    assert_eq!(
        ["root", "12", "12:34"].map(parse),
        [Some((0, Some(0))), Some((12, None)), Some((12, Some(34)))]
    );
    assert_eq!(["no such user", "", "1:", "-1", "4294967295"].map(parse), [None; 5]);
}
