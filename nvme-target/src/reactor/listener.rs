//! Accepting connections, and spreading them over the reactors.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use rustix::net::sockopt;

use super::mailbox::{Mailbox, Message, Post};

const ACCEPTS_PER_TURN: usize = 32;

/// When TCP starts to probe a silent peer. This ends hosts that have no keep-alive and vanish.
const TCP_PROBE_AFTER: Duration = Duration::from_secs(120);

pub(crate) struct Listener {
    pub(super) socket: TcpListener,
    /// Whether connections may be waiting.
    pub(super) ready: bool,
    max_connections: usize,
    /// Turning hosts away is logged once, until one gets in again.
    warned: bool,
}

impl Listener {
    pub fn new(socket: TcpListener, max_connections: usize) -> Self {
        Self { socket, ready: true, max_connections, warned: false }
    }

    pub(super) fn accept(&mut self, post: &mut Post) {
        for _ in 0..ACCEPTS_PER_TURN {
            match self.socket.accept() {
                Ok((stream, _)) => self.hand_over(stream, post),
                Err(error) => {
                    // Every tick tries again, so a shortage of descriptors makes no busy loop.
                    self.ready = error.kind() == io::ErrorKind::ConnectionAborted;
                    if !self.ready && error.kind() != io::ErrorKind::WouldBlock {
                        self.warn(format_args!("{error}; raise the limit on open files"));
                    }
                    return;
                }
            }
        }
    }

    fn hand_over(&mut self, stream: TcpStream, post: &mut Post) {
        let connections = |mailbox: &Mailbox| mailbox.connections.load(Relaxed);
        let open: usize = post.mailboxes.iter().map(connections).sum();
        if open >= self.max_connections {
            return self.warn(format_args!("{open} are open; raise max_connections"));
        }
        self.warned = false;
        // Both only shorten the life of a dead connection, so a refusal is no reason to stop.
        let _ = sockopt::set_socket_keepalive(&stream, true);
        let _ = sockopt::set_tcp_keepidle(&stream, TCP_PROBE_AFTER);
        let load = |mailbox: &Mailbox| {
            connections(mailbox).saturating_sub(mailbox.admin_queues.load(Relaxed))
        };
        let reactors = post.mailboxes.iter().enumerate();
        let (reactor, mailbox) =
            reactors.min_by_key(|(_, mailbox)| load(mailbox)).expect("there is a reactor");
        mailbox.connections.fetch_add(1, Relaxed);
        post.send(reactor, Message::Connection(stream));
    }

    fn warn(&mut self, why: std::fmt::Arguments<'_>) {
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!("the target is turning connections away: {why}");
        }
    }
}
