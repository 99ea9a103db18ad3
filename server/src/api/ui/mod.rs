//! The page at `/ui`. Its files are joined into one response, so it needs no build step and no second request.

use axum::http::header;
use axum::response::{Html, IntoResponse};

/// They share one scope, and each may use what the earlier ones define.
const SCRIPTS: &str = concat!(
    include_str!("dom.js"),
    include_str!("markdown.js"),
    include_str!("storage.js"),
    include_str!("server.js"),
    include_str!("settings.js"),
    include_str!("transcript.js"),
    include_str!("composer.js"),
    include_str!("live.js"),
    include_str!("chat.js"),
);

/// Serves the page with a content security policy that lets only its own script run, and reach only this server.
pub async fn page() -> impl IntoResponse {
    let nonce = super::random_id("");
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; connect-src 'self'; \
         frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    );
    let page = include_str!("page.html").replace("NONCE", &nonce);
    let page = page.replace("/* STYLE */", include_str!("style.css")).replace("/* SCRIPTS */", SCRIPTS);
    ([(header::CONTENT_SECURITY_POLICY, policy)], Html(page))
}
