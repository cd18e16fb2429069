//! A client takes over from the one that died before it.

use sluicefs_client::{Caller, Filesystem, OpenOptions, Succeed};
use sluicefs_proto::message::{Applied, Code, LockHolder};

use super::leases::LOCK;
use super::{ROOT, UPKEEP, play};
use crate::checks::read_all;
use crate::world::{Client, USER};

async fn restart(client: &Client) -> Client {
    client.world.crash_client(client.side);
    client.world.start_client(client.side);
    client.world.client(client.side).await
}

#[test]
fn each_heir_learns_of_the_changes_whose_callers_were_never_answered() {
    play(|_, [mut client, _]| async move {
        let work = |fs: Filesystem| async move {
            let make = async |request, name: &[u8]| {
                fs.make_directory(&Caller { request, ..USER.clone() }, ROOT, name, 0o755).await
            };
            make(1, b"answered").await?;
            let kept = fs.keep_outcomes()?;
            let unanswered = make(2, b"unanswered").await?;
            assert!(make(3, b"answered").await.is_err());
            make(0, b"later").await?;
            make(0, b"last").await.map(|_| (unanswered.id, kept))
        };
        let (inode, _kept) = client.run(work).await.unwrap();
        for _ in 0..2 {
            client = restart(&client).await;
            let inheritance =
                client.run(|fs| async move { fs.succeed(Succeed::default()).await }).await.unwrap();
            assert_eq!(inheritance.applied, [Applied { request: 2, inode }]);
        }
    });
}

#[test]
fn an_heir_keeps_the_orphans_and_takes_over_or_frees_the_locks_at_once() {
    for keeps_locks in [false, true] {
        play(move |world, [first, other]| async move {
            let id = first.save("file", b"bytes").await.unwrap();
            let (file, rival) = (first.open(id).await.unwrap(), other.open(id).await.unwrap());
            let _locked = first
                .run(|_| async move { file.try_lock(LOCK).await.map(|()| file) })
                .await
                .unwrap();
            other.unlink("file").await;
            world.sleep(UPKEEP).await;

            let heir = restart(&first).await;
            let take_over = |fs: Filesystem| async move {
                let _held = fs.hold(id)?;
                let holder = LockHolder {
                    inode: id.0,
                    owner: LOCK.owner,
                    whole_file: true,
                    session: first.session,
                };
                fs.succeed(Succeed {
                    kept: Vec::from_iter(keeps_locks.then_some(holder)),
                    ..Succeed::default()
                })
                .await?;
                fs.reopen(&USER, id, OpenOptions::READ).await
            };
            let file = heir.run(take_over).await.unwrap();
            let refusal = other.run(|_| async move { rival.try_lock(LOCK).await.err() }).await;
            assert_eq!(refusal, keeps_locks.then(|| Code::Locked.into()));
            world.sleep(UPKEEP).await;
            assert_eq!(heir.run(|_| async move { read_all(&file).await }).await.unwrap(), b"bytes");
        });
    }
}
