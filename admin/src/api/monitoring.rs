//! Health checks, which need no token and say nothing else, and metrics.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use super::caller::Caller;
use super::{Api, Problem};
use crate::{metrics, status};

/// Leaves room for two calls within the 10 s that Prometheus gives a scrape.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(3);

pub fn routes() -> Router<Api> {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(scrape))
}

async fn readiness(State(api): State<Api>) -> Result<&'static str, Problem> {
    let why = "this node has not heard from a quorum lately";
    api.config
        .gate
        .trusted_roster()
        .map(|_| "ok\n")
        .ok_or_else(|| Problem::new(StatusCode::SERVICE_UNAVAILABLE, why))
}

/// A node that is out of touch still answers, since that is the news. It then tells only of itself.
async fn scrape(caller: Caller) -> Response {
    let api = Arc::clone(&caller.api);
    let status = match api.config.gate.trusted_roster() {
        Some(_) => {
            caller
                .run(|cluster| Ok(status::gather(&cluster.with_timeout(SCRAPE_TIMEOUT)).ok()))
                .await
        }
        None => Ok(None),
    };
    match status {
        Ok(status) => {
            metrics::node::describe(&api.config.node.report(), status.as_ref()).into_response()
        }
        Err(problem) => problem.into_response(),
    }
}
