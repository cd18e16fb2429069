//! Finding the endpoint, the region and the credentials, as the AWS tools do.

use std::io::{Error, Result};
use std::time::Duration;

use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::{
    EnvironmentVariableCredentialsProvider, EnvironmentVariableRegionProvider,
};
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::{
    RequestChecksumCalculation, ResponseChecksumValidation, SharedHttpClient,
};
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use aws_types::service_config::ServiceConfigKey;
use sluicefs_proto::message::Store;

use super::fault::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const BUNDLE_VARIABLE: &str = "AWS_CA_BUNDLE";

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn http_client() -> Result<SharedHttpClient> {
    let mut trusted = TrustStore::default();
    if let Some(path) = std::env::var_os(BUNDLE_VARIABLE).filter(|path| !path.is_empty()) {
        let unusable = |why: &dyn std::fmt::Display| {
            Error::other(format!("can't use {BUNDLE_VARIABLE}: {why}"))
        };
        let pem = std::fs::read_to_string(path).map_err(|error| unusable(&error))?;
        // The library would panic.
        sluicefs_proto::tls::check_authorities(&pem).map_err(|error| unusable(&error))?;
        trusted.add_pem_certificate(pem);
    }
    let tls = TlsContext::builder().with_trust_store(trusted).build().map_err(Error::other)?;
    Ok(Builder::new().build_with_connector_fn(move |settings, components| {
        let mut connector = Connector::builder().tls_provider(Provider::Rustls(CryptoMode::Ring));
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(|it| it.sleep_impl()));
        connector.tls_context(tls.clone()).proxy_config(ProxyConfig::from_env()).build()
    }))
}

/// The library's own chain ends by asking the instance metadata service.
async fn region(store: &Store, config: &ProviderConfig) -> Region {
    let mut profile = ProfileFileRegionProvider::builder().configure(config);
    if let Some(name) = given(&store.profile) {
        profile = profile.profile_name(name);
    }
    let chain =
        RegionProviderChain::first_try(given(&store.region).map(|it| Region::new(it.to_owned())));
    let found = chain
        .or_else(EnvironmentVariableRegionProvider::new())
        .or_else(profile.build())
        .region()
        .await;
    found.unwrap_or(Region::from_static("us-east-1"))
}

/// The same holds for this one. A container's service is asked only if a variable names it.
fn credentials(store: &Store, config: &ProviderConfig) -> CredentialsProviderChain {
    let profile = ProfileFileCredentialsProvider::builder().configure(config);
    let chain = match given(&store.profile) {
        Some(name) => {
            CredentialsProviderChain::first_try("profile", profile.profile_name(name).build())
        }
        None => CredentialsProviderChain::first_try(
            "variables",
            EnvironmentVariableCredentialsProvider::new(),
        )
        .or_else("profile", profile.build())
        .or_else(
            "web identity",
            WebIdentityTokenCredentialsProvider::builder().configure(config).build(),
        )
        .or_else("container", EcsCredentialsProvider::builder().configure(config).build()),
    };
    if store.asks_instance {
        chain.or_else("instance", ImdsCredentialsProvider::builder().configure(config).build())
    } else {
        chain
    }
}

fn endpoint(store: &Store, config: &SdkConfig) -> Result<Option<String>> {
    let key = ServiceConfigKey::builder()
        .service_id("S3")
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url")
        .build();
    let for_s3 = || config.service_config()?.load_config(key.ok()?);
    let found = given(&store.endpoint_url).map(String::from).or_else(for_s3);
    let found = found.or_else(|| config.endpoint_url().map(String::from));
    found.iter().try_for_each(|url| check_endpoint(url).map(drop)).map_err(Error::other)?;
    Ok(found)
}

/// Returns it, if it may be stored and shown.
pub fn check_endpoint(url: &str) -> std::result::Result<String, &'static str> {
    if url.contains('@') {
        Err(
            "the endpoint's URL must hold no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
        )
    } else if url.starts_with("http://") || url.starts_with("https://") {
        Ok(url.trim_end_matches('/').into())
    } else {
        Err("the endpoint's URL must start with https:// or http://")
    }
}

pub async fn connect(store: &Store) -> Result<Client> {
    let http = http_client()?;
    let config = ProviderConfig::without_region().with_http_client(http.clone());
    let region = region(store, &config).await;
    let mut loader = aws_config::defaults(BehaviorVersion::latest())
        .http_client(http)
        .region(region.clone())
        .retry_config(RetryConfig::disabled())
        .timeout_config(TimeoutConfig::builder().connect_timeout(CONNECT_TIMEOUT).build())
        .no_credentials();
    if let Some(name) = given(&store.profile) {
        loader = loader.profile_name(name);
    }
    if !store.is_public {
        let chain = credentials(store, &config.with_region(Some(region)));
        chain.provide_credentials().await.map_err(|error| {
            Error::other(match error {
                CredentialsError::CredentialsNotLoaded(_) => "no AWS credentials were found; set AWS_ACCESS_KEY_ID and \
                    AWS_SECRET_ACCESS_KEY, or pass --profile, --instance-credentials or --no-sign-request".into(),
                error => format!("can't load AWS credentials: {}", root_cause(&error)),
            })
        })?;
        loader = loader.credentials_provider(chain);
    }
    let shared = loader.load().await;
    // Many stores refuse the library's own checksums, or ignore them. All check Content-MD5.
    let mut config = aws_sdk_s3::config::Builder::from(&shared)
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    if let Some(url) = endpoint(store, &shared)? {
        config = config.endpoint_url(url).force_path_style(true);
    }
    Ok(Client::from_conf(config.build()))
}
