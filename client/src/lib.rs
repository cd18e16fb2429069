//! The SluiceFS client library.
