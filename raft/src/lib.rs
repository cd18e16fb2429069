//! Replicated state machines on raft-rs, raft-engine and redb.
