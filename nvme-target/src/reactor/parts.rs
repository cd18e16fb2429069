//! What a reactor is given before its thread starts, so that any failure is the caller's to see.

use std::io;
use std::os::fd::AsRawFd;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Waker};

use super::{LISTENER, Listener, Mailbox, WAKE};
use crate::store::{Lane, Store};

/// A reactor's hold on one device.
pub(crate) struct Attachment {
    pub(super) lane: Lane,
    /// The reactor that has the store.
    pub(super) owner: u16,
    pub(super) store: Option<Store>,
    /// Whether the store has had a put since the last tick.
    pub(super) had_put: bool,
    /// Whether each may have work that it has not been polled for.
    pub(super) lane_stirred: bool,
    pub(super) store_stirred: bool,
}

impl Attachment {
    pub fn new(lane: Lane, owner: u16, store: Option<Store>) -> Self {
        Self { lane, owner, store, had_put: false, lane_stirred: false, store_stirred: false }
    }

    pub(super) fn register(&self, registry: &Registry) -> io::Result<()> {
        let store = self.store.as_ref().and_then(Store::readiness);
        let mut sources = self.lane.readiness().into_iter().chain(store);
        sources.try_for_each(|fd| {
            registry.register(&mut SourceFd(&fd.as_raw_fd()), WAKE, Interest::READABLE)
        })
    }

    /// Closes each queue to a removed device that has nothing under way. Jobs that are still on
    /// their way then fail as they would on a dead drive.
    pub(super) fn let_go(&mut self) {
        self.lane.disconnect_if_idle();
        if let Some(store) = &mut self.store {
            store.disconnect_if_idle();
            self.store_stirred |= !store.is_idle();
        }
    }

    /// Whether it has work that would not wake a sleeper.
    pub(super) fn must_be_polled(&self) -> bool {
        self.lane_stirred
            || self.store_stirred
            || (self.lane.readiness().is_none() && !self.lane.is_idle())
            || self
                .store
                .as_ref()
                .is_some_and(|store| store.readiness().is_none() && !store.is_idle())
    }
}

/// What a reactor is made from.
pub(crate) struct Parts {
    pub(super) poller: mio::Poll,
    pub(super) devices: Vec<Attachment>,
    pub(super) listener: Option<Listener>,
}

impl Parts {
    /// With no device yet, and the mailbox by which to reach the reactor.
    pub fn new(mut listener: Option<Listener>) -> io::Result<(Self, Mailbox)> {
        let poller = mio::Poll::new()?;
        if let Some(listener) = &mut listener {
            for port in &mut listener.ports {
                port.register(poller.registry(), LISTENER)?;
            }
        }
        let mailbox = Mailbox::new(Waker::new(poller.registry(), WAKE)?);
        Ok((Self { poller, devices: Vec::new(), listener }, mailbox))
    }

    pub fn attach(&mut self, device: Attachment) -> io::Result<()> {
        device.register(self.poller.registry())?;
        self.devices.push(device);
        Ok(())
    }
}
