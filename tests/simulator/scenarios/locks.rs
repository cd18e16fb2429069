//! A client's calls on a file's locks take effect in the order that it made them.

use std::pin::pin;
use std::time::Duration;

use futures::future::select;
use sluicefs_client::Lock;
use sluicefs_proto::message::operation::Kind;

use super::{has_operation, play};

#[test]
fn a_lock_that_was_given_up_is_not_granted_after_it_has_been_freed() {
    play(|world, [quitter, other]| async move {
        let lock = Lock { owner: 1, exclusive: true, last: u64::MAX, ..Lock::default() };
        let id = quitter.save("locked", b"").await.unwrap();
        let (file, rival) = (quitter.open(id).await.unwrap(), other.open(id).await.unwrap());
        // An older batch that is still waited for keeps later ones from fencing the lock's.
        let closing = quitter.close_slowly(quitter.begin("slow", b"bytes").await.unwrap()).await;
        quitter.link.hold.lock().catches = Some(|ask| {
            has_operation(ask, |kind| matches!(kind, Kind::SetLock(set) if !set.unlock))
        });
        let give_up = world.sleep(Duration::from_millis(200));
        quitter
            .run(|_| async move { _ = select(pin!(file.try_lock(lock)), pin!(give_up)).await })
            .await;
        world.sleep(Duration::from_millis(500)).await;
        quitter.link.release();
        assert_eq!(closing.await, Some(Ok(())));
        world.sleep(Duration::from_secs(1)).await;
        other.run(|_| async move { rival.try_lock(lock).await }).await.unwrap();
    });
}
