//! Folders that expire, on this host and in the cluster.

use std::fs;
use std::os::unix::fs::symlink;

use crate::mounts::files_in;
use crate::rig::{Rig, mounted, wait_for};

#[test]
fn expired_scratch_is_swept_and_nothing_else_is() {
    let rig = Rig::new();
    for folder in ["root/by-hand", "outside"] {
        fs::create_dir_all(rig.path(folder)).unwrap();
    }
    for (name, ttl) in [("brief", "1s"), ("long", "1h")] {
        rig.run(&["scratch", "create", name, "--ttl", ttl, "--quota", "1MiB", "--root", "root"]);
    }
    let kept = ["outside/file", "root/by-hand/file", "root/long/file"].map(|name| rig.path(name));
    kept.iter()
        .chain([&rig.path("root/brief/file")])
        .for_each(|path| fs::write(path, "data").unwrap());
    symlink(rig.path("outside"), rig.path("root/brief/link")).unwrap();
    wait_for("a sweep", || {
        rig.say(&["scratch", "sweep", "--root", "root"]).contains("brief").then_some(())
    });
    assert!(!rig.path("root/brief").exists() && kept.iter().all(|path| path.exists()));

    rig.run(&["scratch", "create", "long", "--root", "root"]);
    fs::write(&kept[2], vec![1; 2 << 20]).unwrap();
    rig.assert_refused(&["scratch", "sweep", "--root", "root"], &["long", "quota"]);
    rig.assert_refused(&["scratch", "create", "../up", "--root", "root"], &["../up"]);
    rig.run(&["scratch", "release", "long", "--root", "root"]);
    assert_eq!(rig.json(&["scratch", "list", "--root", "root"]), serde_json::json!([]));
}

#[test]
fn a_folder_in_the_cluster_goes_when_its_time_is_up_and_what_it_links_to_stays() {
    let Some(rig) = mounted() else { return };
    for folder in ["brief/deep", "long", "spared"] {
        fs::create_dir_all(rig.path(format!("a/{folder}"))).unwrap();
        fs::write(rig.path(format!("a/{folder}/file")), "data").unwrap();
    }
    symlink("../long", rig.path("a/brief/link")).unwrap();
    rig.run(&["scratch", "expire", "a/long", "--ttl", "1h"]);
    rig.run(&["scratch", "expire", "default:/spared", "--ttl", "3s"]);
    rig.run(&["scratch", "expire", "a/spared", "--never"]);
    rig.run(&["scratch", "expire", "a/brief", "--ttl", "3s"]);
    rig.assert_refused(&["scratch", "expire", "a", "--ttl", "1s"], &["whole mount"]);
    wait_for("the folder to go", || (!rig.path("b/brief").exists()).then_some(()));
    assert_eq!(files_in(rig.path("b")), ["b/long/file", "b/spared/file"].map(|it| rig.path(it)));
}
