//! The TLS settings of the control connection: TLS 1.3, trusting the cluster's own CA alone.

use std::sync::Arc;
use std::time::Duration;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// The name in every node's certificate. Whoever holds one from the CA with this name is a node.
pub const NODE_NAME: &str = "node.sluicefs";

/// A certificate or key that can't be used.
#[derive(Debug, thiserror::Error)]
#[error("the {what} is unusable ({cause}); it must be PEM, as `sluicefs init` writes it")]
pub struct TlsError {
    what: &'static str,
    cause: String,
}

/// A node's certificate and private key, as PEM.
#[derive(Clone)]
pub struct Identity {
    /// Signed by the cluster's CA, for [`NODE_NAME`]. Any intermediate certificates follow it.
    pub certificate: String,
    /// A secret.
    pub key: String,
}

fn unusable<E: ToString>(what: &'static str) -> impl Fn(E) -> TlsError {
    move |cause| TlsError { what, cause: cause.to_string() }
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but needs only a C compiler")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Pasting into a config file often indents PEM, which its parser does not allow.
fn unindent(pem: &str) -> Vec<u8> {
    pem.lines().flat_map(|line| line.trim().bytes().chain([b'\n'])).collect()
}

fn roots(ca: &str) -> Result<Arc<RootCertStore>, TlsError> {
    const WHAT: &str = "CA certificate";
    let mut roots = RootCertStore::empty();
    for ca in certificates(ca, WHAT)? {
        roots.add(ca).map_err(unusable(WHAT))?;
    }
    Ok(Arc::new(roots))
}

/// At least one.
fn certificates(pem: &str, what: &'static str) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&unindent(pem)).collect();
    let all = Some(all.map_err(unusable(what))?).filter(|all| !all.is_empty());
    all.ok_or_else(|| unusable(what)("there is none in it"))
}

/// Whether a certificate that the CA has signed is a node's. The CA may sign for others too.
pub fn is_a_nodes(certificate: &CertificateDer) -> bool {
    ParsedCertificate::try_from(certificate)
        .is_ok_and(|parsed| rustls::client::verify_server_name(&parsed, &node_name()).is_ok())
}

/// For a bundle of other authorities' certificates. Says why it can't be trusted as it is.
pub fn check_authorities(pem: &str) -> Result<(), String> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        roots
            .add(certificate.map_err(|error| error.to_string())?)
            .map_err(|error| error.to_string())?;
    }
    if roots.is_empty() { Err("it holds no PEM certificate".into()) } else { Ok(()) }
}

impl Identity {
    fn parse(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), TlsError> {
        let key = PrivateKeyDer::from_pem_slice(&unindent(&self.key));
        Ok((
            certificates(&self.certificate, "node certificate")?,
            key.map_err(unusable("node key"))?,
        ))
    }

    /// Says why other nodes would not take it for a node's, or clients for a server's.
    pub fn check(&self, ca: &str, now: Duration) -> Result<(), String> {
        let text = |error: TlsError| error.to_string();
        let ((chain, _), now) = (self.parse().map_err(text)?, UnixTime::since_unix_epoch(now));
        client_config(ca, Some(self)).map_err(text)?;
        let roots = roots(ca).map_err(text)?;
        let server = WebPkiServerVerifier::builder_with_provider(Arc::clone(&roots), provider());
        let client = WebPkiClientVerifier::builder_with_provider(roots, provider());
        let (server, client) =
            server.build().ok().zip(client.build().ok()).expect("there are roots");
        let verified = server
            .verify_server_cert(&chain[0], &chain[1..], &node_name(), &[], now)
            .and_then(|_| client.verify_client_cert(&chain[0], &chain[1..], now));
        verified.map(drop).map_err(|cause| {
            format!(
                "the node certificate is refused ({cause}); the CA must sign it for the name \
                 {NODE_NAME}, for both servers and clients"
            )
        })
    }
}

/// The name to expect of the node at the other end.
pub fn node_name() -> ServerName<'static> {
    ServerName::try_from(NODE_NAME).expect("it is a valid DNS name")
}

/// For connecting to nodes: as another node with `identity`, or as a client without.
pub fn client_config(ca: &str, identity: Option<&Identity>) -> Result<Arc<ClientConfig>, TlsError> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("ring has TLS 1.3")
        .with_root_certificates(roots(ca)?);
    Ok(Arc::new(match identity.map(Identity::parse).transpose()? {
        Some((chain, key)) => {
            builder.with_client_auth_cert(chain, key).map_err(unusable("node key"))?
        }
        None => builder.with_no_client_auth(),
    }))
}

/// For a node's listener. A certificate is optional, but one that is shown must be the CA's.
pub fn server_config(ca: &str, identity: &Identity) -> Result<Arc<ServerConfig>, TlsError> {
    let verifier = WebPkiClientVerifier::builder_with_provider(roots(ca)?, provider())
        .allow_unauthenticated()
        .build()
        .map_err(unusable("CA certificate"))?;
    let (chain, key) = identity.parse()?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("ring has TLS 1.3")
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)
        .map_err(unusable("node key"))?;
    Ok(Arc::new(config))
}

/// For a node's REST API, whose clients show no certificate.
pub fn web_config(identity: &Identity) -> Result<Arc<ServerConfig>, TlsError> {
    let (chain, key) = identity.parse()?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("ring has TLS 1.3")
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .map_err(unusable("API key"))?;
    Ok(Arc::new(config))
}
