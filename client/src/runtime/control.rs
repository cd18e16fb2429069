//! The client's end of the control connections: one to each node that it has called.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Write};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use prost::Message;
use rustls::{ClientConfig, ClientConnection};
use sluicefs_proto::id::GroupId;
use sluicefs_proto::limits::{MAX_FRAME_BYTES, MAX_REQUEST_BYTES, PROTOCOL_VERSION};
use sluicefs_proto::message::call::Kind;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Call, Code, Failure, Hello, Request, Response};
use sluicefs_proto::tls::{self, TlsError};

use crate::environment::LinkError;
use crate::options::{Access, Credential};

/// A connection with calls outstanding is replaced after this long without a byte from the node.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const LENGTH_BYTES: usize = size_of::<u32>();

pub type Reply = oneshot::Sender<Result<Answer, LinkError>>;

#[derive(Clone)]
pub struct Dialer {
    tls: Arc<ClientConfig>,
    hello: Hello,
}

pub struct Control {
    registry: Registry,
    dialer: Dialer,
    links: BTreeMap<SocketAddr, Link>,
    next_token: usize,
}

struct Link {
    token: Token,
    socket: TcpStream,
    tls: ClientConnection,
    received: Vec<u8>,
    waiting: BTreeMap<u64, Reply>,
    last_id: u64,
    heard: Instant,
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

/// This process's name, and for our own program its command. Other arguments could hold a secret.
fn program() -> String {
    let mut words = std::env::args_os();
    let path = PathBuf::from(words.next().unwrap_or_default());
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let command = words.next().and_then(|word| word.into_string().ok());
    match command.filter(|it| name == "sluicefs" && it.len() < 16 && !it.starts_with('-')) {
        Some(command) => format!("{name} {command}"),
        None => name.into_owned(),
    }
}

impl Dialer {
    pub fn new(access: &Access) -> Result<Self, TlsError> {
        let (identity, token) = match &access.credential {
            Credential::Token(token) => (None, token.clone()),
            Credential::Node(identity) => (Some(identity), String::new()),
        };
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let hello = Hello {
            protocol_version: PROTOCOL_VERSION,
            token,
            host,
            program: program(),
            ..Hello::default()
        };
        Ok(Self { tls: tls::client_config(&access.ca, identity)?, hello })
    }
}

impl Control {
    pub fn new(registry: Registry, dialer: Dialer) -> Self {
        Self { registry, dialer, links: BTreeMap::new(), next_token: 0 }
    }

    pub fn call(&mut self, now: Instant, node: SocketAddr, group: GroupId, ask: Ask, reply: Reply) {
        if ask.encoded_len() > MAX_REQUEST_BYTES - 64 {
            let failure = Failure::new(Code::Invalid, "the request is too large to send");
            return drop(reply.send(Ok(Answer::Failure(failure))));
        }
        if !self.links.contains_key(&node) {
            match self.connect(now, node) {
                Ok(link) => drop(self.links.insert(node, link)),
                Err(error) => return drop(reply.send(Err(error.into()))),
            }
        }
        let link = self.links.get_mut(&node).expect("it was just found or made");
        if link.waiting.is_empty() {
            link.heard = now;
        }
        link.last_id += 1;
        link.waiting.insert(link.last_id, reply);
        link.queue(Kind::Request(Request { id: link.last_id, group: group.0, ask: Some(ask) }));
    }

    fn connect(&mut self, now: Instant, node: SocketAddr) -> io::Result<Link> {
        let mut socket = TcpStream::connect(node)?;
        sluicefs_fabric::tcp::tune(&socket)?;
        let token = Token(self.next_token);
        self.next_token += 1;
        self.registry.register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
        let config = Arc::clone(&self.dialer.tls);
        let mut tls = ClientConnection::new(config, tls::node_name()).map_err(io::Error::other)?;
        // What is queued is bounded by the callers, and by the stall timeout.
        tls.set_buffer_limit(None);
        let (received, waiting) = Default::default();
        let mut link = Link { token, socket, tls, received, waiting, last_id: 0, heard: now };
        link.queue(Kind::Hello(self.dialer.hello.clone()));
        Ok(link)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.links.values().map(|link| link.socket.as_raw_fd()).chain([self.registry.as_raw_fd()])
    }

    pub fn handle_event(&mut self, now: Instant, token: Token) {
        self.links.retain(|_, link| link.token != token || link.survives(|link| link.receive(now)));
    }

    /// Sends what is queued. Returns when the next connection would count as stalled.
    pub fn drive(&mut self, now: Instant) -> Option<Instant> {
        self.links.retain(|_, link| {
            link.survives(|link| match link.deadline() {
                Some(deadline) if deadline <= now => {
                    Err(io::Error::from(io::ErrorKind::TimedOut).into())
                }
                _ => Ok(link.send()?),
            })
        });
        self.links.values().filter_map(Link::deadline).min()
    }
}

impl Link {
    /// If `step` fails, so does every call that is waiting.
    fn survives(&mut self, step: impl FnOnce(&mut Self) -> Result<(), LinkError>) -> bool {
        let Err(error) = step(self) else { return true };
        for reply in std::mem::take(&mut self.waiting).into_values() {
            drop(reply.send(Err(error.clone())));
        }
        false
    }

    fn deadline(&self) -> Option<Instant> {
        (!self.waiting.is_empty()).then(|| self.heard + STALL_TIMEOUT)
    }

    fn queue(&mut self, kind: Kind) {
        let call = Call { kind: Some(kind) };
        let length = u32::try_from(call.encoded_len()).expect("requests are limited");
        let mut frame = length.to_be_bytes().to_vec();
        call.encode(&mut frame).expect("a Vec grows as needed");
        self.tls.writer().write_all(&frame).expect("the TLS buffer has no limit");
    }

    fn send(&mut self) -> io::Result<()> {
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut self.socket) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                written => drop(written?),
            }
        }
        Ok(())
    }

    fn receive(&mut self, now: Instant) -> Result<(), LinkError> {
        loop {
            match self.tls.read_tls(&mut self.socket) {
                Ok(0) => return Err(LinkError::Broken("it closed the connection".into())),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                read => drop(read?),
            }
            self.heard = now;
            self.tls.process_new_packets().map_err(|error| {
                LinkError::Broken(format!(
                    "TLS failed, so it may be another cluster's node: {error}"
                ))
            })?;
            let mut plain = self.tls.reader();
            while let Ok(bytes @ [_, ..]) = plain.fill_buf() {
                let count = bytes.len();
                self.received.extend_from_slice(bytes);
                plain.consume(count);
            }
            self.deliver()?;
        }
    }

    fn deliver(&mut self) -> Result<(), LinkError> {
        let garbled = || LinkError::Broken("it sent something that is no response".into());
        let mut rest = self.received.as_slice();
        while let Some((length, body)) = rest.split_first_chunk::<LENGTH_BYTES>() {
            let length = u32::from_be_bytes(*length) as usize;
            if length > MAX_FRAME_BYTES {
                return Err(garbled());
            }
            let Some((frame, after)) = body.split_at_checked(length) else { break };
            match Response::decode(frame).map_err(|_| garbled())? {
                Response { id: 0, answer: Some(Answer::Failure(failure)) } => {
                    return Err(LinkError::Refused(failure));
                }
                Response { id, answer } => {
                    let reply = self.waiting.remove(&id).ok_or_else(garbled)?;
                    drop(reply.send(Ok(answer.unwrap_or_else(|| Code::Unsupported.into()))));
                }
            }
            rest = after;
        }
        self.received.drain(..self.received.len() - rest.len());
        Ok(())
    }
}
