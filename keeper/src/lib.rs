//! SluiceFS background work.
