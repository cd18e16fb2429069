//! What every request passes: a limit on each address's rate, and the headers that guard a browser.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;

use super::{Api, Problem};
use crate::http::Peer;

/// So 100 a second, after a burst of 200.
const COST: Duration = Duration::from_millis(10);
const BURST: Duration = Duration::from_secs(2);
/// Past this many addresses, those that are idle are forgotten.
const REMEMBERED: usize = 4096;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// For each address, the time by which its requests so far are paid for.
#[derive(Default)]
pub struct Limiter(Mutex<HashMap<IpAddr, Instant>>);

impl Limiter {
    fn admits(&self, address: IpAddr, now: Instant) -> bool {
        let mut all = self.0.lock();
        if all.len() >= REMEMBERED {
            all.retain(|_, paid| *paid > now);
        }
        let paid = all.entry(address).or_insert(now);
        let admits = *paid < now + BURST;
        if admits {
            *paid = now.max(*paid) + COST;
        }
        admits
    }
}

pub async fn guard(
    State(api): State<Api>,
    Extension(Peer(peer)): Extension<Peer>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = if !api.config.gate.allows(peer) {
        Problem::new(StatusCode::FORBIDDEN, "this address is no longer allowed").into_response()
    } else if api.limiter.admits(peer, Instant::now()) {
        next.run(request).await
    } else {
        Problem::new(StatusCode::TOO_MANY_REQUESTS, "an address may send 100 requests a second")
            .into_response()
    };
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_address_gets_its_burst_and_then_its_rate() {
        let (limiter, start) = (Limiter::default(), Instant::now());
        let admitted = |host: u8, now| {
            (0..1000).filter(|_| limiter.admits([10, 0, 0, host].into(), now)).count()
        };
        assert_eq!(
            [admitted(1, start), admitted(2, start), admitted(1, start + Duration::from_secs(1))],
            [200, 200, 100]
        );
    }
}
