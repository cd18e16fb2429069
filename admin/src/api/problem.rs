//! The one form of an error.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use sluicefs_client::Error;
use sluicefs_proto::message::Code;
use utoipa::ToSchema;

/// Each status that an error can have, with its code and what it means.
pub const KINDS: [(StatusCode, &str, &str); 12] = [
    (StatusCode::BAD_REQUEST, "bad_request", "The request does not fit its schema"),
    (StatusCode::UNAUTHORIZED, "unauthenticated", "There is no token, or it does not work"),
    (StatusCode::FORBIDDEN, "forbidden", "The token may not do that"),
    (StatusCode::NOT_FOUND, "not_found", "Something that it names does not exist"),
    (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "The path takes other methods"),
    (StatusCode::REQUEST_TIMEOUT, "too_slow", "The body did not come within 10 s"),
    (StatusCode::CONFLICT, "conflict", "The name is taken, or the cluster's state is in the way"),
    (StatusCode::PAYLOAD_TOO_LARGE, "too_large", "The body is over 64 KiB"),
    (StatusCode::UNSUPPORTED_MEDIA_TYPE, "not_json", "The body is not application/json"),
    (
        StatusCode::UNPROCESSABLE_ENTITY,
        "invalid",
        "The request fits its schema, but can't be carried out",
    ),
    (StatusCode::TOO_MANY_REQUESTS, "too_many_requests", "Slow down, and try again"),
    (
        StatusCode::SERVICE_UNAVAILABLE,
        "unavailable",
        "The cluster gave no answer. A change may have been made",
    ),
];

#[derive(Serialize, ToSchema)]
pub struct Problem {
    #[serde(skip)]
    status: StatusCode,
    /// For programs. Each status has one.
    code: &'static str,
    /// For a person: the cause, and what to do.
    message: String,
}

impl Problem {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        let (_, code, _) =
            KINDS.into_iter().find(|kind| kind.0 == status).expect("every status is listed");
        Self { status, code, message: message.to_string() }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match error.code() {
            Some(Code::Unauthenticated) => StatusCode::UNAUTHORIZED,
            Some(Code::NotPermitted | Code::AccessDenied | Code::ReadOnly) => StatusCode::FORBIDDEN,
            Some(Code::NotFound | Code::Stale) => StatusCode::NOT_FOUND,
            Some(Code::Invalid | Code::NameTooLong | Code::NotDirectory) => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            Some(Code::Busy | Code::NotLeader | Code::Unspecified) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Some(_) => StatusCode::CONFLICT,
            None if error == Error::ReadOnly => StatusCode::FORBIDDEN,
            None if error == Error::LinkLoop => StatusCode::UNPROCESSABLE_ENTITY,
            None => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(&self)).into_response();
        let (name, value) = match self.status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                (header::RETRY_AFTER, "1")
            }
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
