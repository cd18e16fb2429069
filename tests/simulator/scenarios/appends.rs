//! Two clients append to one file.

use std::time::Duration;

use sluicefs_client::Position;

use super::play;
use crate::world::Event;

#[test]
fn appends_that_saw_the_same_size_both_land_and_a_retried_one_only_once() {
    play(|world, [slow, quick]| async move {
        let id = slow.save("log", b"head ").await.unwrap();
        let first = slow.change(id, Position::End, b"slow ").await;
        let second = quick.change(id, Position::End, b"quick ").await;
        let closing = slow.close_slowly(first).await;
        quick.run(|_| second.close()).await.unwrap();
        // Long enough for the commit to be sent to every node, and so to the leader twice.
        world.sleep(Duration::from_secs(15)).await;
        slow.link.release();

        assert_eq!(closing.await, Some(Ok(())));
        for reader in [slow, quick] {
            assert_eq!(reader.load("log").await.unwrap(), b"head quick slow ");
        }
        assert!(world.counted(Event::BatchAnsweredAgain) > 0);
    });
}
