//! A file that one client has open outlives its removal by the other.

use std::pin::pin;
use std::sync::atomic::Ordering;

use futures::channel::oneshot;
use futures::poll;
use sluicefs_client::{Filesystem, OpenOptions, Position};
use sluicefs_proto::limits::SESSION_TERM;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Code, Query, query};

use super::{ROOT, UPKEEP, play};
use crate::checks::{pattern, read_all};
use crate::world::{FILESYSTEM_GROUP, USER};

#[test]
fn an_unlinked_file_lasts_until_its_holder_closes_it_even_under_a_new_leader() {
    play(|world, [remover, holder]| async move {
        let bytes = pattern(1, 30_000);
        let id = remover.save("held", &bytes).await.unwrap();
        let file = holder.open(id).await.unwrap();
        remover.unlink("held").await;
        let leader = world.leader(FILESYSTEM_GROUP).unwrap();
        world.crash_node(leader);
        world.sleep(SESSION_TERM + UPKEEP).await;
        world.start_node(leader);

        assert_eq!(holder.load("held").await.unwrap_err().code(), Some(Code::NotFound));
        let found = holder.run(|_| async move {
            file.write(Position::End, b"more").await?;
            read_all(&file).await
        });
        assert!(found.await.unwrap() == [&bytes[..], b"more"].concat());
        world.wait_for_empty_devices(UPKEEP).await;
    });
}

#[test]
fn an_open_that_is_on_its_way_keeps_the_file() {
    play(|world, [remover, opener]| async move {
        let bytes = pattern(2, 30_000);
        let id = remover.save("raced", &bytes).await.unwrap();
        opener.link.hold.lock().catches =
            Some(|ask| matches!(ask, Ask::Query(Query { kind: Some(query::Kind::Open(_)), .. })));
        let opening =
            opener.run(|fs| async move { fs.open_file(&USER, id, OpenOptions::READ).await });
        remover.unlink("raced").await;
        world.sleep(UPKEEP).await;
        opener.link.release();

        let file = opening.await.unwrap();
        world.sleep(UPKEEP).await;
        assert!(opener.run(|_| async move { read_all(&file).await }).await.unwrap() == bytes);
    });
}

#[test]
fn a_lookup_that_a_claim_has_overtaken_opens_no_freed_file() {
    play(|world, [remover, opener]| async move {
        remover.save("raced", b"bytes").await.unwrap();
        let open = |fs: Filesystem| async move { fs.open_entry(&USER, ROOT, b"raced").await };
        let queries = || opener.link.queries.load(Ordering::SeqCst);
        let before = queries();
        drop(opener.run(open).await.unwrap().unwrap());
        assert_eq!(queries(), before + 1);

        // The lookup is answered, but its caller does not go on until the file has been freed.
        let (go_on, told) = oneshot::channel();
        let opening = opener.run(|fs| async move {
            let mut opening = pin!(open(fs));
            assert!(poll!(&mut opening).is_pending());
            told.await.unwrap();
            opening.await
        });
        world.sleep(UPKEEP).await;
        remover.unlink("raced").await;
        world.wait_for_empty_devices(UPKEEP).await;
        go_on.send(()).unwrap();
        assert_eq!(opening.await.err().unwrap().code(), Some(Code::Stale));
    });
}

#[test]
fn a_client_that_has_let_an_orphan_go_cannot_open_it() {
    play(|world, [remover, holder]| async move {
        let id = remover.save("held", b"bytes").await.unwrap();
        let _file = holder.open(id).await.unwrap();
        remover.unlink("held").await;
        world.sleep(UPKEEP).await;
        // Nothing would stop it from being freed as soon as the holder closes it.
        assert_eq!(remover.open(id).await.err().unwrap().code(), Some(Code::Stale));
    });
}

#[test]
fn a_dead_holders_file_is_freed_when_its_session_expires() {
    play(|world, [remover, holder]| async move {
        let id = remover.save("held", b"bytes").await.unwrap();
        let _file = holder.open(id).await.unwrap();
        remover.unlink("held").await;
        world.sleep(UPKEEP).await;
        world.crash_client(holder.side);
        world.start_client(holder.side);
        world.sleep(SESSION_TERM / 2).await;
        assert_eq!(world.shard_count(), 3);
        world.wait_for_empty_devices(SESSION_TERM / 2 + UPKEEP).await;
    });
}
