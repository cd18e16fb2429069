//! A cluster's own CA.

use std::net::IpAddr;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};
use sluicefs_proto::tls::{Identity, NODE_NAME};

pub struct Authority(KeyPair);

fn own_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "SluiceFS cluster CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl Authority {
    /// A new one, and its certificate.
    pub fn new() -> Result<(Self, String)> {
        let key = KeyPair::generate()?;
        let certificate = own_params().self_signed(&key)?.pem();
        Ok((Self(key), certificate))
    }

    /// The reverse of [`key`](Self::key).
    pub fn with_key(pem: &str) -> Result<Self> {
        KeyPair::from_pem(pem)
            .map(Self)
            .context("the CA's key is not PEM, as `sluicefs init` writes it")
    }

    pub fn key(&self) -> String {
        self.0.serialize_pem()
    }

    /// It names the address too, which is what a browser or curl checks.
    pub fn issue(&self, address: IpAddr) -> Result<Identity> {
        let mut params = CertificateParams::new([NODE_NAME.to_owned()])?;
        params.subject_alt_names.push(SanType::IpAddress(address));
        params.distinguished_name.push(DnType::CommonName, format!("SluiceFS node at {address}"));
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &Issuer::new(own_params(), &self.0))?.pem();
        Ok(Identity { certificate, key: key.serialize_pem() })
    }
}
