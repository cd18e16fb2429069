//! Who has sent a request, and running an operation with that one's rights.

use std::sync::Arc;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use sluicefs_client::Cluster;
use sluicefs_meta::Refused;
use sluicefs_proto::message::{Permit, Token};

use super::{Api, Problem};
use crate::http::Peer;

pub type Answer<T> = Result<Json<T>, Problem>;

/// The holder of an administrator's token.
pub struct Caller {
    pub api: Api,
    pub token: Token,
    address: String,
}

impl FromRequestParts<Api> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, Problem> {
        let Peer(peer) = *parts.extensions.get().expect("every connection adds it");
        let shown = parts
            .headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let refuse = |why: &str| Problem::new(StatusCode::UNAUTHORIZED, why);
        let Some((_, text)) = shown.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Err(refuse("send an administrator's token, as `Authorization: Bearer TOKEN`"));
        };
        let token = match api.config.gate.identify_soon(text, peer).await {
            Ok(token) => token,
            Err(Refused::Invalid(why)) => {
                return Err(refuse(&format!("the token is refused: {why}")));
            }
            Err(Refused::Unheard) => {
                return Err(refuse("the token is refused: this node has not heard of it"));
            }
        };
        if !token.is_administrators() {
            return Err(Problem::new(StatusCode::FORBIDDEN, "that needs an administrator's token"));
        }
        if token.read_only && !parts.method.is_safe() {
            return Err(Problem::new(StatusCode::FORBIDDEN, "the token is read-only"));
        }
        Ok(Self { api: Arc::clone(api), token, address: peer.to_string() })
    }
}

impl Caller {
    /// Runs `work` on a thread, with a client that has only this caller's rights.
    pub async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce(&Cluster) -> sluicefs_client::Result<T> + Send + 'static,
    ) -> Result<T, Problem> {
        let Self { api, token, address } = self;
        if token.id != 0 && api.config.gate.trusted_roster().is_none() {
            let why = "this node is out of touch with the cluster; try another, or see that most are running";
            return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, why));
        }
        let busy = |_| {
            Problem::new(StatusCode::TOO_MANY_REQUESTS, "this node has too many calls under way")
        };
        let slot = Arc::clone(&api.calls).try_acquire_owned().map_err(busy)?;
        let permit =
            Permit { token: Some(token), address, host: String::new(), program: "REST API".into() };
        let cluster = api.config.cluster.on_behalf_of(permit);
        let running = tokio::task::spawn_blocking(move || (work(&cluster), slot).0);
        Ok(running.await.expect("a panic aborts")?)
    }

    pub async fn answer<T: Send + 'static>(
        self,
        work: impl FnOnce(&Cluster) -> sluicefs_client::Result<T> + Send + 'static,
    ) -> Answer<T> {
        self.run(work).await.map(Json)
    }

    /// For work that has nothing to say.
    pub async fn carry_out(
        self,
        work: impl FnOnce(&Cluster) -> sluicefs_client::Result<()> + Send + 'static,
    ) -> Result<StatusCode, Problem> {
        self.run(work).await.map(|()| StatusCode::NO_CONTENT)
    }
}
