use super::*;

/// Two sessions, and a file of one stripe that has just lost its name.
fn orphaned() -> (Rig, [u64; 2], u64) {
    let mut rig = Rig::new();
    let sessions = [rig.session.id, rig.open_session(2).id];
    let file = rig.file(ROOT, "f");
    rig.write(file, 0, 10).unwrap();
    rig.claim(sessions[1], &[]);
    rig.unlink(ROOT, "f").unwrap();
    (rig, sessions, file)
}

fn survives_a_reap(rig: &mut Rig, file: u64) -> bool {
    let is_reapable = rig.garbage().reapable;
    rig.reap();
    let survives = rig.stat(file).is_ok();
    assert_eq!([is_reapable, !rig.dead_stripes().is_empty()], [!survives; 2]);
    survives
}

#[test]
fn an_orphan_is_freed_once_every_session_has_passed_it() {
    let (mut rig, sessions, file) = orphaned();
    for session in sessions {
        assert!(survives_a_reap(&mut rig, file));
        rig.claim(session, &[]);
    }
    assert!(!survives_a_reap(&mut rig, file));
    assert_eq!(rig.write(file, 0, 1), Err(Code::Stale));
}

#[test]
fn an_orphan_lasts_until_its_last_holder_lets_go() {
    let (mut rig, sessions, file) = orphaned();
    for session in sessions {
        assert_eq!(rig.claim(session, &[file, ROOT, file, u64::MAX]), [file]);
    }
    for session in sessions {
        assert!(survives_a_reap(&mut rig, file));
        rig.claim(session, &[]);
    }
    assert!(!survives_a_reap(&mut rig, file));
}

#[test]
fn an_expired_session_holds_nothing_back_and_nor_does_a_new_one() {
    let (mut rig, sessions, file) = orphaned();
    rig.claim(sessions[0], &[file]);
    rig.open_session(3);
    for session in sessions {
        assert!(survives_a_reap(&mut rig, file));
        rig.apply(Change::ExpireSession(session));
    }
    assert!(!survives_a_reap(&mut rig, file));
}

#[test]
fn a_claim_that_was_overtaken_or_is_ahead_of_the_log_is_refused() {
    let (mut rig, sessions, file) = orphaned();
    let earlier = rig.index - 1;
    rig.claim(sessions[0], &[file]);
    for (passed, code) in [(earlier, Code::Fenced), (u64::MAX, Code::Invalid)] {
        assert_eq!(rig.run(Kind::Claim(Claim { passed, open: Vec::new() })), Err(code));
    }
}

#[test]
fn a_file_of_many_extents_is_freed_in_steps_and_is_unreadable_from_the_first() {
    let mut rig = Rig::new();
    let file = rig.file(ROOT, "f");
    let commit = rig.commit(file, &[(None, 1); 2500]);
    rig.run(Kind::Commit(commit)).unwrap();
    rig.unlink(ROOT, "f").unwrap();
    rig.claim(rig.session.id, &[]);
    for _ in 0..3 {
        assert_eq!(rig.garbage(), Garbage { reapable: true, ..Garbage::default() });
        rig.reap();
        assert_eq!(rig.stat(file), Err(Code::Stale));
    }
    assert_eq!((rig.garbage().reapable, rig.dead_stripes()), (false, vec![rig.last_stripe]));
}
