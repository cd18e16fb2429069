//! How a node proves itself, and how it knows an administrator.

use ring::hmac;
use sluicefs_proto::tls::Identity;

/// What every node holds.
#[derive(Clone)]
pub struct Credentials {
    /// The cluster's CA certificate, as PEM.
    pub ca: String,
    /// This node's certificate and key.
    pub identity: Identity,
    /// The same on every node. Tickets' key and the administrator's token derive from it.
    pub secret: Vec<u8>,
}

/// The token that lets a client administer the cluster and use every filesystem.
pub fn admin_token(secret: &[u8]) -> String {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"administrator token");
    tag.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Compares in constant time.
pub fn is_admin_token(secret: &[u8], token: &str) -> bool {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
    let expected = hmac::sign(&key, admin_token(secret).as_bytes());
    hmac::verify(&key, token.trim().as_bytes(), expected.as_ref()).is_ok()
}
