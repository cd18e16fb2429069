//! `rdma_cm`, which listens, resolves addresses and connects.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::{io, mem, slice};

use rdma_sys::{
    rdma_cm_event, rdma_cm_event_type as kind, rdma_cm_id, rdma_conn_param, rdma_event_channel,
    rdma_port_space,
};
use socket2::SockAddr;

use super::device::no_device;
use super::library::{load, loaded};
use super::{Device, done, failure, never_block};

/// The caller has its own, shorter deadline.
const RESOLVE_TIMEOUT_MS: i32 = 30_000;
const BACKLOG: i32 = 1024;
/// The most retries of a lost packet. For a peer with no receive posted, it means for ever.
const RETRIES: u8 = 7;
const OPTION_LEVEL_ID: i32 = 0;
const OPTION_TRAFFIC_CLASS: i32 = 0;

/// What a socket is to TCP. Each has its own descriptor for events.
pub(in crate::rdma) struct Endpoint {
    pub(super) id: NonNull<rdma_cm_id>,
    channel: Channel,
}

struct Channel(NonNull<rdma_event_channel>);

// SAFETY: librdmacm's objects are tied to no thread.
unsafe impl Send for Endpoint {}

pub(in crate::rdma) enum News {
    AddressResolved,
    RouteResolved,
    /// A peer asks a listener for a connection, and would serve `reads` RDMA reads at once.
    Request {
        endpoint: Endpoint,
        private_data: Vec<u8>,
        reads: u8,
    },
    Established,
    Rejected {
        private_data: Vec<u8>,
    },
    Disconnected,
    Failed(io::Error),
}

impl Channel {
    fn new() -> io::Result<Self> {
        // SAFETY: it takes no argument.
        let raw = NonNull::new(unsafe { (load()?.rdma_create_event_channel)() });
        let channel = Self(raw.ok_or_else(|| match io::Error::last_os_error() {
            cause if matches!(cause.raw_os_error(), Some(libc::ENODEV | libc::ENOENT)) => {
                no_device()
            }
            cause => failure("open rdma_cm", &cause),
        })?);
        // SAFETY: the channel has just been opened.
        unsafe { never_block(channel.0.as_ref().fd) }?;
        Ok(channel)
    }
}

impl Endpoint {
    pub(in crate::rdma) fn new(traffic_class: Option<u8>) -> io::Result<Self> {
        let (channel, mut id) = (Channel::new()?, ptr::null_mut());
        let space = rdma_port_space::RDMA_PS_TCP;
        // SAFETY: the channel outlives the id.
        let code = unsafe {
            (loaded().rdma_create_id)(channel.0.as_ptr(), &raw mut id, ptr::null_mut(), space)
        };
        done("make an rdma_cm id", code)?;
        let endpoint = Self { id: NonNull::new(id).expect("it succeeded"), channel };
        if let Some(class) = traffic_class {
            let value = (&raw const class).cast();
            // SAFETY: the id is ours, and this option is one byte.
            let code = unsafe {
                (loaded().rdma_set_option)(id, OPTION_LEVEL_ID, OPTION_TRAFFIC_CLASS, value, 1)
            };
            done("set the traffic class", code)?;
        }
        Ok(endpoint)
    }

    /// Becomes readable when there is news.
    pub(in crate::rdma) fn fd(&self) -> RawFd {
        // SAFETY: the channel is ours.
        unsafe { self.channel.0.as_ref().fd }
    }

    /// The device that its address is on, once that is known.
    pub(in crate::rdma) fn device(&self) -> io::Result<&'static Device> {
        // SAFETY: the id is ours, and its context is librdmacm's.
        unsafe { Device::of(NonNull::new(self.id.as_ref().verbs).ok_or_else(not_rdma)?) }
    }

    /// The address that the other end has given for itself.
    pub(in crate::rdma) fn peer(&self) -> Option<IpAddr> {
        // SAFETY: the id is ours, and its addresses are socket addresses of the family that they name.
        unsafe {
            let address = &self.id.as_ref().route.addr.dst_addr_union;
            match i32::from(address.dst_addr.sa_family) {
                libc::AF_INET => Some(address.dst_sin.sin_addr.s_addr.to_ne_bytes().into()),
                libc::AF_INET6 => Some(address.dst_sin6.sin6_addr.s6_addr.into()),
                _ => None,
            }
        }
    }

    /// Returns the port.
    pub(in crate::rdma) fn listen(&self, address: SocketAddr) -> io::Result<u16> {
        let (id, raw) = (self.id.as_ptr(), SockAddr::from(address));
        // SAFETY: the id is ours, and the address is copied.
        if unsafe { (loaded().rdma_bind_addr)(id, raw.as_ptr().cast()) } != 0 {
            let cause = io::Error::last_os_error();
            return Err(if cause.raw_os_error() == Some(libc::ENODEV) {
                not_rdma()
            } else {
                cause
            });
        }
        // Binding to loopback succeeds, though nobody could connect.
        if !address.ip().is_unspecified() {
            self.device()?;
        }
        // SAFETY: the id is ours.
        unsafe {
            done("listen", (loaded().rdma_listen)(id, BACKLOG))?;
            Ok(u16::from_be((loaded().rdma_get_src_port)(id)))
        }
    }

    pub(in crate::rdma) fn resolve_address(&self, peer: SocketAddr) -> io::Result<()> {
        let (id, peer) = (self.id.as_ptr(), SockAddr::from(peer));
        // SAFETY: the id is ours, and the address is copied.
        done("find an RDMA device that reaches it", unsafe {
            (loaded().rdma_resolve_addr)(id, ptr::null(), peer.as_ptr().cast(), RESOLVE_TIMEOUT_MS)
        })
    }

    pub(in crate::rdma) fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: the id is ours.
        done("find a route", unsafe {
            (loaded().rdma_resolve_route)(self.id.as_ptr(), RESOLVE_TIMEOUT_MS)
        })
    }

    pub(super) fn connect(&self, private_data: &[u8], reads_served: u8) -> io::Result<()> {
        let mut parameters = parameters(private_data);
        parameters.responder_resources = reads_served;
        // SAFETY: the id is ours, and the parameters are copied.
        done("connect", unsafe { (loaded().rdma_connect)(self.id.as_ptr(), &raw mut parameters) })
    }

    pub(super) fn accept(&self, private_data: &[u8], reads_asked: u8) -> io::Result<()> {
        let mut parameters = parameters(private_data);
        parameters.initiator_depth = reads_asked;
        // SAFETY: the id is ours, and the parameters are copied.
        done("accept", unsafe { (loaded().rdma_accept)(self.id.as_ptr(), &raw mut parameters) })
    }

    /// If this fails, dropping the endpoint rejects the peer all the same.
    pub(in crate::rdma) fn reject(&self, private_data: [u8; 4]) {
        // SAFETY: the id is ours, and the data is copied.
        unsafe { (loaded().rdma_reject)(self.id.as_ptr(), private_data.as_ptr().cast(), 4) };
    }

    pub(in crate::rdma) fn poll(&self) -> io::Result<Option<News>> {
        loop {
            let mut event: *mut rdma_cm_event = ptr::null_mut();
            // SAFETY: the channel is ours.
            if unsafe { (loaded().rdma_get_cm_event)(self.channel.0.as_ptr(), &raw mut event) } != 0
            {
                let cause = io::Error::last_os_error();
                let is_empty = cause.kind() == io::ErrorKind::WouldBlock;
                return if is_empty { Ok(None) } else { Err(failure("read rdma_cm", &cause)) };
            }
            // SAFETY: the event and its data are valid until it is acknowledged. Its parameters are
            // those of a connection, or zeros.
            let (what, status, id, reads, private_data) = unsafe {
                let rdma_cm_event { event: what, status, id, .. } = *event;
                let asked = (*event).param.conn;
                let data = NonNull::new(asked.private_data.cast_mut()).map_or(Vec::new(), |data| {
                    slice::from_raw_parts(data.as_ptr().cast(), asked.private_data_len.into())
                        .to_vec()
                });
                (loaded().rdma_ack_cm_event)(event);
                (what, status, id, asked.initiator_depth, data)
            };
            let failed =
                |what: &str| News::Failed(io::Error::other(format!("{what} (status {status})")));
            return Ok(Some(match what {
                kind::RDMA_CM_EVENT_ADDR_RESOLVED => News::AddressResolved,
                kind::RDMA_CM_EVENT_ROUTE_RESOLVED => News::RouteResolved,
                kind::RDMA_CM_EVENT_CONNECT_REQUEST => {
                    let id = NonNull::new(id).expect("a request has an id");
                    // SAFETY: a request's id is new, and its event has been acknowledged.
                    let Some(endpoint) = (unsafe { Self::adopt(id) }) else { continue };
                    News::Request { endpoint, private_data, reads }
                }
                kind::RDMA_CM_EVENT_ESTABLISHED => News::Established,
                kind::RDMA_CM_EVENT_REJECTED => News::Rejected { private_data },
                kind::RDMA_CM_EVENT_DISCONNECTED => News::Disconnected,
                kind::RDMA_CM_EVENT_TIMEWAIT_EXIT => continue,
                kind::RDMA_CM_EVENT_ADDR_ERROR => failed("no RDMA device reaches that address"),
                kind::RDMA_CM_EVENT_DEVICE_REMOVAL => failed("the RDMA device was removed"),
                kind::RDMA_CM_EVENT_ADDR_CHANGE => failed("the address moved to another device"),
                _ => failed("the peer can't be reached over RDMA"),
            }));
        }
    }

    /// Moves a request off its listener's descriptor, or else rejects it.
    ///
    /// # Safety
    /// Nothing else owns `id`, and it has no unacknowledged event.
    unsafe fn adopt(id: NonNull<rdma_cm_id>) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            match Channel::new() {
                Ok(channel) if (loaded().rdma_migrate_id)(id.as_ptr(), channel.0.as_ptr()) == 0 => {
                    Some(Self { id, channel })
                }
                _ => {
                    (loaded().rdma_destroy_id)(id.as_ptr());
                    None
                }
            }
        }
    }
}

fn not_rdma() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "the address is on no RDMA device; see `rdma link`")
}

fn parameters(private_data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len().try_into().expect("private data is short"),
        flow_control: 1,
        retry_count: RETRIES,
        rnr_retry_count: RETRIES,
        // SAFETY: the rest is plain numbers.
        ..unsafe { mem::zeroed() }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // SAFETY: it is ours, its queue pair has gone, and all its events have been acknowledged.
        unsafe { (loaded().rdma_destroy_id)(self.id.as_ptr()) };
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its id has gone.
        unsafe { (loaded().rdma_destroy_event_channel)(self.0.as_ptr()) };
    }
}
