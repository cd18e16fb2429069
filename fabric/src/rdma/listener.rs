//! A target's RDMA port.

use std::io;
use std::net::{IpAddr, SocketAddr};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use sluicefs_proto::nvme::rdma::{Refusal, Request};

use super::verbs::{Endpoint, News};

pub(crate) struct Listener {
    /// `None` while its device is away.
    endpoint: Option<Endpoint>,
    pub(crate) address: SocketAddr,
    traffic_class: Option<u8>,
    registered: Option<(Registry, Token)>,
}

/// A host's valid request, which waits to be accepted. Dropping it rejects it.
pub(crate) struct Incoming {
    pub(super) endpoint: Endpoint,
    pub(super) request: Request,
    pub(super) reads: u8,
}

impl Incoming {
    pub(crate) fn peer(&self) -> Option<IpAddr> {
        self.endpoint.peer()
    }

    pub(crate) fn refuse(self) {
        self.endpoint.reject(Refusal::NO_RESOURCES.encode());
    }
}

impl Listener {
    pub(crate) fn bind(mut address: SocketAddr, traffic_class: Option<u8>) -> io::Result<Self> {
        let endpoint = Endpoint::new(traffic_class)?;
        address.set_port(endpoint.listen(address)?);
        Ok(Self { endpoint: Some(endpoint), address, traffic_class, registered: None })
    }

    pub(crate) fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        if let Some(endpoint) = &self.endpoint {
            registry.register(&mut SourceFd(&endpoint.fd()), token, Interest::READABLE)?;
        }
        self.registered = Some((registry.try_clone()?, token));
        Ok(())
    }

    /// Fails with `WouldBlock` if nobody is waiting, and `ConnectionAborted` for a bad request.
    pub(crate) fn accept(&mut self, io_entries: u16) -> io::Result<Incoming> {
        let Some(endpoint) = &self.endpoint else {
            self.listen_again();
            return Err(io::ErrorKind::WouldBlock.into());
        };
        match endpoint.poll()?.ok_or(io::ErrorKind::WouldBlock)? {
            News::Request { endpoint, private_data, reads } => {
                match Request::check(&private_data, io_entries) {
                    Ok(request) if reads > 0 => return Ok(Incoming { endpoint, request, reads }),
                    checked => {
                        endpoint.reject(checked.err().unwrap_or(Refusal::READ_DEPTH).encode())
                    }
                }
            }
            News::Failed(error) => {
                tracing::warn!(
                    "NVMe/RDMA on {} has stopped until it is back: {error}",
                    self.address
                );
                self.endpoint = None;
            }
            _ => {}
        }
        Err(io::ErrorKind::ConnectionAborted.into())
    }

    fn listen_again(&mut self) {
        if let Some((registry, token)) = &self.registered
            && let Ok(mut fresh) = Self::bind(self.address, self.traffic_class)
            && fresh.register(registry, *token).is_ok()
        {
            tracing::info!("NVMe/RDMA on {} is back", self.address);
            *self = fresh;
        }
    }
}
