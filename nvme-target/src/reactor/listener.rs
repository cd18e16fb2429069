//! Accepting connections, and spreading them over the reactors.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use sluicefs_fabric::target::TargetOptions;
use sluicefs_fabric::transport::{self, Incoming};
use sluicefs_proto::nvme::{Port, Transport};

use super::mailbox::{Mailbox, Message, Post};
use crate::{Error, TargetConfig, TransportChoice};

const ACCEPTS_PER_TURN: usize = 32;

pub(crate) struct Listener {
    pub(super) ports: Vec<transport::Listener>,
    /// Whether connections may be waiting.
    pub(super) ready: bool,
    max_connections: usize,
    /// Turning hosts away is logged once, until one gets in again.
    warned: bool,
}

impl Listener {
    pub fn bind(config: &TargetConfig) -> Result<Self, Error> {
        let mut ports = Vec::new();
        for mut address in std::iter::once(config.listen).chain(config.also_listen.iter().copied())
        {
            for transport in [Transport::Tcp, Transport::Rdma] {
                let port = Port { transport, address };
                let bind = |allowed: bool| {
                    allowed
                        .then(|| transport::Listener::bind(port, config.traffic_class))
                        .transpose()
                };
                match config.transport.allows(port).and_then(bind) {
                    Ok(None) => {}
                    Ok(Some(listener)) => {
                        // If TCP picked the port's number, RDMA takes the same.
                        address = listener.port().address;
                        ports.push(listener);
                    }
                    Err(cause) if transport == Transport::Tcp => {
                        return Err(Error::Listen { address, cause });
                    }
                    Err(cause) if config.transport == TransportChoice::Auto => {
                        tracing::info!("serving only TCP on {address}: {cause}")
                    }
                    Err(cause) => {
                        return Err(Error::Config(format!("cannot listen on {port}: {cause}")));
                    }
                }
            }
        }
        Ok(Self { ports, ready: true, max_connections: config.max_connections, warned: false })
    }

    pub fn ports(&self) -> Vec<Port> {
        self.ports.iter().map(transport::Listener::port).collect()
    }

    pub(super) fn accept(&mut self, options: TargetOptions, post: &mut Post) {
        self.ready = false;
        for port in 0..self.ports.len() {
            self.ready |= self.accept_on(port, options, post);
        }
    }

    /// Returns whether more may be waiting.
    fn accept_on(&mut self, port: usize, options: TargetOptions, post: &mut Post) -> bool {
        for _ in 0..ACCEPTS_PER_TURN {
            match self.ports[port].accept(options) {
                Ok(incoming) => self.hand_over(incoming, post),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // Every tick tries again, so a shortage of descriptors makes no busy loop.
                    if error.kind() != io::ErrorKind::WouldBlock {
                        self.warn(format_args!("{error}; raise the limit on open files"));
                    }
                    return false;
                }
            }
        }
        true
    }

    fn hand_over(&mut self, incoming: Incoming, post: &mut Post) {
        let connections = |mailbox: &Mailbox| mailbox.connections.load(Relaxed);
        let open: usize = post.mailboxes.iter().map(connections).sum();
        if open >= self.max_connections {
            incoming.refuse();
            return self.warn(format_args!("{open} are open; raise max_connections"));
        }
        self.warned = false;

        let load = |mailbox: &Mailbox| {
            connections(mailbox).saturating_sub(mailbox.admin_queues.load(Relaxed))
        };
        let reactors = post.mailboxes.iter().enumerate();
        let (reactor, mailbox) =
            reactors.min_by_key(|(_, mailbox)| load(mailbox)).expect("there is a reactor");
        mailbox.connections.fetch_add(1, Relaxed);
        post.send(reactor, Message::Connection(incoming));
    }

    fn warn(&mut self, why: std::fmt::Arguments<'_>) {
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!("the target is turning connections away: {why}");
        }
    }
}
