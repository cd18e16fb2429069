//! Requests to a mount, as an ioctl on any of its files or folders. Both ways, the ioctl's bytes are
//! a little-endian length and a message.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use prost::Message;
use sluicefs_proto::message::host_request::Kind;
use sluicefs_proto::message::{GetLoads, HostRequest, HostResponse, NodeStatus};

use crate::error::{Error, Result};

/// About the most that an ioctl's number can say.
const BYTES: usize = 16_376;
/// The ioctl.
pub const IOCTL: u32 = rustix::ioctl::opcode::read_write::<[u8; BYTES]>(0xf5, 0x54);

fn frame(message: &impl Message) -> Option<Vec<u8>> {
    let length =
        u16::try_from(message.encoded_len()).ok().filter(|&it| usize::from(it) + 2 <= BYTES)?;
    Some([&length.to_le_bytes()[..], &message.encode_to_vec()].concat())
}

fn unframe<M: Message + Default>(bytes: &[u8]) -> Option<M> {
    let (length, rest) = bytes.split_first_chunk()?;
    M::decode(rest.get(..usize::from(u16::from_le_bytes(*length)))?).ok()
}

/// For the mount: the request in an ioctl's bytes.
pub fn decode_request(bytes: &[u8]) -> Option<HostRequest> {
    unframe(bytes)
}

/// For the mount: the bytes of its answer.
pub fn encode_response(result: Result<HostResponse>) -> Vec<u8> {
    let failure = |errno, error: String| {
        let error = error.chars().take(BYTES / 5).collect();
        frame(&HostResponse { errno, error, ..HostResponse::default() }).expect("it is short")
    };
    match result {
        Ok(response) => frame(&response)
            .unwrap_or_else(|| failure(libc::E2BIG, "the answer is too long".into())),
        Err(error) => failure(error.errno(), error.to_string()),
    }
}

/// Asks the mount that `file` is on, which must be [one of ours](crate::MountIdentity::of).
pub fn ask(file: BorrowedFd<'_>, kind: Kind) -> Result<HostResponse> {
    let request = frame(&HostRequest { kind: Some(kind) });
    let mut bytes =
        request.ok_or_else(|| Error::local(libc::ENAMETOOLONG, "a name is too long"))?;
    bytes.resize(BYTES, 0);
    // SAFETY: FUSE reads and writes no more than the size that the number holds.
    if unsafe { libc::ioctl(file.as_raw_fd(), IOCTL.into(), bytes.as_mut_ptr()) } != 0 {
        return Err(Error::of_system("the mount does not answer", &io::Error::last_os_error()));
    }
    match unframe(&bytes)
        .ok_or_else(|| Error::local(libc::EPROTO, "the mount's answer makes no sense"))?
    {
        HostResponse { errno: errno @ 1.., error, .. } => Err(Error::local(errno, error)),
        response => Ok(response),
    }
}

/// What each node has done since it started, from as many answers as it takes.
pub fn loads(file: BorrowedFd<'_>) -> Result<Vec<NodeStatus>> {
    let mut nodes = Vec::<NodeStatus>::new();
    loop {
        let after_node = nodes.last().map_or(0, |last| last.record().id);
        let page = ask(file, Kind::GetLoads(GetLoads { after_node }))?.loads.unwrap_or_default();
        nodes.extend(page.nodes);
        if !page.has_more {
            return Ok(nodes);
        }
    }
}
