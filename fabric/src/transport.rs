//! Choosing a transport, and a target's ports and queues on either.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use rustix::net::sockopt;
use sluicefs_proto::nvme::{Completion, Connect, Port, Transport};
use socket2::SockRef;

#[cfg(feature = "rdma")]
use crate::rdma;
#[cfg(feature = "rdma")]
pub(crate) use crate::rdma::register_everywhere as register;
use crate::target::{Event, RequestId, TargetOptions, TargetQueue};
use crate::tcp::TcpTargetQueue;
use crate::{Buffer, BufferPool};

/// When TCP starts to probe a silent peer. This ends hosts that have no keep-alive and vanish.
const TCP_PROBE_AFTER: Duration = Duration::from_secs(120);

/// Which transports to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TransportChoice {
    /// RDMA where it works, and otherwise TCP. A target listens on both.
    #[default]
    Auto,
    /// Only RDMA.
    Rdma,
    /// Only TCP.
    Tcp,
}

impl TransportChoice {
    /// Whether to use `port`, or why RDMA is passed over though it would be preferred.
    pub fn allows(self, port: Port) -> io::Result<bool> {
        match (self, port.transport) {
            (Self::Auto, Transport::Rdma) if port.address.ip().is_loopback() => Ok(false),
            (Self::Auto, Transport::Rdma) => check_rdma().map(|()| true),
            (Self::Rdma, Transport::Tcp) | (Self::Tcp, Transport::Rdma) => Ok(false),
            _ => Ok(true),
        }
    }
}

/// Why this process can't use RDMA, if it can't.
pub fn check_rdma() -> io::Result<()> {
    #[cfg(feature = "rdma")]
    return rdma::check_available();
    #[cfg(not(feature = "rdma"))]
    Err(not_built())
}

#[cfg(not(feature = "rdma"))]
pub(crate) fn not_built() -> io::Error {
    io::Error::new(
        io::ErrorKind::Unsupported,
        "this build lacks RDMA; build with `--features rdma`",
    )
}

#[cfg(not(feature = "rdma"))]
pub(crate) fn register(_: &crate::memory::CallerMemory) -> io::Result<Vec<crate::Nic>> {
    Err(not_built())
}

pub(crate) fn set_traffic_class(
    socket: &SockRef<'_>,
    peer: SocketAddr,
    class: u8,
) -> io::Result<()> {
    if peer.is_ipv4() {
        socket.set_tos_v4(class.into())
    } else {
        socket.set_tclass_v6(class.into())
    }
}

/// Runs the same code on whichever transport's value an enum holds.
macro_rules! either {
    ($kind:ident, $value:expr, $inner:ident => $body:expr) => {
        match $value {
            $kind::Tcp($inner) => $body,
            #[cfg(feature = "rdma")]
            $kind::Rdma($inner) => $body,
        }
    };
}
pub(crate) use either;

/// One port of a target.
pub struct Listener(Port, Socket);

enum Socket {
    Tcp(TcpListener),
    #[cfg(feature = "rdma")]
    Rdma(rdma::Listener),
}

/// A connection that any thread's [`Acceptor`] may take. Dropping it turns the host away.
pub struct Incoming(Waiting);

enum Waiting {
    Tcp(TcpStream),
    #[cfg(feature = "rdma")]
    Rdma(rdma::Incoming),
}

impl Listener {
    /// Port zero picks a free one.
    pub fn bind(port: Port, traffic_class: Option<u8>) -> io::Result<Self> {
        let (address, socket) = match port.transport {
            Transport::Tcp => {
                // `mio` sets SO_REUSEADDR, so a killed node can have its port back at once.
                let socket = TcpListener::bind(port.address)?;
                if let Some(class) = traffic_class {
                    set_traffic_class(&SockRef::from(&socket), port.address, class)?;
                }
                (socket.local_addr()?, Socket::Tcp(socket))
            }
            #[cfg(feature = "rdma")]
            Transport::Rdma => {
                let listener = rdma::Listener::bind(port.address, traffic_class)?;
                (listener.address, Socket::Rdma(listener))
            }
            #[cfg(not(feature = "rdma"))]
            Transport::Rdma => return Err(not_built()),
        };
        Ok(Self(Port { address, ..port }, socket))
    }

    /// Where it listens.
    pub fn port(&self) -> Port {
        self.0
    }

    /// Has `token` raised when a host may be waiting.
    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        match &mut self.1 {
            Socket::Tcp(socket) => registry.register(socket, token, Interest::READABLE),
            #[cfg(feature = "rdma")]
            Socket::Rdma(listener) => listener.register(registry, token),
        }
    }

    /// As on a socket: `WouldBlock` if nobody waits, and `ConnectionAborted` to be called again.
    #[cfg_attr(not(feature = "rdma"), expect(unused_variables))]
    pub fn accept(&mut self, options: TargetOptions) -> io::Result<Incoming> {
        Ok(Incoming(match &mut self.1 {
            Socket::Tcp(socket) => Waiting::Tcp(socket.accept()?.0),
            #[cfg(feature = "rdma")]
            Socket::Rdma(listener) => Waiting::Rdma(listener.accept(options.queue_entries)?),
        }))
    }
}

impl Incoming {
    /// The host's address. `None` if it has gone already.
    pub fn peer(&self) -> Option<IpAddr> {
        match &self.0 {
            Waiting::Tcp(stream) => stream.peer_addr().ok().map(|address| address.ip()),
            #[cfg(feature = "rdma")]
            Waiting::Rdma(incoming) => incoming.peer(),
        }
    }

    /// Turns the host away, saying that the target is full where the transport can.
    pub fn refuse(self) {
        match self.0 {
            Waiting::Tcp(stream) => drop(stream),
            #[cfg(feature = "rdma")]
            Waiting::Rdma(incoming) => incoming.refuse(),
        }
    }
}

/// Makes one thread's queues, and holds what its RDMA queues share. The thread calls
/// [`poll`](Self::poll) in every turn, and [`tick`](Self::tick) a few times a second.
pub struct Acceptor {
    registry: Registry,
    pool: BufferPool,
    options: TargetOptions,
    #[cfg(feature = "rdma")]
    hub: rdma::Hub,
}

impl Acceptor {
    /// Events with `token` are for [`handle_event`](Self::handle_event).
    #[cfg_attr(not(feature = "rdma"), expect(unused_variables))]
    pub fn new(
        registry: &Registry,
        token: Token,
        pool: BufferPool,
        options: TargetOptions,
    ) -> io::Result<Self> {
        Ok(Self {
            #[cfg(feature = "rdma")]
            hub: rdma::Hub::new(registry.try_clone()?, token, pool.clone(), options),
            registry: registry.try_clone()?,
            pool,
            options,
        })
    }

    /// A queue that is registered under `token`.
    pub fn accept(&mut self, incoming: Incoming, token: Token) -> io::Result<Queue> {
        match incoming.0 {
            Waiting::Tcp(stream) => {
                // Both only shorten the life of a dead connection, so a refusal is no reason to stop.
                let _ = sockopt::set_socket_keepalive(&stream, true);
                let _ = sockopt::set_tcp_keepidle(&stream, TCP_PROBE_AFTER);
                let mut queue = TcpTargetQueue::new(stream, self.pool.clone(), self.options)?;
                self.registry.register(
                    &mut queue,
                    token,
                    Interest::READABLE | Interest::WRITABLE,
                )?;
                Ok(Queue::Tcp(queue))
            }
            #[cfg(feature = "rdma")]
            Waiting::Rdma(incoming) => self.hub.accept(incoming, token).map(Queue::Rdma),
        }
    }

    /// Takes the event that ended a sleep.
    pub fn handle_event(&mut self) {
        #[cfg(feature = "rdma")]
        self.hub.handle_event();
    }

    /// Polls for completions, and names each queue that has had some. It may since have gone.
    #[cfg_attr(not(feature = "rdma"), expect(unused_variables))]
    pub fn poll(&mut self, stirred: impl FnMut(Token)) {
        #[cfg(feature = "rdma")]
        self.hub.poll(stirred);
    }

    /// Asks for an event at the next completion. Returns false if one came first.
    pub fn may_sleep(&mut self) -> bool {
        #[cfg(feature = "rdma")]
        return self.hub.may_sleep();
        #[cfg(not(feature = "rdma"))]
        true
    }

    /// Frees what closed queues have left.
    pub fn tick(&mut self) {
        #[cfg(feature = "rdma")]
        self.hub.tick();
    }
}

/// A [`TargetQueue`] on either transport.
#[allow(clippy::large_enum_variant, reason = "boxing would add a hop to every TCP call")]
pub enum Queue {
    /// On a socket.
    Tcp(TcpTargetQueue),
    /// On a queue pair.
    #[cfg(feature = "rdma")]
    Rdma(rdma::RdmaTargetQueue),
}

impl Queue {
    /// Takes an event with its token. It does no I/O.
    pub fn handle_event(&mut self, event: &mio::event::Event) {
        either!(Self, self, queue => queue.handle_event(event));
    }

    /// For a caller that spins: whether a look past the events found the queue due a turn.
    pub fn peek(&mut self) -> bool {
        match self {
            Self::Tcp(queue) => queue.peek(),
            #[cfg(feature = "rdma")]
            Self::Rdma(_) => false,
        }
    }
}

macro_rules! forward {
    (mut $($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&mut self $(, $argument: $type)*) -> $result {
            either!(Self, self, queue => queue.$name($($argument),*))
        }
    )*};
    ($($name:ident -> $result:ty;)*) => {$(
        fn $name(&self) -> $result {
            either!(Self, self, queue => queue.$name())
        }
    )*};
}

impl TargetQueue for Queue {
    forward! { mut
        poll() -> Option<Event>;
        bind(connect: &Connect) -> ();
        receive(request: RequestId, into: Buffer) -> ();
        send_with_digest(
            request: RequestId, buffer: Buffer, range: Range<usize>, crc32c: Option<u32>, then: Completion
        ) -> ();
        complete(request: RequestId, completion: Completion) -> ();
        flush() -> ();
    }

    forward! {
        descriptor_support -> u32;
        has_work -> bool;
        sending_bytes -> usize;
        waits_for_host -> bool;
        transferred_bytes -> u64;
    }
}
