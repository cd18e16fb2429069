//! What a failed request means, and whether to make it again.

use std::io::{Error, ErrorKind};

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};

/// A server's own words are cut to this many characters.
const MAX_MESSAGE: usize = 200;

pub struct Fault {
    pub error: Error,
    pub is_passing: bool,
}

pub fn root_cause(error: &dyn std::error::Error) -> String {
    let mut last = error;
    while let Some(cause) = last.source() {
        last = cause;
    }
    last.to_string()
}

impl Fault {
    pub fn of_connection(error: &dyn std::error::Error) -> Self {
        let why = format!(
            "can't reach the S3 server ({}); check --endpoint-url and the network",
            root_cause(error)
        );
        Self { error: Error::new(ErrorKind::NotConnected, why), is_passing: true }
    }

    /// `NotConnected` stands for whatever would fail every other request too.
    fn of_answer(response: &HttpResponse, code: &str, message: &str) -> Self {
        use ErrorKind::{InvalidData, NotConnected, NotFound, Other, PermissionDenied};
        let (status, region) =
            (response.status().as_u16(), response.headers().get("x-amz-bucket-region"));
        let said =
            format!("{status} {code} {}", message.chars().take(MAX_MESSAGE).collect::<String>());
        let said = said.trim();
        let (kind, why) = match (status, code) {
            (
                _,
                "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken" | "ExpiredToken",
            ) => (
                NotConnected,
                format!(
                    "the S3 server refuses these credentials ({code}); check the keys or --profile"
                ),
            ),
            (_, "NoSuchBucket") => {
                (NotConnected, "there is no such bucket; check its name, or make it".into())
            }
            (301, _)
            | (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException") => {
                match region {
                    Some(region) => (
                        NotConnected,
                        format!("the bucket is in another region; pass --region {region}"),
                    ),
                    None => (
                        NotConnected,
                        format!("the bucket may be in another region ({said}); check --region"),
                    ),
                }
            }
            (_, "RequestTimeTooSkewed") => {
                (NotConnected, "this host's clock is far from the S3 server's; set it".into())
            }
            (_, "InvalidObjectState") => (Other, "it is archived; restore it first".into()),
            (403, _) => (
                PermissionDenied,
                format!("the S3 server denies access ({said}); check the credentials' rights"),
            ),
            (404, _) => (NotFound, format!("it is not in the bucket ({said})")),
            (412, _) => (InvalidData, "it changed while it was read".into()),
            _ => (Other, format!("the S3 server answered {said}")),
        };
        // The completion of an upload can fail after its status of 200 has been sent.
        let is_passing = matches!(status, 200 | 206 | 408 | 429 | 500 | 502..=599)
            || matches!(
                code,
                "RequestTimeout" | "SlowDown" | "BadDigest" | "IncompleteBody" | "OperationAborted"
            );
        Self { error: Error::new(kind, why), is_passing }
    }
}

impl<E: ProvideErrorMetadata + std::error::Error + 'static> From<SdkError<E, HttpResponse>>
    for Fault
{
    fn from(error: SdkError<E, HttpResponse>) -> Self {
        match &error {
            SdkError::ServiceError(answer) => {
                let said = answer.err();
                Self::of_answer(
                    answer.raw(),
                    said.code().unwrap_or_default(),
                    said.message().unwrap_or_default(),
                )
            }
            SdkError::ConstructionFailure(_) => Error::other(root_cause(&error)).into(),
            _ => Self::of_connection(&error),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { error, is_passing: false }
    }
}
