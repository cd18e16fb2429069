//! Holding a client to its token. `rights` says what it may ask, and `rooting` shows it one directory
//! as the whole filesystem. Nothing here trusts the client to have done any of it.

pub mod rights;
pub mod rooting;

use std::sync::{Arc, LazyLock};

use sluicefs_proto::message::{AuditEntry, Permit, Token};

/// Who sent a request, as its connection proved.
#[derive(Clone, Debug, PartialEq)]
pub enum Sender {
    /// The holder of a token.
    Client(Arc<Permit>),
    /// The holder of a node's certificate.
    Node,
}

impl Sender {
    /// The holder of the first token, of whom nothing else is known.
    pub fn administrator() -> Self {
        Self::Client(Arc::new(Permit { token: Some(Token::first()), ..Permit::default() }))
    }

    pub(crate) fn permit(&self) -> Option<&Permit> {
        match self {
            Self::Client(permit) => Some(permit),
            Self::Node => None,
        }
    }

    /// `None` for a node.
    pub(crate) fn token(&self) -> Option<&Token> {
        // No filesystem has this id.
        static NO_RIGHTS: LazyLock<Token> =
            LazyLock::new(|| Token { id: u64::MAX, filesystem: u32::MAX, ..Token::default() });
        self.permit().map(|permit| permit.token.as_ref().unwrap_or_else(|| &NO_RIGHTS))
    }

    pub(crate) fn audit_entry(&self, unix_ns: i64, action: String) -> AuditEntry {
        let token = self.token().map(|token| token.name.clone()).unwrap_or_default();
        let address = self.permit().map(|permit| permit.address.clone()).unwrap_or_default();
        AuditEntry { number: 0, unix_ns, token, address, action }
    }
}
