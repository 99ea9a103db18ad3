//! Who may use the server: keys, and the names and pages that it answers to.
//!
//! Any web page can send requests to loopback, and by rebinding its own name it can read the answers too. The first
//! shows in `Origin`, and the second in `Host`.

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
/// Nobody can register these.
const LOCAL_NAMES: [&str; 4] = ["localhost", "*.localhost", "*.local", "*.internal"];
const APP_ORIGINS: [&str; 5] = ["app://*", "file://*", "tauri://*", "vscode-webview://*", "vscode-file://*"];

pub struct Guard {
    /// Hashes, so that comparing tells nothing of a key's length either.
    keys: Vec<[u8; 32]>,
    on_loopback: bool,
    /// The patterns of this machine's own names, of further hosts, and of origins.
    names: Vec<String>,
    hosts: Vec<String>,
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
fn bare(authority: &str) -> &str {
    let host = authority.rsplit_once(':').filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()));
    host.map_or(authority, |split| split.0).trim_end_matches('.').trim_matches(['[', ']'])
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<String> {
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
            hosts: hosts.iter().map(|host| bare(host).to_lowercase()).collect(),
            origins: origins.map(str::to_lowercase).collect(),
        }
    }

    fn is_own(&self, authority: &str) -> bool {
        match bare(authority).parse::<IpAddr>() {
            Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
            Err(_) => matches(&self.names, bare(authority)),
        }
    }

    fn check_caller(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let refuse = |what: &str, name: &str| {
            Err(Failure::new(
                Kind::Forbidden,
                format!("the {what} \"{name:.100}\" is not allowed. Admit it with --allow-{what}."),
            ))
        };
        let host = text(headers, header::HOST);
        if let Some(host) =
            host.as_ref().filter(|host| self.on_loopback && !self.is_own(host) && !matches(&self.hosts, bare(host)))
        {
            return refuse("host", host);
        }
        let Some(origin) = text(headers, header::ORIGIN) else { return Ok(()) };
        let page = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        // A page that has rebound its name looks like the server's own. It has no key, and is not called by an address.
        let vouched =
            |page| !self.keys.is_empty() || bare(page).parse::<IpAddr>().is_ok() || matches(&self.hosts, bare(page));
        let is_own = page.is_some_and(|page| self.is_own(page) || host.as_deref() == Some(page) && vouched(page));
        if is_own || matches(&self.origins, &origin) { Ok(()) } else { refuse("origin", &origin) }
    }

    fn check_key(&self, headers: &HeaderMap, uri: &Uri) -> Result<(), Failure> {
        if self.keys.is_empty() || OPEN_ROUTES.contains(&uri.path()) {
            return Ok(());
        }
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key.trim_ascii());
        // Gemini's clients may put it in the URL.
        let query = Query::<HashMap<String, String>>::try_from_uri(uri).unwrap_or_default();
        let given = KEY_HEADERS.iter().filter_map(|name| headers.get(*name)).map(HeaderValue::as_bytes);
        let mut known = Choice::from(0);
        for hash in given.chain(bearer).chain(query.get("key").map(String::as_bytes)).map(Sha256::digest) {
            self.keys.iter().for_each(|key| known |= key.ct_eq(&hash));
        }
        let message = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.";
        if known.into() { Ok(()) } else { Err(Failure::new(Kind::Unauthorized, message)) }
    }
}

pub async fn admit(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let (headers, uri) = (request.headers(), request.uri());
    if let Err(failure) = guard.check_caller(headers) {
        return super::refuse(uri, failure);
    }
    let mut shared = HeaderMap::new();
    if let Some(origin) = headers.get(header::ORIGIN) {
        shared.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        shared.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
        shared.insert(header::VARY, HeaderValue::from_static("origin, access-control-request-headers"));
    }
    // A browser sends no key with a preflight.
    if let Some(method) =
        headers.get(header::ACCESS_CONTROL_REQUEST_METHOD).filter(|_| request.method() == Method::OPTIONS)
    {
        shared.insert(header::ACCESS_CONTROL_ALLOW_METHODS, method.clone());
        shared.extend(
            headers
                .get(header::ACCESS_CONTROL_REQUEST_HEADERS)
                .map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())),
        );
        shared.insert("access-control-allow-private-network", HeaderValue::from_static("true"));
        return (StatusCode::NO_CONTENT, shared).into_response();
    }
    match guard.check_key(headers, uri) {
        Ok(()) => (shared, next.run(request).await).into_response(),
        Err(failure) => (shared, [(header::WWW_AUTHENTICATE, "Bearer")], super::refuse(uri, failure)).into_response(),
    }
}
