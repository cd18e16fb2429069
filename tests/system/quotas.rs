//! Finding who uses a cluster, and holding them to their share.

use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use serde_json::json;
use sluicefs_proto::message::CloseSession;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::shard::ShardError;

use crate::counts::used;
use crate::machine;
use crate::rig::{MIB, Rig, assert_same, mounted, pattern, wait_for};
use crate::rogue::{Rogue, mount_as, token};

fn save(rig: &Rig, name: &str, bytes: &[u8]) -> Result<(), ErrorKind> {
    crate::rig::save(&rig.path(name), bytes).map_err(|error| error.kind())
}

/// Bytes and files, as `df` gives them.
fn totals(rig: &Rig, folder: &str) -> (u64, u64) {
    let found = rustix::fs::statvfs(rig.path(folder)).unwrap();
    (found.f_blocks * found.f_frsize, found.f_files)
}

#[test]
fn a_hog_is_found_held_to_its_bandwidth_and_stopped_at_its_quota() {
    const RATE: usize = 4 * MIB;
    // It plays two users, and the kernel lets only root rewrite the other's files.
    let Some(rig) = machine::is_root().then(mounted).flatten() else { return };
    for folder in ["a/hog", "a/modest"] {
        fs::create_dir(rig.path(folder)).unwrap();
        fs::set_permissions(rig.path(folder), fs::Permissions::from_mode(0o777)).unwrap();
    }
    let bytes = pattern(1, 8 * MIB);
    rig.put("shared", &bytes);
    let secret = token(&rig, "hog", &["default", "--uid", "4321"]);
    let mut mount = mount_as(&rig, "hog", &[]);
    (0..3).for_each(|number| save(&rig, &format!("hog/hog/{number}"), &bytes).unwrap());
    save(&rig, "a/modest/note", b"little").unwrap();

    let usage = rig.json(&["usage", "default"]);
    let largest =
        [&usage["folders"][1]["path"], &usage["users"][0]["uid"], &usage["users"][0]["bytes"]];
    assert_eq!(largest, [&json!("/hog"), &json!(4321), &json!(24 * MIB)]);
    wait_for("top to name it", || {
        save(&rig, "hog/hog/0", &bytes).unwrap();
        let top = rig.json(&["top", "--cluster", "--count", "1"]);
        let (client, user) = (&top["clients"][0], &top["users"][0]);
        let is_busy = user["load"]["written_bytes"].as_u64() > Some(MIB as u64);
        (client["token"] == "hog" && user["uid"] == 4321 && is_busy).then_some(())
    });

    // A client that does not pace itself gets one node's third, a tenth more, and a burst of 2 s.
    rig.run(&["token", "update", "hog", "--bandwidth", "4MiB"]);
    let mut rogue = Rogue::started(&rig, &secret, "default");
    let (shard, mut served) = (rogue.shard_of("shared"), 0);
    wait_for("the limit", || (rogue.get(shard, MIB) == Err(ShardError::Throttled)).then_some(()));
    let started = Instant::now();
    while served < 4 * MIB {
        served += wait_for("a turn", || rogue.get(shard, MIB / 8).ok()).len();
    }
    let allowed = (started.elapsed().as_secs_f64() + 0.1) * RATE as f64 * 1.1 / 3.0;
    assert!(served as f64 <= allowed, "{served} bytes, of {allowed}");
    // A silent session would keep deleted files from being freed.
    rogue.change(Kind::CloseSession(CloseSession::default())).unwrap();
    assert_same(&fs::read(rig.path("hog/shared")).unwrap(), &bytes);
    rig.run(&["token", "update", "hog", "--bandwidth", "0"]);

    rig.run(&["quota", "set", "default", "--uid", "4321", "--size", "30MiB"]);
    assert_eq!(save(&rig, "hog/modest/more", &bytes), Err(ErrorKind::QuotaExceeded));
    assert!(
        rig.json(&["quota", "list", "default"])
            .as_array()
            .unwrap()
            .iter()
            .any(|it| { it["uid"] == 4321 && it["bytes"].as_u64().unwrap() <= 30 * MIB as u64 })
    );
    save(&rig, "a/modest/own", &bytes).unwrap();
    fs::remove_file(rig.path("hog/hog/1")).unwrap();
    wait_for("its room to return", || save(&rig, "hog/hog/again", &bytes).ok());
    assert_same(&fs::read(rig.path("b/hog/2")).unwrap(), &bytes);
    sluicefs_mount::detach(&rig.path("hog")).unwrap();
    mount.wait();
}

#[test]
fn closed_files_do_not_pile_up_behind_a_bandwidth_limit() {
    let Some(rig) = mounted() else { return };
    token(&rig, "slow", &["default", "--bandwidth", "2MiB"]);
    let mut mount = mount_as(&rig, "slow", &[]);
    fs::create_dir(rig.path("slow/files")).unwrap();
    for number in 0..80 {
        fs::write(rig.path(format!("slow/files/{number}")), pattern(number, MIB / 8)).unwrap();
    }
    let stored = rig.json(&["fs", "list"])[0]["bytes"].as_u64().unwrap();
    assert!(stored >= 8 * MIB as u64, "of 10 MiB, {stored} bytes are stored");
    sluicefs_mount::detach(&rig.path("slow")).unwrap();
    mount.wait();
}

#[test]
fn a_folders_quota_shows_in_df_and_changes_online() {
    let Some(rig) = mounted() else { return };
    fs::create_dir_all(rig.path("a/team/deep")).unwrap();
    let bytes = pattern(2, 6 * MIB);
    save(&rig, "a/elsewhere", &bytes).unwrap();
    rig.run(&["quota", "set", "default:/team", "--size", "8MiB", "--files", "10"]);
    wait_for("df", || (totals(&rig, "b/team/deep") == (8 * MIB as u64, 10)).then_some(()));
    assert!(totals(&rig, "b").0 > 8 * MIB as u64);

    save(&rig, "b/team/deep/first", &bytes).unwrap();
    assert_eq!(save(&rig, "b/team/second", &bytes), Err(ErrorKind::QuotaExceeded));
    let mut nameless = tempfile::tempfile_in(rig.path("b/team/deep")).unwrap();
    let mut append = || nameless.write_all(&bytes[..MIB]).and_then(|()| nameless.sync_all());
    assert_eq!((0..9).position(|_| append().is_err()), Some(2));
    drop(nameless);
    let moved = fs::rename(rig.path("b/elsewhere"), rig.path("b/team/moved"));
    assert_eq!(moved.unwrap_err().kind(), ErrorKind::QuotaExceeded);
    let refused =
        (0..20).find_map(|number| fs::write(rig.path(format!("b/team/{number}")), "").err());
    assert_eq!(refused.unwrap().kind(), ErrorKind::QuotaExceeded);
    assert_eq!(rig.json(&["usage", "default:/team"])["folders"][0]["files"], 10);

    rig.run(&["quota", "set", "default:/team", "--size", "0", "--files", "0"]);
    save(&rig, "b/team/second", &bytes).unwrap();
    assert_eq!(rig.say(&["audit", "default"]).matches("folder /team").count(), 2);
}

#[test]
fn deleting_a_filesystem_asks_first_and_returns_its_space() {
    let rig = Rig::started(&[]);
    rig.put("kept", &pattern(3, 2 * MIB));
    let before = rig.used_bytes();
    assert!(before >= 6 * MIB as u64, "{before}");
    rig.run(&["fs", "create", "doomed"]);
    rig.run(&["cp", "upload", "doomed:/file"]);
    let secret = token(&rig, "holder", &["doomed"]);
    rig.wait_for_status("the second", |status| used(status) >= 2 * before);

    rig.assert_refused(&["fs", "delete", "doomed"], &["--yes"]);
    rig.run(&["fs", "delete", "doomed", "--yes"]);
    rig.wait_for_status("its space", |status| used(status) == before);
    rig.run(&["fs", "create", "doomed"]);
    assert!(Rogue::new(&rig, &secret, "doomed").open_session().is_err());
    rig.assert_refused(&["cat", "doomed:/file"], &[]);
    assert_same(&rig.get("kept"), &pattern(3, 2 * MIB));
}
