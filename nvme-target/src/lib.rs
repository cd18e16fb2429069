//! An embeddable, polled NVMe-oF target and shard store.
