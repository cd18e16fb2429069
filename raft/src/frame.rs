//! The frame around everything this crate stores or sends: a version, a protobuf body, a CRC32C.

use bytes::Bytes;
use prost::Message;
use sluicefs_proto::checksum::{CHECKSUM_BYTES, crc32c};

use crate::{Error, Result};

const VERSION: u8 = 1;

pub(crate) fn seal(body: &impl Message) -> Vec<u8> {
    let mut frame = Vec::with_capacity(1 + body.encoded_len() + CHECKSUM_BYTES);
    frame.push(VERSION);
    body.encode(&mut frame).expect("a Vec grows as needed");
    frame.extend(crc32c(&frame).to_le_bytes());
    frame
}

/// Decodes a frame. `what` names it in errors.
pub(crate) fn unseal<M: Message + Default>(frame: &[u8], what: &str) -> Result<M> {
    let checked = frame
        .split_last_chunk::<CHECKSUM_BYTES>()
        .filter(|(covered, checksum)| crc32c(covered).to_le_bytes() == **checksum)
        .and_then(|(covered, _)| covered.split_first());
    match checked {
        None => Err(Error::Corrupt(format!("{what} fails its checksum"))),
        Some((version, _)) if *version > VERSION => Err(Error::NewerFormat(what.to_owned())),
        Some((_, body)) => M::decode(Bytes::copy_from_slice(body))
            .map_err(|cause| Error::Corrupt(format!("{what} does not decode ({cause})"))),
    }
}
