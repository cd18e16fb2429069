//! What all the controllers of one host share.

use mio::Registry;
use sluicefs_proto::nvme::{ConnectData, Nqn};
use zerocopy::IntoBytes;

use super::HostOptions;
use crate::{BufferPool, Transfer};

/// The pool serves only admin commands and listings.
const RETAINED_BYTES: usize = 256 << 10;

pub(super) struct Context {
    pub(super) registry: Registry,
    pub(super) options: HostOptions,
    pub(super) pool: BufferPool,
    host_id: [u8; 16],
    host_nqn: Nqn,
}

impl Context {
    pub(super) fn new(registry: Registry, options: HostOptions) -> Self {
        let mut host_id = [0; 16];
        getrandom::fill(&mut host_id).expect("the kernel supplies random bytes");
        // The version and variant of a random UUID.
        host_id[6] = host_id[6] & 0x0f | 0x40;
        host_id[8] = host_id[8] & 0x3f | 0x80;
        let hex = format!("{:032x}", u128::from_be_bytes(host_id));
        let uuid = [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]).join("-");
        let made_up = Nqn::new(&format!("nqn.2014-08.org.nvmexpress:uuid:{uuid}"));
        let host_nqn = options.host_nqn.or(made_up).expect("a UUID's name is short");
        Self { registry, options, pool: BufferPool::new(RETAINED_BYTES), host_id, host_nqn }
    }

    pub(super) fn connect_data(&self, subsystem: Nqn, controller_id: u16) -> Transfer {
        let data = ConnectData::new(self.host_id, controller_id, subsystem, self.host_nqn);
        self.write_of(data.as_bytes())
    }

    pub(super) fn write_of(&self, bytes: &[u8]) -> Transfer {
        let mut buffer = self.pool.take(bytes.len());
        buffer.copy_from_slice(bytes);
        Transfer::Write(buffer.into())
    }
}
