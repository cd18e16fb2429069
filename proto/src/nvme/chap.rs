//! DH-HMAC-CHAP: its secrets, its messages and the responses that prove a secret is known.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::hmac;
use zerocopy::FromZeros;
use zerocopy::little_endian::{U16, U32};

/// The id of DH-HMAC-CHAP among authentication protocols.
pub const PROTOCOL: u8 = 1;
/// The Diffie-Hellman group that means no exchange.
pub const NULL_GROUP: u8 = 0;

/// A message's type and id.
pub mod message {
    /// Host: the protocols that it knows.
    pub const NEGOTIATE: [u8; 2] = [0, 0x00];
    /// Controller: its choice, and a challenge.
    pub const CHALLENGE: [u8; 2] = [1, 0x01];
    /// Host: its response, and perhaps a challenge.
    pub const REPLY: [u8; 2] = [1, 0x02];
    /// Controller: the host is known. It may carry a response.
    pub const SUCCESS_1: [u8; 2] = [1, 0x03];
    /// Host: the controller is known.
    pub const SUCCESS_2: [u8; 2] = [1, 0x04];
    /// Controller: it has failed.
    pub const FAILURE_1: [u8; 2] = [0, 0xf1];
}

/// Why authentication failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Explanation {
    /// The response was wrong.
    Failed = 1,
    /// No protocol is shared.
    Protocol = 2,
    /// The host wants a secure channel.
    SecureChannel = 3,
    /// No hash is shared.
    Hash = 4,
    /// No Diffie-Hellman group is shared.
    Group = 5,
    /// A message is malformed.
    Payload = 6,
    /// A message came out of turn.
    Message = 7,
}

/// A hash function, by its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Hash {
    Sha256 = 1,
    Sha384 = 2,
    Sha512 = 3,
}

impl Hash {
    /// The hash with this id.
    pub fn from_id(id: u8) -> Option<Self> {
        [Self::Sha256, Self::Sha384, Self::Sha512].into_iter().find(|hash| *hash as u8 == id)
    }

    /// The length of its output, and so of challenges and responses.
    pub fn bytes(self) -> u8 {
        16 + 16 * self as u8
    }

    fn key(self, key: &[u8]) -> hmac::Key {
        let algorithms = [hmac::HMAC_SHA256, hmac::HMAC_SHA384, hmac::HMAC_SHA512];
        hmac::Key::new(algorithms[self as usize - 1], key)
    }
}

wire_struct! {
    /// The start of Negotiate, and the whole of a failure.
    pub struct ShortHead[8] {
        /// One of [`message`].
        0 => pub kind: [u8; 2],
        2 => reserved: [u8; 2],
        /// Ties the messages of one exchange together.
        4 => pub transaction: U16,
        /// Negotiate: the secure channel that is asked for. Failure: always one.
        6 => pub code: u8,
        /// Negotiate: how many [`Offer`]s follow. Failure: an [`Explanation`].
        7 => pub detail: u8,
    }
}

wire_struct! {
    /// One protocol that a host offers.
    pub struct Offer[64] {
        /// [`PROTOCOL`], or another's id.
        0 => pub protocol: u8,
        1 => reserved: u8,
        /// How many of `hashes` count.
        2 => pub hash_count: u8,
        /// How many of `groups` count.
        3 => pub group_count: u8,
        /// Ids of [`Hash`]es.
        4 => pub hashes: [u8; 30],
        /// Ids of Diffie-Hellman groups.
        34 => pub groups: [u8; 30],
    }
}

wire_struct! {
    /// The start of a challenge, a reply or a success. Values of `hash_bytes` each follow it.
    pub struct Head[16] {
        /// One of [`message`].
        0 => pub kind: [u8; 2],
        2 => reserved: [u8; 2],
        /// As in Negotiate.
        4 => pub transaction: U16,
        /// The length of each value.
        6 => pub hash_bytes: u8,
        7 => reserved_7: u8,
        /// Challenge: the [`Hash`]. Reply and success: one if they carry their optional value.
        8 => pub code: u8,
        /// Challenge: the Diffie-Hellman group.
        9 => pub group: u8,
        /// The length of the Diffie-Hellman value, which comes last.
        10 => pub group_bytes: U16,
        /// The number that the challenge's response must cover.
        12 => pub sequence: U32,
    }
}

impl ShortHead {
    /// The controller's last word.
    pub fn failure(transaction: U16, why: Explanation) -> Self {
        Self { kind: message::FAILURE_1, reserved: [0; 2], transaction, code: 1, detail: why as u8 }
    }
}

impl Head {
    /// With no Diffie-Hellman value.
    pub fn new(kind: [u8; 2], transaction: U16, hash: Hash, code: u8, sequence: u32) -> Self {
        let (hash_bytes, sequence) = (hash.bytes(), sequence.into());
        Self { kind, transaction, hash_bytes, code, sequence, ..Self::new_zeroed() }
    }
}

/// A secret, as `nvme gen-dhchap-key` prints it: `DHHC-1:HH:BASE64:`.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret {
    key: Vec<u8>,
    /// With which the key is mixed with its owner's name before use.
    transform: Option<Hash>,
}

/// What one response covers.
pub struct Claim<'a> {
    /// The hash that was agreed.
    pub hash: Hash,
    /// The other side's random bytes.
    pub challenge: &'a [u8],
    /// The number that came with them.
    pub sequence: u32,
    /// The exchange.
    pub transaction: u16,
    /// The host's name.
    pub host_nqn: &'a str,
    /// The subsystem's name.
    pub subsystem_nqn: &'a str,
}

impl Secret {
    /// Whether `response` is the host's for `claim`. It compares in constant time.
    pub fn verifies_host(&self, claim: &Claim, response: &[u8]) -> bool {
        let (key, text) = self.prepare(claim, "HostHost", claim.host_nqn, claim.subsystem_nqn);
        hmac::verify(&key, &text, response).is_ok()
    }

    /// The controller's response for `claim`.
    pub fn controller_response(&self, claim: &Claim) -> Vec<u8> {
        let (key, text) = self.prepare(claim, "Controller", claim.subsystem_nqn, claim.host_nqn);
        hmac::sign(&key, &text).as_ref().to_vec()
    }

    fn prepare(&self, claim: &Claim, role: &str, own: &str, other: &str) -> (hmac::Key, Vec<u8>) {
        let name = [own, "NVMe-over-Fabrics"].concat();
        let mixed = self.transform.map(|hash| hmac::sign(&hash.key(&self.key), name.as_bytes()));
        let key = claim.hash.key(mixed.as_ref().map_or(&self.key, AsRef::as_ref));
        // The first zero stands for no secure channel.
        let names = format!("\0{role}{own}\0{other}");
        let (sequence, transaction) =
            (claim.sequence.to_le_bytes(), claim.transaction.to_le_bytes());
        (key, [claim.challenge, &sequence, &transaction, names.as_bytes()].concat())
    }
}

impl FromStr for Secret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str =
            "the secret is not DHHC-1:HH:BASE64:; make one with `nvme gen-dhchap-key`";
        let ["DHHC-1", hash, encoded, ""] = text.trim().split(':').collect::<Vec<_>>()[..] else {
            return Err(FORM);
        };
        let transform = match hash.parse().map_err(|_| FORM)? {
            0 => None,
            id => Some(Hash::from_id(id).ok_or(FORM)?),
        };
        let bytes = STANDARD.decode(encoded).map_err(|_| FORM)?;
        let (key, crc) = bytes.split_last_chunk().ok_or(FORM)?;
        if ![32, 48, 64].contains(&key.len()) {
            Err(FORM)
        } else if crc_fast::crc32_iso_hdlc(key) != u32::from_le_bytes(*crc) {
            Err("the secret fails its own checksum; copy it again")
        } else {
            Ok(Self { key: key.to_vec(), transform })
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
