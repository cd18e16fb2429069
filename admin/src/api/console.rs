//! The console. Its files hold nothing of the cluster, so they need no token.

use axum::http::header;
use axum::routing::get;
use axum::{Json, Router};
use serde::Serialize;

use super::Api;
use super::caller::Caller;

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../console/", $name)))),*] };
}

const FILES: [(&str, &str); 9] = files!(
    "index.html",
    "console.css",
    "icon.svg",
    "main.js",
    "api.js",
    "dom.js",
    "chart.js",
    "overview.js",
    "filesystems.js"
);

/// Who has signed in. It needs no quorum, so that the console opens on a cluster that has none.
#[derive(Serialize)]
struct Viewer {
    name: String,
    read_only: bool,
}

async fn viewer(Caller { token, .. }: Caller) -> Json<Viewer> {
    Json(Viewer { name: token.name, read_only: token.read_only })
}

pub fn routes() -> Router<Api> {
    let router = Router::new().route("/console/viewer", get(viewer));
    FILES.into_iter().fold(router, |router, (name, text)| {
        let (path, kind) = match name.rsplit_once('.').map_or("", |(_, suffix)| suffix) {
            "html" => ("/".into(), "text/html; charset=utf-8"),
            "css" => (format!("/console/{name}"), "text/css; charset=utf-8"),
            "svg" => (format!("/console/{name}"), "image/svg+xml"),
            _ => (format!("/console/{name}"), "text/javascript; charset=utf-8"),
        };
        router.route(&path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    })
}
