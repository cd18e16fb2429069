//! The receiving half of a connection: heads through a staging buffer, data past it.

use std::ops::Range;

use sluicefs_proto::checksum::Crc32c;
use sluicefs_proto::nvme::tcp::{
    DIGEST_BYTES, Framing, Head, MAX_HEAD_BYTES, MAX_TERMINATION_DATA_BYTES, Sender,
};

use super::TURN_BYTES;
use super::socket::Socket;
use crate::CloseReason;

const STAGING_BYTES: usize = 64 << 10;
/// Data this long is taken as a sign of more like it, which should not be staged and copied.
const BULK_BYTES: usize = 32 << 10;
/// Enough for a digest and the next few heads.
const MIN_READ_AHEAD_BYTES: usize = 512;
/// The most data in one read, so that it is still in the core's cache for its checksum.
const PIECE_BYTES: usize = 256 << 10;
/// What a PDU counts for against the turn's share, besides its data.
const PDU_COST_BYTES: usize = 4096;

pub(super) struct Inbox {
    staging: Box<[u8]>,
    staged: Range<usize>,
    /// How much the next read may stage. Bulk data resets it, and runs of small PDUs grow it.
    read_ahead_bytes: usize,
    share_left_bytes: usize,
    /// Whole PDUs may be staged, for which no event will come: the last turn ended on its share, or
    /// a peek has read since.
    is_owed_turn: bool,
    /// The latest header, for a termination request to quote.
    header: Vec<u8>,
    /// How much of the current PDU's data has come.
    filled_bytes: usize,
    has_digest: bool,
    crc: Crc32c,
}

/// What a PDU's data digest said.
#[derive(Clone, Copy)]
pub(super) enum Verdict {
    Unchecked,
    Intact(u32),
    Damaged,
}

impl Inbox {
    pub(super) fn new() -> Self {
        Self {
            staging: vec![0; STAGING_BYTES].into(),
            staged: 0..0,
            read_ahead_bytes: MIN_READ_AHEAD_BYTES,
            share_left_bytes: TURN_BYTES,
            is_owed_turn: false,
            header: Vec::with_capacity(MAX_TERMINATION_DATA_BYTES),
            filled_bytes: 0,
            has_digest: false,
            crc: Crc32c::default(),
        }
    }

    /// The next head. If it has data, [`Self::read_data`] must take that before the next call.
    pub(super) fn read_head(
        &mut self,
        socket: &mut Socket,
        framing: Framing,
        sender: Sender,
    ) -> Result<Option<Head>, CloseReason> {
        while self.share_left_bytes > 0 {
            let staged = &self.staging[self.staged.clone()];
            let Some(parsed) = framing.parse(staged, sender).transpose() else {
                if self.stage(socket)? {
                    continue;
                }
                break;
            };
            let header_bytes = usize::from(staged[2]).clamp(8, MAX_TERMINATION_DATA_BYTES);
            self.header.clear();
            self.header.extend_from_slice(&staged[..header_bytes.min(staged.len())]);
            let head = parsed?;
            self.staged.start += head.head_bytes;
            self.share_left_bytes = self.share_left_bytes.saturating_sub(PDU_COST_BYTES);
            (self.filled_bytes, self.has_digest) = (0, head.data_digest);
            if head.data_digest {
                self.crc = Crc32c::default();
            }
            if head.data_bytes >= BULK_BYTES {
                self.read_ahead_bytes = MIN_READ_AHEAD_BYTES;
            }
            return Ok(Some(head));
        }
        Ok(None)
    }

    /// Goes on filling `data`, which on every call is the whole place of the current PDU's data.
    pub(super) fn read_data(
        &mut self,
        socket: &mut Socket,
        data: &mut [u8],
    ) -> Result<Option<Verdict>, CloseReason> {
        while self.filled_bytes < data.len() {
            let rest = &mut data[self.filled_bytes..];
            let bytes = self.read_piece(socket, rest)?;
            if bytes == 0 {
                return Ok(None);
            }
            if self.has_digest {
                self.crc.update(&rest[..bytes]);
            }
            self.filled_bytes += bytes;
            self.share_left_bytes = self.share_left_bytes.saturating_sub(bytes);
        }
        if !self.has_digest {
            return Ok(Some(Verdict::Unchecked));
        }
        loop {
            if let Some(&digest) = self.staging[self.staged.clone()].first_chunk::<DIGEST_BYTES>() {
                self.staged.start += DIGEST_BYTES;
                let crc = self.crc.value();
                let intact = crc == u32::from_le_bytes(digest);
                return Ok(Some(if intact { Verdict::Intact(crc) } else { Verdict::Damaged }));
            }
            if !self.stage(socket)? {
                return Ok(None);
            }
        }
    }

    fn read_piece(&mut self, socket: &mut Socket, rest: &mut [u8]) -> Result<usize, CloseReason> {
        if !self.staged.is_empty() {
            let bytes = rest.len().min(self.staged.len());
            rest[..bytes].copy_from_slice(&self.staging[self.staged.start..][..bytes]);
            self.staged.start += bytes;
            Ok(bytes)
        } else if self.share_left_bytes == 0 {
            Ok(0)
        } else if rest.len() > PIECE_BYTES {
            socket.read(&mut rest[..PIECE_BYTES], &mut [])
        } else {
            let bytes = socket.read(rest, &mut self.staging[..self.read_ahead_bytes])?;
            self.staged = 0..0;
            self.note_staged(bytes.saturating_sub(rest.len()));
            Ok(bytes.min(rest.len()))
        }
    }

    /// Reads more behind the staged part of a head or digest. Returns whether any came.
    fn stage(&mut self, socket: &mut Socket) -> Result<bool, CloseReason> {
        assert!(self.staged.len() < MAX_HEAD_BYTES);
        self.staging.copy_within(self.staged.clone(), 0);
        self.staged = 0..self.staged.len();
        let room = &mut self.staging[self.staged.end..][..self.read_ahead_bytes];
        let bytes = socket.read(room, &mut [])?;
        self.note_staged(bytes);
        Ok(bytes > 0)
    }

    fn note_staged(&mut self, bytes: usize) {
        self.staged.end += bytes;
        if bytes == self.read_ahead_bytes {
            self.read_ahead_bytes = (4 * bytes).min(STAGING_BYTES - MAX_HEAD_BYTES);
        }
    }

    /// Tries the socket whatever events have said. Returns whether the next turn has news.
    pub(super) fn peek(&mut self, socket: &mut Socket) -> bool {
        if !self.staged.is_empty() {
            return false;
        }
        socket.readable = true;
        // A socket that has failed stays readable, and fails the turn's read too.
        let has_news = self.stage(socket).unwrap_or(true);
        self.is_owed_turn |= has_news;
        has_news
    }

    pub(super) fn end_turn(&mut self) {
        self.is_owed_turn = self.share_left_bytes == 0;
        self.share_left_bytes = TURN_BYTES;
    }

    /// Whether a turn is unfinished or owed, so that staged PDUs may be waiting.
    pub(super) fn has_work(&self) -> bool {
        self.is_owed_turn || self.share_left_bytes < TURN_BYTES
    }

    pub(super) fn is_empty(&self) -> bool {
        self.staged.is_empty()
    }

    pub(super) fn latest_header(&self) -> &[u8] {
        &self.header
    }
}
