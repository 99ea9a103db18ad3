//! The page at `/ui`.

use axum::http::header;
use axum::response::{Html, IntoResponse};

/// Serves the page with a content security policy that lets only its own script run, and reach only this server.
pub async fn page() -> impl IntoResponse {
    let nonce = super::random_id("");
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; connect-src 'self'; \
         frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    );
    ([(header::CONTENT_SECURITY_POLICY, policy)], Html(include_str!("ui.html").replace("NONCE", &nonce)))
}
