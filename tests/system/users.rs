//! Users other than root, and machines without FUSE. Root stages both in a mount namespace.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::process::Output;

use crate::machine;
use crate::rig::{BINARY, Rig};

const NOBODY: u32 = 65_534;

/// Runs `dev` as an ordinary user, with a private `/dev/fuse` of the given mode.
fn dev_as_nobody(device_mode: &str, script: &str) -> Option<Output> {
    let needs = [&["unshare", "--mount", "setpriv", "--version"][..], &["fusermount3", "-V"]];
    if !(machine::is_root() && machine::can_mount() && needs.into_iter().all(machine::can_run)) {
        return None;
    }
    let rig = Rig::new();
    // The build folder may be closed to other users.
    fs::copy(BINARY, rig.path("sluicefs")).unwrap();
    chown(rig.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
    let stage = format!(
        "mkdir devices && mount -t tmpfs none devices && mknod -m {device_mode} devices/fuse c 10 229 \
         && mount --bind devices/fuse /dev/fuse && exec setpriv --reuid {NOBODY} --regid {NOBODY} \
         --clear-groups --pdeathsig TERM ./sluicefs dev --dir d -- sh -ec \"$0\""
    );
    let output = rig.output(rig.program("unshare", &["--mount", "sh", "-c", &stage, script]));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(output)
}

#[test]
fn an_ordinary_user_gets_a_mount_of_their_own() {
    let script = "echo mine > d/mnt/file; stat -c %u d/mnt/file; sluicefs cat default:/file";
    let Some(Output { stdout, stderr, .. }) = dev_as_nobody("666", script) else { return };
    let said = String::from_utf8(stdout).unwrap();
    assert!(said.ends_with(&format!("\n{NOBODY}\nmine\n")), "{said}");
    assert_eq!(String::from_utf8(stderr).unwrap(), "");
}

#[test]
fn without_fuse_dev_says_so_and_keeps_serving() {
    let script = "echo served > file; sluicefs cp file default:/; sluicefs cat default:/file";
    let Some(Output { stdout, stderr, .. }) = dev_as_nobody("600", script) else { return };
    let (said, warned) = (String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap());
    assert!(said.starts_with("ready") && said.ends_with("\nserved\n"), "{said}");
    assert!(warned.contains("/dev/fuse") && warned.lines().count() == 1, "{warned}");
}

#[test]
fn roots_mount_serves_each_user_by_their_permissions_and_groups() {
    if !(machine::is_root() && machine::can_mount() && machine::can_run(&["setpriv", "--version"]))
    {
        return;
    }
    let rig = Rig::started(&[]);
    fs::set_permissions(rig.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(rig.path("a/team")).unwrap();
    chown(rig.path("a/team"), None, Some(4242)).unwrap();
    fs::set_permissions(rig.path("a/team"), fs::Permissions::from_mode(0o2770)).unwrap();
    let succeeds = |groups, script| {
        let user = ["--reuid", "1000", "--regid", "1000", "--groups", groups, "sh", "-ec", script];
        rig.output(rig.program("setpriv", &user)).status.success()
    };
    assert!(!succeeds("1000", "echo no > b/team/file"));
    assert!(succeeds("4242", "echo yes > b/team/file"));
    let copy = "echo x > b/team/source; chmod 640 b/team/source; chmod 777 b";
    assert!(rig.output(rig.program("sh", &["-ec", copy])).status.success());
    assert!(succeeds("4242", "cp b/team/source b/copy"));
    let made = fs::metadata(rig.path("a/team/file")).unwrap();
    assert_eq!((made.uid(), made.gid(), rig.text("a/team/file")), (1000, 4242, "yes\n".into()));
}

#[test]
fn a_default_acl_shares_a_tree_whatever_the_umask_and_its_removal_is_seen() {
    let needs = [["setpriv", "--version"], ["setfacl", "--version"]];
    if !(machine::is_root() && machine::can_mount() && needs.iter().all(|it| machine::can_run(it)))
    {
        return;
    }
    let rig = Rig::started(&[]);
    fs::set_permissions(rig.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    let succeeds = |id, script| {
        let user = ["--reuid", id, "--regid", id, "--clear-groups", "sh", "-ec", script];
        rig.output(rig.program("setpriv", &user)).status.success()
    };
    assert!(succeeds("0", "mkdir -m 700 a/t; setfacl -m u:7:rwx,u:8:rwx,d:u:7:rwx,d:u:8:rwx a/t"));
    // Enough files for the last to be made in bulk.
    assert!(succeeds(
        "7",
        "umask 077; mkdir a/t/d; for n in $(seq 200); do echo 7 > a/t/d/$n; done"
    ));
    assert!(succeeds(
        "8",
        "sleep 1; echo 8 >> b/t/d/1; echo 8 >> b/t/d/200; sleep 1; cat b/t/d/200"
    ));
    assert!(!succeeds("9", "cat b/t/d/200"));
    assert!(succeeds("7", "setfacl -x u:8 a/t/d/200"));
    assert!(!succeeds("8", "cat b/t/d/200") && !succeeds("8", "setfacl -m u:8:r b/t/d/200"));
    assert_eq!(rig.text("a/t/d/200"), "7\n8\n");
}
