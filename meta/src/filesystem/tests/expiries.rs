use super::*;

fn expire(rig: &mut Rig, name: &str, expires: u64) -> Answered<()> {
    rig.run(Kind::SetExpiry(SetExpiry { parent: ROOT, name: name.into(), expires })).map(drop)
}

fn due(rig: &Rig) -> Vec<(u64, u64)> {
    let all: Expiries = rig.ask(Question::ListExpiries(ListExpiries { after: 0 })).unwrap();
    all.expiries.iter().map(|expiry| (expiry.directory, expiry.expires)).collect()
}

#[test]
fn only_its_owner_dooms_a_directory_or_is_told_and_a_rename_saves_it() {
    let mut rig = Rig::new();
    rig.chmod(ROOT, 0o777).unwrap();
    let ids = ["kept", "removed", "renamed", "spared"].map(|name| rig.directory(ROOT, name));
    rig.file(ROOT, "file");
    assert_eq!(expire(&mut rig, "file", 9), Err(Code::NotDirectory));
    assert_eq!(expire(rig.by(&BOB), "kept", 9), Err(Code::NotPermitted));
    for name in ["kept", "removed", "renamed", "spared"] {
        expire(rig.by(&ALICE), name, 9).unwrap();
    }
    assert_eq!(due(rig.by(&BOB)), []);
    assert_eq!(due(rig.by(&SUPERUSER)), ids.map(|id| (id, 9)));
    rig.by(&ALICE).rmdir(ROOT, "removed").unwrap();
    rig.rename((ROOT, "renamed"), (ROOT, "results")).unwrap();
    expire(&mut rig, "spared", 0).unwrap();
    assert_eq!(due(&rig), [(ids[0], 9)]);
}
