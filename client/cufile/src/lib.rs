//! A library with cuFile's ABI, to preload in place of NVIDIA's. `docs/gpu.md` describes its use.
//!
//! `cuFileHandleRegister` asks the descriptor's mount which filesystem it shows, and opens the same
//! inode through the client library. Reads and writes on that handle never touch FUSE's data path.
//! Any other descriptor, and every call that concerns none, goes to NVIDIA's library.

mod abi;
mod batch;
mod driver;
mod file;
mod nvidia;
