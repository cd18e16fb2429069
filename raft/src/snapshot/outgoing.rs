//! The leader's end of one transfer.

use std::ops::ControlFlow;

use bytes::Bytes;

use crate::state::table::{Header, digest_part};
use crate::state::{State, View};
use crate::wire::{Piece, Row};
use crate::{Error, Result};

/// More than a row's tags and lengths take in a piece.
const ROW_OVERHEAD_BYTES: usize = 16;

pub(crate) struct Outgoing {
    /// The rows as they were when the transfer began.
    view: View,
    piece_bytes: usize,
    /// The piece in flight.
    piece: Piece,
    /// Of the rows read so far.
    digest: u64,
}

impl Outgoing {
    pub fn begin(transfer: u64, state: &State, piece_bytes: usize) -> Result<Self> {
        let header = Header { logged_index: 0, ..state.header().clone() };
        let piece = Piece { transfer, sequence: 0, header, rows: Vec::new(), is_last: false };
        let mut outgoing = Self { view: state.view().clone(), piece_bytes, piece, digest: 0 };
        outgoing.read_rows(&[])?;
        Ok(outgoing)
    }

    pub fn piece(&self) -> &Piece {
        &self.piece
    }

    /// Moves on from a piece that is not the last.
    pub fn advance(&mut self) -> Result<()> {
        let last = self.piece.rows.last().expect("only the last piece can be empty");
        let next_key = [&last.key[..], &[0]].concat();
        self.piece.sequence += 1;
        self.read_rows(&next_key)
    }

    fn read_rows(&mut self, from: &[u8]) -> Result<()> {
        let mut bytes = 0;
        self.piece.rows.clear();
        self.view.visit(from, None, |key, value, checksum| {
            bytes += ROW_OVERHEAD_BYTES + key.len() + value.len();
            self.digest = self.digest.wrapping_add(digest_part(checksum));
            let (key, value) = (Bytes::copy_from_slice(key), Bytes::copy_from_slice(value));
            self.piece.rows.push(Row { key, value });
            if bytes < self.piece_bytes {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        self.piece.is_last = bytes < self.piece_bytes;
        if self.piece.is_last && self.digest != self.piece.header.digest {
            let group = self.piece.header.group;
            return Err(Error::Corrupt(format!("the rows of group {group} fail their digest")));
        }
        Ok(())
    }
}
