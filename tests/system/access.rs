//! What the nodes refuse to a client that ignores the rules.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::query::Kind as Question;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{
    ChangeToken, Cluster, Code, Create, DeleteFilesystem, Done, FileMap, GetCluster, GetMap,
    GetSummary, Grant, Link, List, Listing, Remove, Rename, SetAttributes, SetQuota, Summary,
    TakeSnapshot, TakeWriteLease, change_token,
};
use sluicefs_proto::shard::{ShardError::Denied, ShardId};
use sluicefs_proto::ticket::{Rights, SignedTicket};

use crate::counts::nodes;
use crate::rig::{MIB, Rig, assert_same, children, mounted, pattern, save, signal, wait_for};
use crate::rogue::{ROOT, Rogue, http_status, knock, mount_as, token};

const BYTES: usize = 300_000;

fn remove(parent: u64, name: &str) -> Kind {
    Kind::Remove(Remove { parent, name: name.into(), directory: false })
}

fn truncate(inode: u64) -> Kind {
    Kind::SetAttributes(SetAttributes { inode, size: Some(0), ..SetAttributes::default() })
}

fn describe(rogue: &Rogue) -> Result<Cluster, Code> {
    rogue.call(GroupId::CLUSTER, Ask::GetCluster(GetCluster::default()))
}

fn present(rogue: &Rogue, ticket: SignedTicket) {
    rogue.cluster.environment().shards.present(ticket);
}

#[test]
fn a_read_only_token_can_neither_write_nor_delete() {
    let (rig, bytes) = (Rig::started(&[]), pattern(1, BYTES));
    rig.put("kept", &bytes);
    let mut writer = Rogue::started(&rig, &token(&rig, "writer", &["default"]), "default");
    let secret = token(&rig, "reader", &["default", "--read-only"]);
    let mut reader = Rogue::started(&rig, &secret, "default");
    let (kept, shard) = (reader.inode(ROOT, "kept"), reader.shard_of("kept"));
    assert_same(&reader.get(shard, BYTES).unwrap(), &bytes);

    let grant = Kind::Grant(Grant { inodes: true, stripes: true });
    let _ = reader.change(grant.clone());
    let (name, new_name) = (b"kept".to_vec(), b"new".to_vec());
    let changes = [
        remove(ROOT, "kept"),
        truncate(kept),
        Kind::Create(Create { parent: ROOT, name: new_name.clone(), ..Create::default() }),
        Kind::Link(Link { inode: kept, parent: ROOT, name: new_name.clone() }),
        Kind::Rename(Rename {
            parent: ROOT,
            name,
            new_parent: ROOT,
            new_name,
            ..Rename::default()
        }),
        Kind::TakeWriteLease(TakeWriteLease { directory: ROOT, ..TakeWriteLease::default() }),
        Kind::TakeSnapshot(TakeSnapshot { name: "mine".into(), ..TakeSnapshot::default() }),
    ];
    for change in changes {
        assert_eq!(reader.change(change.clone()).err(), Some(Code::ReadOnly), "{change:?}");
    }

    writer.change(grant).unwrap();
    let writes = |ticket: &SignedTicket| ticket.claims().unwrap().rights == Rights::Write;
    let writers = writer.renew().unwrap().into_iter().find(writes).unwrap();
    let fresh = ShardId { stripe: writers.claims().unwrap().stripes.start, ..shard };
    for mut ticket in reader.renew().unwrap() {
        assert!(!writes(&ticket));
        ticket.0[2] = Rights::Node as u8;
        assert_eq!(ticket.claims().unwrap().rights, Rights::Node);
        present(&reader, ticket);
    }
    assert_eq!([reader.put(shard), reader.put(fresh)], [Err(Denied); 2]);
    assert_eq!([writer.put(shard), writer.put(fresh)], [Err(Denied), Ok(())]);
    assert_eq!([reader.manage(shard), writer.manage(shard)], [[Err(Denied); 2]; 2]);

    // Another token's session is of no use.
    reader.session = writer.session;
    assert!(reader.renew().is_err());
    assert!(reader.change(remove(ROOT, "kept")).is_err());

    let limit = Kind::SetQuota(SetQuota { directory: ROOT, bytes: Some(0), ..SetQuota::default() });
    assert_eq!(writer.change(limit).err(), Some(Code::NotPermitted));
    let delete = Ask::DeleteFilesystem(DeleteFilesystem { id: shard.filesystem.0 });
    let revoke =
        Ask::ChangeToken(ChangeToken { change: Some(change_token::Change::Revoke(1)) }.into());
    for ask in [delete, revoke] {
        assert_eq!(writer.call::<Done>(GroupId::CLUSTER, ask), Err(Code::NotPermitted));
    }
    assert_eq!(http_status(&rig, "/v1/status", &secret), 403);
    assert_same(&rig.get("kept"), &bytes);
    writer.change(remove(ROOT, "kept")).unwrap();
}

#[test]
fn one_filesystems_token_reads_neither_names_nor_shards_of_another() {
    let (rig, bytes) = (Rig::started(&[]), pattern(2, BYTES));
    rig.put("private", &bytes);
    rig.run(&["fs", "create", "other"]);
    let owner = Rogue::started(&rig, &token(&rig, "owner", &["default"]), "default");
    let shard = owner.shard_of("private");
    assert_same(&owner.get(shard, BYTES).unwrap(), &bytes);

    let mut neighbour = Rogue::started(&rig, &token(&rig, "neighbour", &["other"]), "other");
    let seen = describe(&neighbour).unwrap().filesystems;
    assert_eq!(Vec::from_iter(seen.iter().map(|it| &it.name)), ["other"]);
    for mut ticket in neighbour.renew().unwrap() {
        ticket.0[4..8].copy_from_slice(&shard.filesystem.0.to_le_bytes());
        assert_eq!(ticket.claims().unwrap().filesystem, shard.filesystem);
        present(&neighbour, ticket);
    }
    assert_eq!(neighbour.get(shard, BYTES), Err(Denied));
    assert_eq!(neighbour.manage(shard), [Err(Denied); 2]);

    (neighbour.filesystem, neighbour.session) = (owner.filesystem, owner.session);
    let list = Question::List(List { directory: ROOT, limit: 9, ..List::default() });
    let refusals = [
        neighbour.look_up(ROOT, "private").err(),
        neighbour.query::<Listing>(list).err(),
        neighbour.query::<Summary>(Question::GetSummary(GetSummary::default())).err(),
        neighbour.renew().err(),
        neighbour.change(remove(ROOT, "private")).err(),
        neighbour.open_session().err(),
    ];
    assert_eq!(refusals, [Some(Code::NotPermitted); 6]);
    rig.assert_refused(
        &["--config", "neighbour.toml", "cat", "default:/private"],
        &["is for other"],
    );
}

#[test]
fn a_missing_revoked_expired_or_misplaced_token_gets_nothing() {
    let rig = Rig::started(&[]);
    rig.put("private", &pattern(3, BYTES));
    let endings: [&[&str]; 3] = [
        &["token", "revoke", "t0"],
        &["token", "update", "t1", "--expires", "1s"],
        &["token", "update", "t2", "--allow", "127.9.0.0/16"],
    ];
    let mut secrets = vec![String::new(), "sfs_1_guess".into()];
    let mut known = None;
    for (number, ending) in endings.into_iter().enumerate() {
        let secret = token(&rig, &format!("t{number}"), &["--administrator"]);
        let holder = Rogue::started(&rig, &secret, "default");
        let shard = *known.insert(holder.shard_of("private"));
        assert!(holder.get(shard, 1).is_ok());
        assert_eq!(http_status(&rig, "/metrics", &secret), 200);

        rig.run(ending);
        let ended = Instant::now();
        wait_for("its ticket to stop working", || {
            (holder.get(shard, 1) == Err(Denied)).then_some(())
        });
        assert!(ended.elapsed() < Duration::from_secs(10));
        wait_for("its connections to close", || holder.look_up(ROOT, "private").err());
        secrets.push(secret);
    }

    for secret in &secrets {
        let mut stranger = Rogue::new(&rig, secret, "default");
        let refusals = [
            describe(&stranger).err(),
            stranger.look_up(ROOT, "private").err(),
            stranger.open_session().err(),
        ];
        assert_eq!(refusals, [Some(Code::Unauthenticated); 3], "{secret}");
        assert_eq!(stranger.get(known.unwrap(), 1), Err(Denied));
        assert_eq!(stranger.manage(known.unwrap()), [Err(Denied); 2]);
        // It can't tell a device that exists from one that doesn't.
        stranger.device.device.0 ^= 1;
        assert_eq!(stranger.get(known.unwrap(), 1), Err(Denied));
        assert_eq!(
            ["/v1/status", "/metrics"].map(|path| http_status(&rig, path, secret)),
            [401; 2]
        );
    }

    for folder in ["log", "state"] {
        let mode = fs::metadata(rig.path("d/node1/metadata").join(folder)).unwrap().mode();
        assert_eq!(mode & 0o777, 0o700);
    }
    let actions = rig.say(&["audit"]);
    assert!(["t0", "t1", "t2"].iter().all(|name| actions.matches(name).count() == 2), "{actions}");
    for secret in &secrets[2..] {
        let found = rig.output(
            rig.program("grep", &["-rqF", "--exclude=*.img", "--exclude=device*", secret, "d"]),
        );
        assert_eq!(found.status.code(), Some(1), "a node's files or logs hold a secret");
    }
}

#[test]
fn an_address_outside_the_allowed_networks_gets_nothing_on_any_port() {
    let rig = Rig::started(&[]);
    let initialize = [&[0, 0, 128, 0, 128, 0, 0, 0][..], &[0; 120]].concat();
    let openings: [(&str, &[u8]); 3] = [
        ("control_address", &[0x16, 3, 1, 0, 4, 1, 0, 0, 0]),
        ("fabric_address", &initialize),
        ("api_url", b"GET /healthz HTTP/1.1\r\nHost: node\r\n\r\n"),
    ];
    let status = rig.status();
    let answered = |from: [u8; 4]| {
        let ports =
            nodes(&status).flat_map(|node| openings.map(|(port, bytes)| (&node[port], bytes)));
        let answers = ports.map(|(address, bytes)| {
            knock(Ipv4Addr::from(from), &address.as_str().unwrap().replace("http://", ""), bytes)
        });
        answers.filter(|answer| !answer.is_empty()).count()
    };
    assert_eq!(answered([127, 9, 0, 1]), 9);

    for node in 1..=3 {
        rig.configure(&format!("d/node{node}/node.toml"), r#"allow = ["127.0.0.0/24"]"#);
    }
    wait_for("the nodes to read that", || (answered([127, 9, 0, 1]) == 0).then_some(()));
    assert_eq!(answered([127, 0, 0, 9]), 9);
    rig.put("inside", b"served");
}

#[test]
fn a_token_stays_in_its_folder_and_acts_as_its_user() {
    let Some(rig) = mounted() else { return };
    fs::create_dir_all(rig.path("a/team/deep")).unwrap();
    for name in ["a/outside", "a/team/inside"] {
        fs::write(rig.path(name), name).unwrap();
    }
    rig.run(&["snapshot", "create", "default", "before"]);
    let whole = Rogue::started(&rig, &token(&rig, "whole", &["default"]), "default");
    let (outside, team) = (whole.inode(ROOT, "outside"), whole.inode(ROOT, "team"));

    let mut member = Rogue::started(&rig, &token(&rig, "member", &["default:/team"]), "default");
    assert_eq!(member.look_up(ROOT, "outside"), Ok(None));
    assert!(member.look_up(ROOT, "inside").unwrap().is_some());
    // Its folder's number stands for the real root.
    let map = Question::GetMap(GetMap { inode: outside, ..GetMap::default() });
    let (name, new_name) = (b"inside".to_vec(), b"out".to_vec());
    let refusals = [
        member.look_up(team, "outside").err(),
        member.query::<FileMap>(map).err(),
        member.change(truncate(outside)).err(),
        member.change(remove(team, "outside")).err(),
        member
            .change(Kind::Link(Link { inode: outside, parent: ROOT, name: new_name.clone() }))
            .err(),
        member
            .change(Kind::Rename(Rename {
                parent: ROOT,
                name,
                new_parent: team,
                new_name,
                ..Rename::default()
            }))
            .err(),
    ];
    assert_eq!(refusals, [Some(Code::AccessDenied); 6]);
    let cat = |path| ["--config", "member.toml", "cat", path];
    for path in ["default:/inside", "default:/../deep/../inside", "default@before:/inside"] {
        assert_eq!(rig.say(&cat(path)), "a/team/inside");
    }
    for path in
        ["default:/../outside", "default@before:/../outside", "default:/.snapshots/before/outside"]
    {
        rig.assert_refused(&cat(path), &[]);
    }

    for (name, flag) in [("squashed", "--root-squash"), ("bound", "--uid=4321")] {
        let mut nobody = Rogue::started(&rig, &token(&rig, name, &["default", flag]), "default");
        assert_eq!(nobody.change(remove(team, "inside")).err(), Some(Code::AccessDenied));
        let take = SetAttributes { inode: outside, mode: Some(0o666), ..SetAttributes::default() };
        assert_eq!(nobody.change(Kind::SetAttributes(take)).err(), Some(Code::NotPermitted));
    }
    member.change(remove(ROOT, "inside")).unwrap();
    assert_eq!(rig.text("b/outside"), "a/outside");
}

#[test]
fn a_tenant_that_drains_slowly_holds_up_no_other_folders_checkpoints() {
    let Some(rig) = mounted() else { return };
    let [stuck, mut neighbour] =
        [("stuck", "100KiB"), ("neighbour", "1GiB")].map(|(name, rate)| {
            fs::create_dir(rig.path("a").join(name)).unwrap();
            token(&rig, name, &[&format!("default:/{name}")]);
            let cache = format!("{name}-cache");
            mount_as(&rig, name, &["--write-back", "--cache-dir", &cache, "--drain-rate", rate])
        });
    for name in ["stuck", "neighbour"] {
        save(&rig.path(name).join("checkpoint"), &pattern(4, 16 * MIB)).unwrap();
    }
    rig.run(&["drain", "neighbour"]);
    assert!(rig.status()["filesystems"][0]["undrained_bytes"].as_u64() > Some(0));
    assert_same(&rig.get("neighbour/checkpoint"), &pattern(4, 16 * MIB));
    children(stuck.0.id())
        .into_iter()
        .chain([stuck.0.id()])
        .rev()
        .for_each(|pid| signal(pid, Signal::KILL));
    sluicefs_mount::detach(&rig.path("neighbour")).unwrap();
    neighbour.wait();
}
