//! How a chunk is spread over its set, and what follows from where its shards are.

use std::fmt;
use std::str::FromStr;

use crate::limits::{MAX_STRIPE_BYTES, MAX_STRIPE_CHUNKS};
use crate::message::{Chunk, Form, Protection, SetState, Stripe, Tally};
use crate::shard::MAX_SHARD_BYTES;

impl Protection {
    /// The most copies that can be asked for.
    pub const MAX_COPIES: u32 = 3;
    /// The most data slices of a code.
    pub const MAX_DATA_SLICES: u32 = 16;
    /// The most parity slices.
    pub const MAX_PARITY_SLICES: u32 = 4;
    /// The code works on runs of this many bytes, each by itself. A slice is whole runs.
    pub const CODE_RUN_BYTES: u32 = 64;

    /// `count` full copies.
    pub const fn copies(count: u32) -> Self {
        Self { data_shards: 1, total_shards: count }
    }

    /// An erasure code.
    pub const fn code(data: u32, parity: u32) -> Self {
        Self { data_shards: data, total_shards: data.saturating_add(parity) }
    }

    /// Whether it is an erasure code.
    pub fn is_code(self) -> bool {
        self.data_shards > 1
    }

    /// How many shards a whole chunk can lose, in any form.
    pub fn spare_shards(self) -> u32 {
        self.total_shards.saturating_sub(self.data_shards)
    }

    /// How many shards a read needs.
    pub fn needed_shards(self, form: Form) -> u32 {
        if form == Form::Coded { self.data_shards } else { 1 }
    }

    /// How many a whole chunk has.
    pub fn wanted_shards(self, form: Form) -> u32 {
        self.needed_shards(form) + self.spare_shards()
    }

    /// The fewest that a write must store: enough to lose one, if there is one to spare.
    pub fn minimum_shards(self, form: Form) -> u32 {
        self.needed_shards(form) + self.spare_shards().min(1)
    }

    /// The length of every slice of a coded chunk. Zeros fill the data slices out.
    pub fn slice_bytes(self, chunk_bytes: u32) -> u32 {
        chunk_bytes.div_ceil(self.data_shards).next_multiple_of(Self::CODE_RUN_BYTES)
    }

    /// Whether this version can store data that way.
    pub fn is_supported(self) -> bool {
        if self.is_code() {
            self.data_shards <= Self::MAX_DATA_SLICES
                && (1..=Self::MAX_PARITY_SLICES).contains(&self.spare_shards())
        } else {
            self.data_shards == 1 && (1..=Self::MAX_COPIES).contains(&self.total_shards)
        }
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.data_shards {
            1 => write!(f, "{}x", self.total_shards),
            data => write!(f, "{data}+{}", self.spare_shards()),
        }
    }
}

impl FromStr for Protection {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |text: &str| text.trim().parse::<u32>().ok();
        let protection = match text.split_once('+') {
            Some((data, parity)) => number(data).zip(number(parity)).map(|(k, m)| Self::code(k, m)),
            None => number(text.trim().trim_end_matches(['x', 'X', '×'])).map(Self::copies),
        };
        protection
            .filter(|protection| protection.is_supported())
            .ok_or("give copies (1x, 2x or 3x), or data and parity slices from 2+1 up to 16+4")
    }
}

impl Chunk {
    /// Whether the device at `place` in its set acknowledged its shard.
    pub fn is_stored_on(&self, place: usize) -> bool {
        place < u32::BITS as usize && self.stored_on >> place & 1 == 1
    }

    /// The places that did, each with its device in the set.
    pub fn holders(self, set: &[u64]) -> impl Iterator<Item = (usize, u64)> {
        set.iter().copied().enumerate().filter(move |(place, _)| self.is_stored_on(*place))
    }

    /// Whether its shards are slices.
    pub fn is_coded(&self) -> bool {
        self.form() == Form::Coded
    }

    /// The `slice` in the id of the shard at `place`.
    pub fn slice_at(&self, place: usize) -> u16 {
        if self.is_coded() { u16::try_from(place + 1).unwrap_or(u16::MAX) } else { 0 }
    }

    /// Whether it has all its shards, in its final form.
    pub fn is_settled(&self, protection: Protection) -> bool {
        self.form() != Form::Stopgap
            && self.stored_on.count_ones() >= protection.wanted_shards(self.form())
    }

    /// Whether a chunk can be stored that way, with enough shards to be read.
    pub fn fits(&self, protection: Protection) -> bool {
        Form::try_from(self.form).is_ok_and(|form| form == Form::Copied || protection.is_code())
            && self.stored_on >> protection.total_shards == 0
            && self.stored_on.count_ones() >= protection.needed_shards(self.form())
    }
}

impl Stripe {
    /// Whether its lengths and chunks agree with each other and the limits.
    pub fn is_sound(&self) -> bool {
        let protection = self.protection.unwrap_or_default();
        protection.is_supported()
            && (1..=MAX_STRIPE_BYTES).contains(&self.length)
            && (1..=MAX_SHARD_BYTES).contains(&(self.chunk_bytes as usize))
            && self.chunks.len() == if self.is_promised() { 0 } else { self.chunk_count() }
            && self.chunk_count() <= MAX_STRIPE_CHUNKS
            && self.chunks.iter().all(|chunk| chunk.fits(protection))
    }

    /// Whether its bytes are only on the local tier of the host that wrote them.
    pub fn is_promised(&self) -> bool {
        self.drainer != 0
    }

    /// How many chunks it has, or will have.
    pub fn chunk_count(&self) -> usize {
        self.length.div_ceil(self.chunk_bytes) as usize
    }

    /// The length of one of its chunks.
    pub fn chunk_length(&self, index: u16) -> u32 {
        self.chunk_bytes.min(self.length - u32::from(index) * self.chunk_bytes)
    }

    /// The length of each of that chunk's shards.
    pub fn shard_length(&self, index: u16) -> u32 {
        let (length, protection) = (self.chunk_length(index), self.protection.unwrap_or_default());
        if self.chunks.get(usize::from(index)).is_some_and(Chunk::is_coded) {
            protection.slice_bytes(length)
        } else {
            length
        }
    }
}

impl SetState {
    /// The set's id.
    pub fn id(&self) -> u32 {
        self.set.as_ref().map_or(0, |set| set.id)
    }

    /// Its devices, in order.
    pub fn devices(&self) -> &[u64] {
        self.set.as_ref().map_or(&[], |set| &set.devices)
    }

    /// Whether new chunks go to it.
    pub fn is_open(&self) -> bool {
        self.successors.is_empty()
    }

    /// How many live chunks it has.
    pub fn chunks(&self) -> u64 {
        self.tallies.iter().map(|tally| tally.chunks).sum()
    }

    /// Each way in which its chunks are stored, and how many are.
    pub fn shapes(&self) -> impl Iterator<Item = (Chunk, u64)> {
        let shape = |&Tally { stored_on, form, chunks }| {
            (Chunk { set: self.id(), stored_on, form }, chunks)
        };
        self.tallies.iter().map(shape)
    }

    /// Whether any of its chunks should move, or is not settled.
    pub fn needs_repair(&self, protection: Protection) -> bool {
        self.shapes().any(|(chunk, _)| !self.is_open() || !chunk.is_settled(protection))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protection_is_read_as_people_write_it() {
        for text in ["3x", "3X", " 3 x ", "3", "3×", "1+2"] {
            assert_eq!(text.parse(), Ok(Protection::copies(3)), "{text}");
        }
        assert_eq!(" 16 + 4".parse::<Protection>().unwrap().to_string(), "16+4");
        for text in
            ["", "x", "0x", "4x", "-1x", "three", "2+0", "0+2", "17+1", "4+5", "2+", "2+1+1"]
        {
            assert!(text.parse::<Protection>().is_err(), "{text}");
        }
        assert!("4294967295+9".parse::<Protection>().is_err());
    }

    #[test]
    fn a_write_can_lose_a_shard_and_copies_of_a_coded_chunk_bear_as_many_losses() {
        assert_eq!(
            [1, 2, 3].map(|n| Protection::copies(n).minimum_shards(Form::Copied)),
            [1, 2, 2]
        );
        let code = Protection::code(8, 3);
        let counts = |form| (code.minimum_shards(form), code.wanted_shards(form));
        assert_eq!(
            [Form::Coded, Form::Copied, Form::Stopgap].map(counts),
            [(9, 11), (2, 4), (2, 4)]
        );
    }
}
