//! Access control: API keys, the allowed `Host` and `Origin` headers, and CORS.
//!
//! Any web page can send requests to loopback, which the check of `Origin` stops. With DNS rebinding the page could
//! read the answers too, which the check of `Host` stops.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Query, Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use super::failure::{Failure, Kind};

const OPEN_ROUTES: [&str; 3] = ["/health", "/v1/health", "/ui"];
const KEY_HEADERS: [&str; 3] = ["x-api-key", "x-goog-api-key", "api-key"];
/// Nobody can register these names in public DNS, so a web page cannot rebind them.
const LOCAL_NAMES: [&str; 4] = ["localhost", "*.localhost", "*.local", "*.internal"];
const APP_ORIGINS: [&str; 5] = ["app://*", "file://*", "tauri://*", "vscode-webview://*", "vscode-file://*"];

pub struct Guard {
    /// The keys' SHA-256 hashes. They have one length, so that the time of a comparison does not reveal a key's.
    keys: Vec<[u8; 32]>,
    on_loopback: bool,
    /// Patterns for this machine's own names.
    names: Vec<String>,
    /// Patterns from `--allow-host`.
    hosts: Vec<String>,
    /// Patterns from `--allow-origin`, and those of desktop apps.
    origins: Vec<String>,
}

/// One `*` in a pattern stands for any text.
fn matches(patterns: &[String], text: &str) -> bool {
    patterns.iter().any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => text.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == text,
    })
}

/// A host without its port, brackets and final dot.
fn bare_host(authority: &str) -> &str {
    let host = match authority.rsplit_once(':') {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => host,
        _ => authority,
    };
    host.trim_end_matches('.').trim_matches(['[', ']'])
}

fn lowercase_header(headers: &HeaderMap, name: HeaderName) -> Option<String> {
    headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase())
}

impl Guard {
    pub fn new(keys: &[String], on_loopback: bool, hosts: &[String], origins: &[String]) -> Guard {
        let machine = sysinfo::System::host_name().unwrap_or_else(|_| "localhost".into()).to_lowercase();
        let names = LOCAL_NAMES.into_iter().chain([&*machine]).chain(machine.split('.').next());
        let origins = origins.iter().map(|origin| origin.trim_end_matches('/')).chain(APP_ORIGINS);
        Guard {
            keys: keys.iter().map(|key| Sha256::digest(key).into()).collect(),
            on_loopback,
            names: names.map(str::to_owned).collect(),
            hosts: hosts.iter().map(|host| bare_host(host).to_lowercase()).collect(),
            origins: origins.map(str::to_lowercase).collect(),
        }
    }

    fn is_own(&self, authority: &str) -> bool {
        match bare_host(authority).parse::<IpAddr>() {
            Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
            Err(_) => matches(&self.names, bare_host(authority)),
        }
    }

    fn check_caller(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let refuse = |what: &str, name: &str| {
            Err(Failure::new(
                Kind::Forbidden,
                format!("the {what} \"{name:.100}\" is not allowed. Admit it with --allow-{what}."),
            ))
        };
        let host = lowercase_header(headers, header::HOST);
        if let Some(host) = &host
            && self.on_loopback
            && !self.is_own(host)
            && !matches(&self.hosts, bare_host(host))
        {
            return refuse("host", host);
        }
        let Some(origin) = lowercase_header(headers, header::ORIGIN) else { return Ok(()) };
        let page = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        let is_own_page = page.is_some_and(|page| {
            let is_same_origin = host.as_deref() == Some(page);
            self.is_own(page) || (is_same_origin && self.is_safe_from_rebinding(page))
        });
        if is_own_page || matches(&self.origins, &origin) { Ok(()) } else { refuse("origin", &origin) }
    }

    /// A page that uses DNS rebinding has the same `Origin` and `Host`, just like the server's own page. But it has no
    /// API key, and its authority is neither an IP address nor a name that the operator allowed.
    fn is_safe_from_rebinding(&self, authority: &str) -> bool {
        let host = bare_host(authority);
        !self.keys.is_empty() || host.parse::<IpAddr>().is_ok() || matches(&self.hosts, host)
    }

    fn check_key(&self, headers: &HeaderMap, uri: &Uri) -> Result<(), Failure> {
        if self.keys.is_empty() || OPEN_ROUTES.contains(&uri.path()) {
            return Ok(());
        }
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key.trim_ascii());
        // Gemini's clients may put the key in the URL.
        let query = Query::<HashMap<String, String>>::try_from_uri(uri).unwrap_or_default();
        let in_query = query.get("key").map(String::as_bytes);
        let in_headers = KEY_HEADERS.iter().filter_map(|name| headers.get(*name)).map(HeaderValue::as_bytes);
        // Every pair is compared, in constant time, so that the timing does not show which key matched.
        let mut known = Choice::from(0);
        for given in in_headers.chain(bearer).chain(in_query) {
            let hash = Sha256::digest(given);
            for key in &self.keys {
                known |= key.ct_eq(&hash);
            }
        }
        let message = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.";
        if known.into() { Ok(()) } else { Err(Failure::new(Kind::Unauthorized, message)) }
    }
}

pub async fn admit(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let uri = request.uri();
    if let Err(failure) = guard.check_caller(headers) {
        return super::refuse(uri, failure);
    }
    let mut cors = HeaderMap::new();
    if let Some(origin) = headers.get(header::ORIGIN) {
        cors.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        cors.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
        cors.insert(header::VARY, HeaderValue::from_static("origin, access-control-request-headers"));
    }
    // A CORS preflight is answered before the key is checked, because a browser sends no key with it.
    if request.method() == Method::OPTIONS
        && let Some(method) = headers.get(header::ACCESS_CONTROL_REQUEST_METHOD)
    {
        cors.insert(header::ACCESS_CONTROL_ALLOW_METHODS, method.clone());
        if let Some(names) = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
            cors.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
        }
        cors.insert("access-control-allow-private-network", HeaderValue::from_static("true"));
        return (StatusCode::NO_CONTENT, cors).into_response();
    }
    match guard.check_key(headers, uri) {
        Ok(()) => (cors, next.run(request).await).into_response(),
        Err(failure) => (cors, [(header::WWW_AUTHENTICATE, "Bearer")], super::refuse(uri, failure)).into_response(),
    }
}
