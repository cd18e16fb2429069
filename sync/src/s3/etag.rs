//! ETags as checksums. That of an object which was put whole is its MD5 digest. That of one which came
//! in parts is the digest of their digests, a dash and their number.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use md5::Digest;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Md5([u8; 16]);

impl Md5 {
    pub fn of(bytes: &[u8]) -> Self {
        Self(md5::Md5::digest(bytes).into())
    }

    pub fn header(self) -> String {
        STANDARD.encode(self.0)
    }
}

/// The digest in an ETag, and the number of parts if there were any. `None` if it has another form.
pub fn parse(etag: &str) -> Option<(Md5, Option<u64>)> {
    let etag = etag.trim_matches('"');
    let (hex, parts) = etag.split_once('-').map_or((etag, None), |(hex, parts)| (hex, Some(parts)));
    let digest = u128::from_str_radix(hex, 16).ok().filter(|_| hex.len() == 32)?;
    Some((Md5(digest.to_be_bytes()), parts.map(str::parse).transpose().ok()?))
}

/// Works an ETag out from an object's bytes, in order.
pub struct Hasher {
    /// `None` for an object that was put whole.
    part_bytes: Option<u64>,
    parts: md5::Md5,
    current: md5::Md5,
    filled_bytes: u64,
}

impl Hasher {
    pub fn new(part_bytes: Option<u64>) -> Self {
        Self { part_bytes, parts: md5::Md5::new(), current: md5::Md5::new(), filled_bytes: 0 }
    }

    pub fn add(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let room = self.part_bytes.unwrap_or(u64::MAX) - self.filled_bytes;
            let (now, rest) =
                bytes.split_at(bytes.len().min(room.try_into().unwrap_or(usize::MAX)));
            self.current.update(now);
            (bytes, self.filled_bytes) = (rest, self.filled_bytes + now.len() as u64);
            if Some(self.filled_bytes) == self.part_bytes {
                self.end_part();
            }
        }
    }

    /// In place of a whole part's bytes.
    pub fn add_part(&mut self, digest: Md5) {
        self.parts.update(digest.0);
    }

    fn end_part(&mut self) {
        self.parts.update(self.current.finalize_reset());
        self.filled_bytes = 0;
    }

    pub fn finish(mut self) -> Md5 {
        if self.part_bytes.is_none() {
            return Md5(self.current.finalize().into());
        }
        if self.filled_bytes > 0 {
            self.end_part();
        }
        Md5(self.parts.finalize().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_in_any_pieces_give_the_etags_that_md5sum_does() {
        let finished = |part_bytes, pieces: &[&[u8]]| {
            let mut hasher = Hasher::new(part_bytes);
            pieces.iter().for_each(|piece| hasher.add(piece));
            hasher.finish()
        };
        assert_eq!(
            parse("\"900150983cd24fb0d6963f7d28e17f72\""),
            Some((finished(None, &[b"a", b"bc"]), None))
        );
        assert_eq!(
            parse("b5d55eef9b6106b14530433c1a359920-3"),
            Some((finished(Some(2), &[b"a", b"bcd", b"e"]), Some(3)))
        );
        assert_eq!(["", "abc", "900150983cd24fb0d6963f7d28e17f72-x"].map(parse), [None; 3]);
    }
}
