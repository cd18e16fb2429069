//! The controller's side of DH-HMAC-CHAP, for one queue.
//!
//! ```text
//! Negotiate ─▶ Challenge ─▶ Reply ─▶ Success 1 ─▶ Success 2, if the host challenged too
//! ```
//!
//! It always picks the null Diffie-Hellman group. Secrets are at least 32 random bytes, so an
//! exchange would add no protection against guessing, and no session key is needed.

use std::sync::Arc;

use sluicefs_proto::nvme::chap::{
    Claim, Explanation, Hash, Head, NULL_GROUP, Offer, PROTOCOL, ShortHead, message,
};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, IntoBytes};

use crate::volume::Export;

pub(super) struct Authentication {
    export: Arc<Export>,
    host_nqn: String,
    transaction: U16,
    step: Step,
    /// The message for the host's next Authentication Receive.
    outgoing: Option<Vec<u8>>,
    is_proven: bool,
}

enum Step {
    Idle,
    Challenged {
        hash: Hash,
        challenge: Vec<u8>,
        sequence: u32,
    },
    /// The host has yet to accept the controller's response.
    Answered,
    Failed,
}

impl Authentication {
    /// `None` if the volume has no secret.
    pub fn new(export: &Arc<Export>, host_nqn: &str) -> Option<Self> {
        export.host_secret.as_ref().map(|_| Self {
            export: Arc::clone(export),
            host_nqn: host_nqn.into(),
            transaction: 0.into(),
            step: Step::Idle,
            outgoing: None,
            is_proven: false,
        })
    }

    /// It stays so while the host authenticates again, unless that fails.
    pub fn is_proven(&self) -> bool {
        self.is_proven
    }

    /// Takes the host's message. A fault shows in the next message to it, and is final.
    pub fn take(&mut self, sent: &[u8]) {
        let kind = sent.first_chunk().copied().unwrap_or([0xff; 2]);
        let outcome = match (std::mem::replace(&mut self.step, Step::Idle), kind) {
            (Step::Failed, _) => Err(Explanation::Failed),
            (_, message::NEGOTIATE) => self.negotiate(sent),
            (Step::Challenged { hash, challenge, sequence }, message::REPLY) => {
                self.verify(sent, hash, &challenge, sequence)
            }
            (Step::Answered, message::SUCCESS_2) => {
                self.is_proven = true;
                Ok(())
            }
            _ => Err(Explanation::Message),
        };
        if let Err(why) = outcome {
            let (host, volume) = (&self.host_nqn, &self.export.namespace.name);
            tracing::debug!("host {host:?} failed to authenticate for volume {volume}: {why:?}");
            self.outgoing = Some(ShortHead::failure(self.transaction, why).as_bytes().to_vec());
            (self.step, self.is_proven) = (Step::Failed, false);
        }
    }

    /// The controller's message.
    pub fn give(&mut self) -> Vec<u8> {
        let unasked =
            || ShortHead::failure(self.transaction, Explanation::Message).as_bytes().to_vec();
        self.outgoing.take().unwrap_or_else(unasked)
    }

    fn negotiate(&mut self, sent: &[u8]) -> Result<(), Explanation> {
        let (head, rest) = ShortHead::ref_from_prefix(sent).map_err(|_| Explanation::Payload)?;
        self.transaction = head.transaction;
        let (offers, _) = <[Offer]>::ref_from_prefix_with_elems(rest, head.detail.into())
            .map_err(|_| Explanation::Payload)?;
        let offer =
            offers.iter().find(|it| it.protocol == PROTOCOL).ok_or(Explanation::Protocol)?;
        let mut hashes = offer.hashes.iter().take(offer.hash_count.into());
        let hash = hashes.find_map(|&id| Hash::from_id(id)).ok_or(Explanation::Hash)?;
        if head.code != 0 {
            return Err(Explanation::SecureChannel);
        } else if !offer.groups.iter().take(offer.group_count.into()).any(|&id| id == NULL_GROUP) {
            return Err(Explanation::Group);
        }
        let mut challenge = vec![0; hash.bytes().into()];
        getrandom::fill(&mut challenge).map_err(|_| Explanation::Failed)?;
        let sequence = getrandom::u32().map_err(|_| Explanation::Failed)?.max(1);
        let head = Head::new(message::CHALLENGE, self.transaction, hash, hash as u8, sequence);
        self.outgoing = Some([head.as_bytes(), &challenge].concat());
        self.step = Step::Challenged { hash, challenge, sequence };
        Ok(())
    }

    fn verify(
        &mut self,
        sent: &[u8],
        hash: Hash,
        challenge: &[u8],
        sequence: u32,
    ) -> Result<(), Explanation> {
        let (head, values) = Head::ref_from_prefix(sent).map_err(|_| Explanation::Payload)?;
        let is_sound = (head.transaction, head.hash_bytes, head.group_bytes.get())
            == (self.transaction, hash.bytes(), 0);
        let values = values.get(..2 * challenge.len()).filter(|_| is_sound);
        let (response, counter) = values.ok_or(Explanation::Payload)?.split_at(challenge.len());
        let claim = Claim {
            hash,
            challenge,
            sequence,
            transaction: self.transaction.get(),
            host_nqn: &self.host_nqn,
            subsystem_nqn: &self.export.namespace.nqn,
        };
        let Export { host_secret, controller_secret, .. } = &*self.export;
        if !host_secret.as_ref().is_some_and(|secret| secret.verifies_host(&claim, response)) {
            return Err(Explanation::Failed);
        }

        let is_challenged = head.code & 1 == 1 && head.sequence.get() != 0;
        let answer = match controller_secret {
            _ if !is_challenged => vec![0; challenge.len()],
            // A host that echoes our own challenge could be fishing for its response.
            Some(secret) if counter != challenge => {
                let sequence = head.sequence.get();
                secret.controller_response(&Claim { challenge: counter, sequence, ..claim })
            }
            _ => return Err(Explanation::Failed),
        };
        let head = Head::new(message::SUCCESS_1, self.transaction, hash, is_challenged.into(), 0);
        self.outgoing = Some([head.as_bytes(), &answer].concat());
        if is_challenged {
            self.step = Step::Answered;
        } else {
            self.is_proven = true;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ring::hmac;
    use sluicefs_proto::message::{Access, Backing, Volume};

    use super::*;
    use crate::volume::Namespace;

    const HOST: &str = "nqn.2026-01.org.example:host";
    /// Thirty-two zeros, used as they are.
    const SECRET: &str = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:";

    fn fresh() -> Authentication {
        let volume = Volume { backing: Backing::Nothing.into(), ..Volume::default() };
        let access = Access { host_secret: Some(SECRET.into()), ..Access::default() };
        let export = Export::new(Namespace::new(&volume, 0, []).unwrap().into(), access);
        Authentication::new(&export.unwrap().into(), HOST).unwrap()
    }

    /// Transaction 7 offers SHA-256 and the null group.
    fn negotiation() -> Vec<u8> {
        [&[0, 0, 0, 0, 7, 0, 0, 1, PROTOCOL, 0, 1, 1, 1][..], &[0; 59]].concat()
    }

    /// Negotiates, and returns the right reply to the challenge.
    fn right_reply(queue: &mut Authentication) -> Vec<u8> {
        queue.take(&negotiation());
        let challenge = queue.give();
        let names = format!("\x07\0\0HostHost{HOST}\0{}", queue.export.namespace.nqn);
        let text = [&challenge[16..], &challenge[12..16], names.as_bytes()].concat();
        let response = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &[0; 32]), &text);
        [&[1, 2, 0, 0, 7, 0, 32][..], &[0; 9], response.as_ref(), &[0; 32]].concat()
    }

    fn explanation(queue: &mut Authentication, sent: &[u8]) -> u8 {
        queue.take(sent);
        let answer = queue.give();
        assert!(answer.starts_with(&message::FAILURE_1) && !queue.is_proven());
        answer[7]
    }

    #[test]
    fn a_reply_proves_the_host_on_its_own_queue_and_no_other_and_a_failure_is_final() {
        let (mut queue, mut other) = (fresh(), fresh());
        let (reply, others) = (right_reply(&mut queue), right_reply(&mut other));
        queue.take(&reply);
        assert!(queue.is_proven() && queue.give().starts_with(&message::SUCCESS_1));
        assert_eq!(explanation(&mut other, &reply), Explanation::Failed as u8);
        for sent in [others, negotiation()] {
            assert_eq!(explanation(&mut other, &sent), Explanation::Failed as u8);
        }
    }

    #[test]
    fn each_fault_of_a_message_is_named() {
        use Explanation::{Group, Hash, Message, Payload, Protocol, SecureChannel};
        for (at, byte, why) in [
            (6, 1, SecureChannel),
            (7, 2, Payload),
            (8, 9, Protocol),
            (12, 9, Hash),
            (42, 1, Group),
        ] {
            let mut sent = negotiation();
            sent[at] = byte;
            assert_eq!(explanation(&mut fresh(), &sent), why as u8, "{why:?}");
        }
        assert_eq!(explanation(&mut fresh(), &message::SUCCESS_2), Message as u8);
        for length in 0..80 {
            let mut queue = fresh();
            let reply = right_reply(&mut queue);
            explanation(&mut queue, &reply[..length]);
        }
    }
}
