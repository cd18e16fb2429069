use prost::Message;
use sluicefs_proto::limits::FEATURE_LEVEL;
use sluicefs_proto::message::{
    ChangeDuty, ChangeToken, Code, CreateFilesystem, DeleteFilesystem, Duty, Finalize, Join,
    Protection, Token, Tokens, change_token,
};

use super::*;
use crate::addresses::Addresses;
use crate::group::Output;
use crate::service::decode_answer;
use crate::table::tests::MemoryRows;

fn run(rows: &mut MemoryRows, change: Change) -> Answer {
    run_at(rows, 1, change)
}

fn run_at(rows: &mut MemoryRows, index: u64, change: Change) -> Answer {
    let command =
        ClusterCommand { change: Some(change), audit: None, first_feature_level: FEATURE_LEVEL };
    decode_answer(&apply(rows, index, &command.encode_to_vec()).unwrap())
}

fn cluster(size: u64) -> MemoryRows {
    let mut rows = MemoryRows::default();
    for node in crate::plan::tests::nodes(size, 1) {
        run(&mut rows, Change::RegisterNode(node.record().clone()));
    }
    rows
}

fn create(
    rows: &mut MemoryRows,
    name: &str,
    copies: Option<u32>,
    nonce: u64,
) -> std::result::Result<Filesystem, Code> {
    let protection = copies.map(Protection::copies);
    let create = CreateFilesystem { name: name.into(), protection, nonce, ..Default::default() };
    Filesystem::try_from(run(rows, Change::CreateFilesystem(create))).map_err(|why| why.code())
}

#[test]
fn a_retried_create_finds_its_filesystem_and_another_is_refused() {
    let mut rows = cluster(3);
    let first = create(&mut rows, "data", None, 7).unwrap();
    assert_eq!(first.protection, Some(Protection::copies(3)));
    assert_eq!(create(&mut rows, "data", None, 7), Ok(first));
    assert_eq!(create(&mut rows, "data", None, 8), Err(Code::Exists));
}

#[test]
fn bad_names_and_impossible_protections_change_nothing() {
    let mut rows = cluster(2);
    let before = rows.clone();
    for name in ["", "-a", "a/b", "a:b", "é", &"a".repeat(64)] {
        assert_eq!(create(&mut rows, name, None, 1), Err(Code::Invalid), "{name}");
    }
    for copies in [0, 3, u32::MAX] {
        assert_eq!(create(&mut rows, "a", Some(copies), 1), Err(Code::Invalid), "{copies}");
    }
    assert_eq!(rows, before);
}

#[test]
fn a_node_is_told_once_of_each_filesystem_and_their_voters_differ() {
    let mut rows = cluster(4);
    let mut watch = Watch::new(Addresses::default());
    let made = ["a", "b", "c", "d"].map(|name| create(&mut rows, name, None, 1).unwrap());
    assert_eq!(made.iter().filter(|made| made.voters.contains(&1)).count(), 3);
    let record = |output| if let Output::Filesystem(record) = output { Some(record) } else { None };
    assert_eq!(Vec::from_iter(watch.look(&rows, 5).unwrap().into_iter().filter_map(record)), made);
    assert!(watch.look(&rows, 6).unwrap().is_empty());
}

fn create_token(
    rows: &mut MemoryRows,
    index: u64,
    name: &str,
    filesystem: u32,
    hash: u8,
) -> std::result::Result<u64, Code> {
    let token = Token { name: name.into(), filesystem, hash: vec![hash; 32], ..Token::default() };
    let change = ChangeToken { change: Some(change_token::Change::Create(token)) };
    let made = Tokens::try_from(run_at(rows, index, Change::ChangeToken(change)))
        .map_err(|why| why.code())?;
    assert!(made.tokens[0].hash.is_empty());
    Ok(made.tokens[0].id)
}

#[test]
fn a_deleted_filesystem_takes_its_tokens_along_and_its_id_is_never_used_again() {
    let mut rows = cluster(3);
    let [one, two] = ["one", "two"].map(|name| create(&mut rows, name, None, 1).unwrap().id);
    assert_eq!(create_token(&mut rows, 10, "a", one, 1), Ok(10));
    assert_eq!(create_token(&mut rows, 11, "a", one, 1), Ok(10));
    assert_eq!(create_token(&mut rows, 12, "a", one, 2), Err(Code::Exists));
    assert_eq!(create_token(&mut rows, 13, "b", two, 3), Ok(13));
    for index in [14, 15] {
        let deleted =
            run_at(&mut rows, index, Change::DeleteFilesystem(DeleteFilesystem { id: two }));
        assert_eq!(deleted, Answer::Done(Done {}));
    }
    assert_eq!(create_token(&mut rows, 16, "b", two, 3), Err(Code::NotFound));
    assert_eq!(create(&mut rows, "two", None, 1).unwrap().id, 3);

    let news = Watch::new(Addresses::default()).look(&rows, 17).unwrap();
    let [Output::Roster(roster), Output::Survivors { living, last }, ..] = &news[..] else {
        panic!()
    };
    assert_eq!((roster.index, Vec::from_iter(roster.tokens.keys().map(|id| id.0))), (14, vec![10]));
    assert_eq!((Vec::from_iter(living.iter().map(|id| id.0)), last.0), (vec![1, 3], 3));
}

#[test]
fn what_a_level_brings_is_refused_until_it_is_finalized_and_a_level_never_falls() {
    let mut rows = MemoryRows::default();
    let node = crate::plan::tests::nodes(1, 1)[0].record().clone();
    let first =
        ClusterCommand { change: Some(Change::RegisterNode(node)), ..ClusterCommand::default() };
    apply(&mut rows, 1, &first.encode_to_vec()).unwrap();
    assert_eq!(create(&mut rows, "old", None, 1).unwrap().feature_level, 0);
    assert_eq!(create_token(&mut rows, 2, "a", 0, 1), Err(Code::Unsupported));
    for feature_level in [2, 1] {
        run(&mut rows, Change::Finalize(Finalize { feature_level }));
    }
    assert_eq!(create_token(&mut rows, 3, "a", 0, 1), Ok(3));
    assert_eq!(create(&mut rows, "new", None, 1).unwrap().feature_level, 2);
}

#[test]
fn an_id_that_has_served_never_joins_again_and_a_removal_is_final() {
    let mut rows = cluster(3);
    let mut ask = |change| Done::try_from(run(&mut rows, change)).map(drop).map_err(|it| it.code());
    let join = |node| {
        Change::Join(Join { node, control_address: "10.0.0.1:1".into(), is_exclusive: true })
    };
    let set = |node, duty: Duty| {
        Change::ChangeDuty(ChangeDuty { node, duty: Some(duty.into()), ..ChangeDuty::default() })
    };
    assert_eq!(
        [4, 4, 3, 0].map(join).map(&mut ask),
        [Ok(()), Ok(()), Err(Code::Exists), Err(Code::Invalid)]
    );
    assert_eq!([set(4, Duty::Removed), set(4, Duty::Removed)].map(&mut ask), [Ok(()); 2]);
    assert_eq!(
        [join(4), set(4, Duty::Serving), set(9, Duty::Draining)].map(&mut ask),
        [Err(Code::Exists), Err(Code::NotFound), Err(Code::NotFound)]
    );
}
