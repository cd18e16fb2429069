//! The SluiceFS cluster and filesystem state machines, and their service.
