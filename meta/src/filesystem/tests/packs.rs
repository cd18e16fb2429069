use super::*;

fn take(directory: u64, reserve_bytes: u64) -> Kind {
    Kind::TakeWriteLease(TakeWriteLease { directory, reserve_bytes })
}

impl Rig {
    /// Files of 100 bytes each, in one stripe.
    fn pack(&mut self, parent: u64, names: &[&str]) -> Pack {
        let stripe = self.commit(0, &vec![(None, 100); names.len()]).stripe.unwrap();
        let Caller { uid, gid, .. } = self.caller;
        let file = |(name, place): (&&str, u32)| {
            let id = self.creation(parent, name, mode::FILE).inode;
            PackedFile {
                caller: Some(self.caller.clone()),
                name: name.as_bytes().into(),
                inode: Some(Inode {
                    id,
                    parent,
                    mode: 0o644,
                    uid,
                    gid,
                    size: 100,
                    ..Inode::default()
                }),
                stripe: stripe.id,
                stripe_offset: place * 100,
                created_ns: 70 - i64::from(place),
            }
        };
        let files = names.iter().zip(0..).map(file).collect();
        Pack { stripes: vec![stripe], files, ..Pack::default() }
    }

    fn run_in(&mut self, session: u64, kind: Kind) -> Answered<()> {
        let batch = Batch { session, ..self.batch([kind]) };
        self.submit(&batch)?.remove(0).map(drop)
    }
}

#[test]
fn a_pack_lands_whole_or_not_at_all_and_its_stripe_dies_with_its_last_file() {
    let mut rig = Rig::new();
    rig.file(ROOT, "taken");
    let pack = rig.pack(ROOT, &["a", "b"]);
    assert_eq!(rig.run(Kind::Pack(pack.clone())), Err(Code::Fenced));
    rig.run(take(ROOT, 1000)).unwrap();
    type Damage = fn(&mut PackedFile);
    let damages: [(Damage, Code); 5] = [
        (|file| file.name = "taken".into(), Code::Exists),
        (|file| file.name = "a".into(), Code::Invalid),
        (|file| file.stripe_offset += 1, Code::Invalid),
        (|file| file.inode.as_mut().unwrap().uid = 0, Code::NotPermitted),
        (|file| file.caller = Some(CAROL.clone()), Code::AccessDenied),
    ];
    for (damage, code) in damages {
        let mut bad = pack.clone();
        damage(&mut bad.files[1]);
        assert_eq!(rig.run(Kind::Pack(bad)), Err(code));
    }
    rig.run(Kind::Pack(pack)).unwrap();
    assert_eq!(rig.names(ROOT), ["taken", "a", "b"]);
    assert_eq!(rig.stat(ROOT).unwrap().mtime_ns, 70);
    for (name, dead) in [("a", 0), ("b", 1)] {
        rig.unlink(ROOT, name).unwrap();
        rig.claim(rig.session.id, &[]);
        rig.reap();
        assert_eq!(rig.dead_stripes().len(), dead);
    }
}

#[test]
fn quota_that_is_set_aside_is_the_holders_alone_until_it_returns_its_leases() {
    let mut rig = Rig::with_quota(1000);
    let (folder, file) = (rig.directory(ROOT, "folder"), rig.file(ROOT, "file"));
    assert_eq!(rig.run(take(folder, 600)), Err(Code::Contended));
    rig.run(take(folder, 300)).unwrap();
    assert_eq!(rig.write(file, 0, 701), Err(Code::QuotaExceeded));
    rig.write(file, 0, 700).unwrap();
    let pack = rig.pack(folder, &["a", "b"]);
    assert_eq!(rig.run(Kind::Pack(pack)).unwrap().reserved_bytes, Some(100));
    rig.run(Kind::ReturnWriteLeases(ReturnWriteLeases { directories: vec![folder], lost: false }))
        .unwrap();
    rig.write(file, 700, 100).unwrap();
}

#[test]
fn others_keep_out_of_a_leased_directory_and_its_loss_fails_one_rename_in_or_above_it() {
    for is_above in [true, false] {
        let mut rig = Rig::new();
        let top = rig.directory(ROOT, "top");
        let (folder, holder) = (rig.directory(top, "folder"), rig.open_session(2).id);
        rig.file(folder, "draft");
        rig.run_in(holder, take(folder, 0)).unwrap();
        assert_eq!(rig.create(folder, "file", mode::FILE), Err(Code::Recalling));
        assert_eq!(rig.rmdir(top, "folder"), Err(Code::Recalling));
        let (parent, name) = if is_above { (ROOT, "top") } else { (folder, "draft") };
        let publish = Kind::Rename(rename((parent, name), (parent, "new")));
        assert_eq!(rig.run(publish.clone()), Err(Code::Recalling));
        rig.file(top, "beside");

        rig.apply(Change::ExpireSession(holder));
        rig.rename((top, "beside"), (top, "unharmed")).unwrap();
        assert_eq!(rig.run_in(rig.session.id, publish.clone()), Err(Code::Lost));
        rig.run(publish).unwrap();
    }
}

#[test]
fn a_pack_removes_only_the_only_names_of_the_files_that_it_means() {
    let mut rig = Rig::new();
    let (folder, other) = (rig.directory(ROOT, "folder"), rig.open_session(2).id);
    let [plain, linked] = ["plain", "linked"].map(|name| rig.file(folder, name));
    let link = |inode| Kind::Link(Link { inode, parent: ROOT, name: inode.to_string().into() });
    rig.run(link(linked)).and(rig.run(take(folder, 0))).unwrap();
    assert_eq!(rig.run_in(other, link(plain)), Err(Code::Recalling));
    let pack = |removed: &[(&str, u64)]| {
        let removal = |&(name, inode): &(&str, u64)| PackedRemoval {
            caller: Some(ALICE.clone()),
            parent: folder,
            name: name.into(),
            inode,
            removed_ns: 5,
        };
        Kind::Pack(Pack { removals: removed.iter().map(removal).collect(), ..Pack::default() })
    };
    for bad in [
        [("plain", plain), ("linked", linked)],
        [("plain", plain); 2],
        [("plain", linked), ("x", 1)],
    ] {
        assert_eq!(rig.run(pack(&bad)), Err(Code::Invalid));
    }
    rig.run(pack(&[("plain", plain)])).unwrap();
    assert_eq!((rig.names(folder), rig.stat(plain).unwrap().links), (vec!["linked".into()], 0));
}
