//! Reading a request's path, query and body. What does not fit is a [`Problem`] that names the field.

use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use utoipa::IntoParams;

use super::Problem;

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Path<T>(pub T);
pub struct Query<T>(pub T);
pub struct Body<T>(pub T);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Force {
    #[serde(default)]
    pub force: bool,
}

fn bad(why: impl ToString) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, why)
}

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        axum::extract::Path::from_request_parts(parts, state)
            .await
            .map(|path| Self(path.0))
            .map_err(|it| bad(it.body_text()))
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        axum::extract::Query::try_from_uri(&parts.uri)
            .map(|query| Self(query.0))
            .map_err(|it| bad(it.body_text()))
    }
}

/// serde would take a list of values for an object, field by field.
fn has_objects_in_place(body: &Value) -> bool {
    let nested = ["access", "place"].into_iter().filter_map(|field| body.get(field));
    [body].into_iter().chain(nested).all(Value::is_object)
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let [length, kind] = [header::CONTENT_LENGTH, header::CONTENT_TYPE].map(|name| {
            request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
        });
        let too_large =
            || Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "a body may have up to 64 KiB");
        if length.parse().is_ok_and(|bytes: u64| bytes > MAX_BODY_BYTES as u64) {
            return Err(too_large());
        }
        let kind = kind.split(';').next().unwrap_or_default();
        if !kind.trim().eq_ignore_ascii_case("application/json") {
            return Err(Problem::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "send JSON, with `Content-Type: application/json`",
            ));
        }
        let read = tokio::time::timeout(
            BODY_TIMEOUT,
            axum::body::to_bytes(request.into_body(), MAX_BODY_BYTES),
        )
        .await;
        let bytes = read.map_err(|_| {
            Problem::new(StatusCode::REQUEST_TIMEOUT, "the body did not come in time")
        })?;
        let bytes = bytes.map_err(|_| too_large())?;
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        if !has_objects_in_place(
            &serde_json::from_slice(bytes)
                .map_err(|why| bad(format_args!("the body is no JSON: {why}")))?,
        ) {
            return Err(bad("the body, and its `access` or `place`, must be JSON objects"));
        }
        axum::Json::from_bytes(bytes).map(|json| Self(json.0)).map_err(|it| bad(it.body_text()))
    }
}
