//! Policies keep what they have done only while it still counts.

use super::*;

fn export(bucket: &str, pattern: &str) -> Option<policy::Rule> {
    let store = Some(Store { bucket: bucket.into(), ..Store::default() });
    Some(policy::Rule::Export(ExportRule {
        pattern: pattern.into(),
        store,
        ..ExportRule::default()
    }))
}

fn set(rig: &mut Rig, rule: Option<policy::Rule>) -> Answered<()> {
    let policy = Some(Policy { name: "p".into(), rule, ..Policy::default() });
    rig.run(Kind::SetPolicy(Box::new(SetPolicy { policy }))).map(drop)
}

fn report(rig: &mut Rig, index: u64, path: &str) {
    let report = Some(PolicyReport { name: "p".into(), index, ..PolicyReport::default() });
    let receipts = vec![Receipt { path: path.into(), inode: 9, data_version: 0 }];
    rig.apply(Change::Upkeep(Upkeep {
        report: report.map(Box::new),
        receipts,
        ..Upkeep::default()
    }));
}

fn count_receipts(rig: &Rig) -> usize {
    let list = ListReceipts { policy: "p".into(), after: Vec::new() };
    rig.ask::<Receipts>(Question::ListReceipts(list)).unwrap().receipts.len()
}

#[test]
fn receipts_outlast_a_new_pattern_but_not_a_new_bucket_and_a_late_report_adds_none() {
    let mut rig = Rig::new();
    assert_eq!(set(rig.by(&BOB), export("one", "*")), Err(Code::NotPermitted));
    set(rig.by(&ALICE), export("one", "*")).unwrap();
    let first = rig.index;
    report(&mut rig, first, "a");
    set(&mut rig, export("one", "step-*")).unwrap();
    assert_eq!(count_receipts(&rig), 1);
    set(&mut rig, export("two", "step-*")).unwrap();
    report(&mut rig, first, "b");
    assert_eq!(count_receipts(&rig), 0);

    let schedule = |keep| Some(policy::Rule::Snapshots(Schedule { every_s: 1, keep }));
    assert_eq!(
        [1, 0].map(|keep| set(&mut rig, schedule(keep))),
        [Err(Code::Exists), Err(Code::Invalid)]
    );
    assert_eq!([(); 2].map(|()| set(&mut rig, None)), [Ok(()), Err(Code::NotFound)]);
}
