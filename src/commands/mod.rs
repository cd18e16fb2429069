//! One module for each command.

pub mod bench;
pub mod cache;
pub mod cat;
pub mod cp;
pub mod dev;
pub mod device;
mod device_add;
pub mod doctor;
pub mod drain;
mod duty;
pub mod fs;
pub mod fsck;
pub mod gpu_check;
pub mod layout;
pub mod ls;
pub mod mount;
pub mod node;
pub mod scratch;
pub mod stage;
pub mod status;
pub mod sync;
pub mod target;
pub mod top;
pub mod unstage;
pub mod volume;
