//! Full devices refuse writes, and nothing else.

use super::play_with_capacity;
use crate::checks::pattern;

/// With its checksum, one block of a device, whatever the chunk size.
const FILE_BYTES: usize = 4000;
const FILES: u64 = 8;
const CAPACITY_BYTES: u64 = FILES * 4096;

#[test]
fn a_full_cluster_can_still_delete_and_the_next_write_waits_for_the_space() {
    play_with_capacity(CAPACITY_BYTES, |_, [writer, remover]| async move {
        for round in 0..3 {
            let (name, bytes) = (|at| format!("{round}-{at}"), |at| pattern(at, FILE_BYTES));
            for at in 0..FILES {
                writer.save(&name(at), &bytes(at)).await.unwrap();
            }
            let error = writer.save(&name(FILES), &bytes(FILES)).await.unwrap_err();
            assert_eq!(error.errno(), libc::ENOSPC);
            for at in 0..FILES {
                assert!(remover.load(&name(at)).await.unwrap() == bytes(at));
            }
            for at in 0..=FILES {
                remover.unlink(&name(at)).await;
            }
        }
    });
}
