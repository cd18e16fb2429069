//! Tokens: their text, what makes one valid, and whom its holder acts as.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ring::digest::{SHA256, digest};

use crate::id::TokenId;
use crate::message::{Caller, Protection, Token};
use crate::network::Networks;
use crate::volume::check_label;

/// The name of the token that derives from the cluster's secret.
pub const FIRST_TOKEN: &str = "first";
/// The user and the group that a squashed root becomes.
pub const NOBODY: u32 = 65_534;
/// The most groups of a token.
pub const MAX_GROUPS: usize = 64;
/// The lowest bandwidth limit, in bytes a second.
pub const MIN_BYTES_PER_SECOND: u64 = 1 << 20;
/// The longest path of a token's or a quota's directory.
pub const MAX_SHOWN_PATH_BYTES: usize = 1024;
const PREFIX: &str = "sfs_";

/// What its holder shows: `sfs_ID_SECRET`.
pub fn text(id: TokenId, secret: &str) -> String {
    format!("{PREFIX}{id}_{secret}")
}

/// The reverse.
pub fn parse(text: &str) -> Option<(TokenId, &str)> {
    let (id, secret) = text.trim().strip_prefix(PREFIX)?.split_once('_')?;
    Some((TokenId(id.parse().ok()?), secret))
}

/// A new secret. That of a token for a directory names it, so that a config alone says where its paths start.
pub fn secret(directory: u64, random: [u8; 32]) -> String {
    let digits: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
    if directory == 0 { digits } else { format!("{directory}_{digits}") }
}

/// The directory that a token's text names, if any.
pub fn directory_of(text: &str) -> Option<u64> {
    parse(text)?.1.split_once('_')?.0.parse().ok()
}

/// What is stored of a secret. It has 256 random bits, so a slow hash would add nothing.
pub fn hash(secret: &str) -> Vec<u8> {
    digest(&SHA256, secret.as_bytes()).as_ref().to_vec()
}

impl Token {
    /// The administrator's token that is stored nowhere.
    pub fn first() -> Self {
        Self { name: FIRST_TOKEN.into(), ..Self::default() }
    }

    /// Whether it is for the cluster, and not for one filesystem.
    pub fn is_administrators(&self) -> bool {
        self.filesystem == 0
    }

    /// Whether it keeps its holder to a directory, or from being root.
    pub fn is_confined(&self) -> bool {
        self.directory != 0 || self.changes_callers()
    }

    fn changes_callers(&self) -> bool {
        self.uid.is_some() || !self.groups.is_empty() || self.root_squash
    }

    /// Whom a call is made as, that the token's holder makes in this name.
    pub fn acting<'a>(&self, caller: &'a Caller) -> Cow<'a, Caller> {
        if !self.changes_callers() {
            return Cow::Borrowed(caller);
        }
        // Root would have every group.
        let squashed = |id| if id == 0 { NOBODY } else { id };
        let uid = self.uid.unwrap_or(squashed(caller.uid));
        let (gid, groups) = match self.groups[..] {
            [] if self.uid.is_some() => (uid, Vec::new()),
            [] => (squashed(caller.gid), caller.groups.iter().copied().map(squashed).collect()),
            _ if self.groups.contains(&caller.gid) => (caller.gid, self.groups.clone()),
            [first, ..] => (first, self.groups.clone()),
        };
        Cow::Owned(Caller { uid, gid, groups, request: caller.request })
    }

    /// Says what is wrong with it, if anything is.
    pub fn check(&self) -> Result<(), String> {
        check_label("token", &self.name)?;
        Networks::parse(&self.networks)?;
        let fault = if self.name == FIRST_TOKEN {
            format!("{FIRST_TOKEN} names the cluster's own token; choose another name")
        } else if self.is_administrators() && (self.is_confined() || self.bytes_per_second > 0) {
            "only a filesystem's token can have a user, groups, a folder or a bandwidth limit"
                .into()
        } else if self.uid == Some(0) && self.root_squash {
            "a token can't both be root's and squash root; leave one out".into()
        } else if self.groups.len() > MAX_GROUPS {
            format!("that is too many groups; give up to {MAX_GROUPS}")
        } else if self.path.len() > MAX_SHOWN_PATH_BYTES {
            format!("the folder's path is too long; the limit is {MAX_SHOWN_PATH_BYTES} bytes")
        } else if (1..MIN_BYTES_PER_SECOND).contains(&self.bytes_per_second) {
            "the bandwidth limit is too low; give at least 1MiB".into()
        } else {
            return Ok(());
        };
        Err(fault)
    }
}

/// A cluster's stored tokens, as one node knows them.
#[derive(Debug, Default)]
pub struct Roster {
    /// The log index that last changed them.
    pub index: u64,
    /// All of them.
    pub tokens: BTreeMap<TokenId, Arc<Listed>>,
}

/// A token in a roster.
#[derive(Debug)]
pub struct Listed {
    /// Its record.
    pub token: Token,
    /// That of its filesystem.
    pub protection: Protection,
    /// `None` if the record has one that this version can't read.
    networks: Option<Networks>,
}

impl Listed {
    /// `protection` is that of its filesystem.
    pub fn new(token: Token, protection: Protection) -> Self {
        Self { networks: Networks::parse(&token.networks).ok(), token, protection }
    }

    /// Says why it does not work from that address at that time, if it does not.
    pub fn check(&self, address: IpAddr, now_unix_s: u64) -> Result<(), &'static str> {
        if (1..=now_unix_s).contains(&self.token.expires) {
            Err("it has expired")
        } else if !self.networks.as_ref().is_some_and(|it| it.contains(address)) {
            Err("it does not work from this address")
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caller(uid: u32, gid: u32, groups: &[u32]) -> Caller {
        Caller { uid, gid, groups: groups.into(), request: 7 }
    }

    #[test]
    fn no_claim_gets_a_holder_past_its_tokens_users_and_a_second_mapping_changes_nothing() {
        let token = |uid, groups: &[u32], root_squash| Token {
            uid,
            groups: groups.into(),
            root_squash,
            ..Token::default()
        };
        let (root, user) = (caller(0, 0, &[0, 4]), caller(5, 20, &[9]));
        for (token, claimed, acts) in [
            (token(None, &[], false), &root, root.clone()),
            (token(None, &[], true), &root, caller(NOBODY, NOBODY, &[NOBODY, 4])),
            (token(None, &[], true), &user, user.clone()),
            (token(Some(8), &[], false), &root, caller(8, 8, &[])),
            (token(Some(8), &[10, 20], false), &user, caller(8, 20, &[10, 20])),
            (token(None, &[10, 20], false), &root, caller(NOBODY, 10, &[10, 20])),
        ] {
            assert_eq!(*token.acting(claimed), acts, "{token:?}");
            assert_eq!(*token.acting(&acts), acts, "{token:?}");
        }
    }

    #[test]
    fn a_token_works_until_its_expiry_and_from_its_networks() {
        let token = Token { expires: 100, networks: vec!["10.0.0.0/8".into()], ..Token::default() };
        let listed = Listed::new(token, Protection::default());
        let works =
            |(address, now): (&str, u64)| listed.check(address.parse().unwrap(), now).is_ok();
        assert_eq!(
            [("10.1.1.1", 99), ("10.1.1.1", 100), ("11.1.1.1", 99)].map(works),
            [true, false, false]
        );
        assert_eq!(parse(&format!(" {}\n", text(TokenId(12), "a_b"))), Some((TokenId(12), "a_b")));
    }
}
