//! What stands in for the queue to a device that has been let go.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;

use super::{Io, Queue};

/// Fails everything.
#[derive(Default)]
pub(crate) struct Gone(VecDeque<Io>);

impl Queue for Gone {
    fn submit(&mut self, io: Io) {
        self.0.push_back(io);
    }

    fn poll(&mut self) -> Option<(Io, io::Result<()>)> {
        Some((self.0.pop_front()?, Err(io::Error::other("the device has been removed"))))
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
