//! The SluiceFS FUSE mount.
