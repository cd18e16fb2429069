//! Tickets: metadata's signed word that a session may touch some shards for a while.
//!
//! A target checks a ticket with the cluster's key alone, without calling anyone.

use std::ops::Range;
use std::time::Duration;

use ring::hmac;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::id::{FilesystemId, SessionId, StripeId, TokenId};
use crate::shard::ShardId;

/// The version says what kind of holder the body names.
const SESSION_VERSION: u16 = 1;
const TOKEN_VERSION: u16 = 2;
const SIGNATURE_BYTES: usize = 32;

/// The length of a signed ticket.
pub const TICKET_BYTES: usize = size_of::<Body>() + SIGNATURE_BYTES;

/// What a ticket's holder may do. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u16)]
pub enum Rights {
    /// Get any shard of the filesystem.
    Read = 1,
    /// Also put shards of the ticket's stripes.
    Write = 2,
    /// Get, put, delete and list the shards of every filesystem. Only nodes hold these.
    Node = 3,
}

/// A shard command, as far as tickets tell them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Read a range of a shard.
    Get(ShardId),
    /// Store a shard.
    Put(ShardId),
    /// Delete or list shards.
    Manage,
}

/// Whom a ticket was issued to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// A node, or a session of the first token. It works until it expires.
    Session(SessionId),
    /// A session of a stored token. It works only while, and as far as, that token does.
    Token(TokenId),
}

/// The claims of a ticket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// The filesystem that it opens. Ignored for [`Rights::Node`].
    pub filesystem: FilesystemId,
    /// Whom it was issued to.
    pub holder: Holder,
    /// What it allows.
    pub rights: Rights,
    /// The stripes that [`Rights::Write`] may put.
    pub stripes: Range<StripeId>,
    /// When it stops working, in milliseconds since the Unix epoch.
    pub expires_unix_ms: u64,
}

/// A ticket as it travels. It is a secret, so `Debug` shows nothing of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SignedTicket(pub [u8; TICKET_BYTES]);

impl std::fmt::Debug for SignedTicket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SignedTicket(..)")
    }
}

/// The key that nodes share to sign and check tickets.
#[derive(Clone, Debug)]
pub struct TicketKey(hmac::Key);

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Body {
    version: U16,
    rights: U16,
    filesystem: U32,
    holder: U64,
    first_stripe: U64,
    end_stripe: U64,
    expires_unix_ms: U64,
}

impl Ticket {
    /// One that allows everything until `expires`, a time since the Unix epoch.
    pub fn for_a_node(expires: Duration) -> Self {
        Self {
            filesystem: FilesystemId(0),
            holder: Holder::Session(SessionId(0)),
            rights: Rights::Node,
            stripes: StripeId(0)..StripeId(0),
            expires_unix_ms: expires.as_millis().try_into().unwrap_or(u64::MAX),
        }
    }

    /// Whether the ticket allows `action` at `now_unix_ms`.
    pub fn allows(&self, action: Action, now_unix_ms: u64) -> bool {
        now_unix_ms < self.expires_unix_ms
            && match (self.rights, action) {
                (Rights::Node, _) => true,
                (_, Action::Get(shard)) => shard.filesystem == self.filesystem,
                (Rights::Write, Action::Put(shard)) => {
                    shard.filesystem == self.filesystem && self.stripes.contains(&shard.stripe)
                }
                _ => false,
            }
    }

    /// Whether the two differ at most in their expiry, so that the later one replaces the other.
    pub fn same_grant(&self, other: &Self) -> bool {
        *self == Self { expires_unix_ms: self.expires_unix_ms, ..other.clone() }
    }
}

impl SignedTicket {
    /// The claims, unchecked. For a holder that wants to know what its own ticket says.
    pub fn claims(&self) -> Option<Ticket> {
        let (body, _) = Body::ref_from_prefix(&self.0).ok()?;
        let rights = [Rights::Read, Rights::Write, Rights::Node]
            .into_iter()
            .find(|rights| *rights as u16 == body.rights.get())?;
        let holder = match body.version.get() {
            SESSION_VERSION => Holder::Session(SessionId(body.holder.get())),
            TOKEN_VERSION => Holder::Token(TokenId(body.holder.get())),
            _ => return None,
        };
        Some(Ticket {
            filesystem: FilesystemId(body.filesystem.get()),
            holder,
            rights,
            stripes: StripeId(body.first_stripe.get())..StripeId(body.end_stripe.get()),
            expires_unix_ms: body.expires_unix_ms.get(),
        })
    }
}

impl TicketKey {
    /// Derives the key from the cluster's secret.
    pub fn derive(cluster_secret: &[u8]) -> Self {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, cluster_secret);
        Self(hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&secret, b"ticket key").as_ref()))
    }

    /// Signs `ticket`.
    pub fn sign(&self, ticket: &Ticket) -> SignedTicket {
        let (version, holder) = match ticket.holder {
            Holder::Session(SessionId(id)) => (SESSION_VERSION, id),
            Holder::Token(TokenId(id)) => (TOKEN_VERSION, id),
        };
        let body = Body {
            version: version.into(),
            rights: (ticket.rights as u16).into(),
            filesystem: ticket.filesystem.0.into(),
            holder: holder.into(),
            first_stripe: ticket.stripes.start.0.into(),
            end_stripe: ticket.stripes.end.0.into(),
            expires_unix_ms: ticket.expires_unix_ms.into(),
        };
        let mut signed = [0; TICKET_BYTES];
        let (claims, signature) = signed.split_at_mut(size_of::<Body>());
        claims.copy_from_slice(body.as_bytes());
        signature.copy_from_slice(hmac::sign(&self.0, claims).as_ref());
        SignedTicket(signed)
    }

    /// The claims of `signed`, if this key signed them. Expiry is checked at each use.
    pub fn verify(&self, signed: &SignedTicket) -> Option<Ticket> {
        let (claims, signature) = signed.0.split_at(size_of::<Body>());
        hmac::verify(&self.0, claims, signature).ok()?;
        signed.claims()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket(rights: Rights) -> Ticket {
        Ticket {
            filesystem: FilesystemId(1),
            holder: Holder::Token(TokenId(9)),
            rights,
            stripes: StripeId(10)..StripeId(20),
            expires_unix_ms: 1000,
        }
    }

    fn shard(filesystem: u32, stripe: u64) -> ShardId {
        ShardId {
            filesystem: FilesystemId(filesystem),
            stripe: StripeId(stripe),
            chunk: 0,
            slice: 0,
        }
    }

    #[test]
    fn any_changed_byte_or_another_key_voids_a_ticket() {
        let key = TicketKey::derive(b"one");
        let signed = key.sign(&ticket(Rights::Write));
        assert_eq!(key.verify(&signed), Some(ticket(Rights::Write)));
        assert_eq!(TicketKey::derive(b"two").verify(&signed), None);
        for at in 0..TICKET_BYTES {
            let mut changed = signed;
            changed.0[at] ^= 1;
            assert_eq!(key.verify(&changed), None, "byte {at}");
        }
    }

    #[test]
    fn rights_reach_as_far_as_they_say_and_end_at_expiry() {
        let actions = [
            Action::Get(shard(1, 99)),
            Action::Put(shard(1, 10)),
            Action::Put(shard(1, 20)),
            Action::Get(shard(2, 10)),
            Action::Put(shard(2, 10)),
            Action::Manage,
        ];
        let allowed = |rights, now| actions.map(|action| ticket(rights).allows(action, now));
        assert_eq!(allowed(Rights::Read, 999), [true, false, false, false, false, false]);
        assert_eq!(allowed(Rights::Write, 999), [true, true, false, false, false, false]);
        assert_eq!(allowed(Rights::Node, 999), [true; 6]);
        assert_eq!(allowed(Rights::Node, 1000), [false; 6]);
    }
}
